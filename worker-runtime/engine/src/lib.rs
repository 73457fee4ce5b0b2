//! Ranks submit named tensors in any order, and equal names meet. This crate finds the one order
//! of operations that all ranks share, and runs them on a back end.
//!
//! Ranks tell each other of new submissions in *rounds*. Every rank feeds the same rounds to the
//! same matcher, so they agree with no coordinator. This crate knows no framework and no Python.

mod allocator;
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
mod matcher;
mod mismatch;
mod mpi;
mod request;
mod settings;
mod shares;
mod tensor;
pub mod tracker;
mod validate;

pub use allocator::{OutputAllocator, SharedAllocator};
pub use caller::ThreadRole;
pub use deadlock::{Deadlock, DeadlockHandler};
pub use engine::{Engine, EngineControl};
pub use error::{AllocationError, Error, ErrorKind, Result};
pub use express::SmallAllreduce;
pub use handle::Handle;
pub use request::{Gathered, Operation, Outcome, Output, Request, SetId};
pub use settings::Settings;
pub use tensor::{Buffer, DeviceMemory, HostMemory, Layout, Tensor};
