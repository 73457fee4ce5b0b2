//! The plumbing that all of the runtime's connections share.
//!
//! - A [`listener`] accepts peers that have not authenticated yet, and limits what they may cost.
//! - The [`handshake`] proves to both ends of a connection that the other holds a shared key.
//! - The [`framing`] cuts a byte stream into messages of a limited size.
//! - A [`Waker`] ends another thread's [`poll`].
//!
//! This crate knows nothing of ranks, memberships or tensors, and no message of theirs.

pub mod framing;
pub mod handshake;
pub mod listener;
pub mod network;
mod random;
pub mod socket;
mod throttle;
mod waker;

pub use random::random_secret;
pub use throttle::Throttle;
pub use waker::{Waker, poll};
