//! Ranks submit named tensors in any order, and equal names are matched. This crate finds the one order
//! of operations that all ranks share, and runs each on a back end. It knows no framework and no Python.
//!
//! A request passes these parts, in this order:
//!
//! | part | its job |
//! | --- | --- |
//! | [`Engine`] | validates the request on the caller's thread |
//! | `SubmissionQueue` | holds it, and its name, until it has ended |
//! | `Scheduler` | lends the progress engine to one thread at a time: a waiting caller, or `roundel-engine` |
//! | `ProgressEngine` | tells all ranks of new requests in a *round* |
//! | `Matcher` | is fed the same rounds on every rank, so all agree with no coordinator |
//! | `Dispatcher` | turns what is matched into a `Collective` of buffers and counts |
//! | `Backend` | runs that: the first in the priority list that supports it |

mod allocator;
mod backend;
mod caller;
mod capabilities;
mod codec;
mod concatenation;
mod config_check;
mod counts;
mod deadlock;
mod describe;
mod dispatch;
mod engine;
mod error;
mod failure;
mod fast_path;
mod gpu_work;
mod handle;
mod inline;
mod lowering;
mod matcher;
mod mismatch;
mod operation;
mod pending;
mod process_sets;
mod progress;
mod queue;
mod request;
mod scheduler;
mod settings;
mod shared;
mod signature_cache;
mod tensor;
pub mod tracker;
mod validate;

pub use allocator::OutputAllocator;
pub use caller::ThreadRole;
pub use concatenation::Concatenation;
pub use deadlock::{Deadlock, DeadlockHandler};
pub use engine::{Engine, EngineControl};
pub use error::{AllocationError, Error, ErrorKind, Result};
pub use fast_path::SmallAllreduce;
pub use handle::Handle;
pub use operation::{Operation, SetId};
pub use request::{Gathered, Outcome, Output, Request};
pub use settings::Settings;
pub use tensor::{Buffer, DeviceMemory, HostMemory, Layout, Tensor};
