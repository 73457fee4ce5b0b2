//! How ranks find each other when another launcher started them, and there is no agent.
//!
//! Rank 0 opens a [`BootstrapServer`], and the launcher carries its [`BootstrapAddress`] to the other
//! ranks. They [`connect`] to all of its addresses, and the connection that works shows which of each
//! machine's addresses to use.

mod client;
mod participant;
mod protocol;
mod server;

pub use client::connect;
pub use participant::{Bootstrapped, Participant};
pub use protocol::BootstrapAddress;
pub use server::BootstrapServer;
