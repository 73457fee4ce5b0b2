//! Accepts connections from peers that have not authenticated yet, and limits what those may cost.
//!
//! A connection is *pending* from its arrival until it has authenticated. A [`Listener`] takes any way to
//! authenticate, and runs on tokio. An [`AcceptThread`] runs one with the shared-key
//! [handshake](crate::handshake), for code that polls.

mod accept;
mod per_address;
mod thread;

pub use accept::{Limits, Listener, Rejection, WhenFull};
pub use thread::AcceptThread;
