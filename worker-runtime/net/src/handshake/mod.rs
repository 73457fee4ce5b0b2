//! How the two ends of a connection prove to each other that they hold a shared [`Key`].
//!
//! Each end has an id, which for ranks is the rank. A tag is an HMAC under the key.
//!
//! ```text
//! server ──► client   challenge      a marker, the server's nonce, a tag
//! server ◄── client   response       the client's id, the client's nonce, a tag
//! server ──► client   confirmation   a tag
//! ```
//!
//! - The server speaks first, so a client sends nothing to another program that has the port.
//! - The last two tags cover both nonces, so neither end accepts a replay.
//! - Each tag covers its step's name and the server's id, so a message cannot be reflected to its sender,
//!   or passed on to another server that has the same key.
//!
//! A server calls [`accept`], and a client drives a [`Connector`]. The bytes that follow the handshake are
//! not protected, unless they go through a [`SignedStream`].

mod client;
mod messages;
mod server;
mod signed;

pub use client::{ConnectError, Connector, Progress};
pub use messages::{Authenticated, Key};
pub use server::accept;
pub use signed::SignedStream;
