//! Ranks submit named tensors in any order, and equal names meet. This crate finds the one order
//! of operations that all ranks share, and runs them on a back end.
//!
//! Ranks tell each other of new submissions in *rounds*. Every rank feeds the same rounds to the
//! same matcher, so they agree with no coordinator. This crate knows no framework and no Python.

mod agent;
mod caller;
mod catalog;
mod census;
mod cpu;
mod deadlock;
mod desk;
mod driver;
mod engine;
mod error;
mod express;
mod gpu;
mod handle;
mod introduction;
mod journal;
mod matcher;
mod mismatch;
mod monitor;
mod mpi;
mod request;
mod session;
mod settings;
mod shares;
mod streak;
mod validate;

pub use agent::{Duty, Entry};
pub use caller::ThreadRole;
pub use deadlock::{Deadlock, DeadlockHandler};
pub use engine::Engine;
pub use error::{Error, Result};
pub use express::Express;
pub use handle::Handle;
pub use monitor::print_stacks_with;
pub use request::{
    Buffer, DeviceMemory, Gathered, HostMemory, Layout, Operation, Outcome, Output, Request, SetId, Tensor,
};
pub use roundel_rendezvous::local::{Note, Topology};
pub use session::Session;
pub use settings::Settings;
