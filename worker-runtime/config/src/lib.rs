//! What the worker runtime reads from its environment, and where it logs.
//!
//! An [`Environment`] is a copy of the process's variables with one parser for each kind of value, so
//! all variables accept the same spellings. Each crate builds its own settings from one, and knows
//! its own variables. [`logging`] sends `tracing` events to stderr.

mod environment;
pub mod logging;

pub use environment::{Environment, InvalidVariable};
