//! Timelines, stalls and stragglers.
//!
//! Each rank runs a [`Monitor`], whose thread reads the engine's `OpTracker`. Rank 0's is the *coordinator*,
//! and each of the others is a *client* with a connection to it. The coordinator polls the clients for their
//! status, finds stalls and stragglers, and writes all ranks' spans to the [`Timeline`].
//!
//! The engine's rounds cannot carry this: a rank with nothing pending leaves them unanswered, and that is the
//! rank that a stall is about. The threads need nothing of the script, and sleep while it submits nothing.
//!
//! This crate knows nothing of the agent or of Python. What it finds goes to the log and to a callback.

mod client;
mod clock;
mod connection;
mod coordinator;
mod monitor;
mod options;
mod protocol;
mod report;
mod shared;
mod stacks;
mod stall;
mod straggler;
mod timeline;
mod timeline_server;
mod trace;

pub use monitor::{Monitor, MonitorContext};
pub use options::Options;
pub use stacks::print_stacks_with;
pub use timeline::Timeline;
