//! The handshake, listener and framing that all of the runtime's connections share.
