//! Collectives on GPU memory. CUDA and NCCL are loaded at run time, so a machine needs neither.
//!
//! One thread makes every NCCL call of the process, on one stream, in the order in which it is given
//! tasks. All ranks must give it the same order. This crate knows no tensor names and no framework.

mod backend;
mod cuda;
mod driver;
mod kernels;
mod launch;
mod memory;
pub mod nccl;
mod staging;
mod task;
mod teardown;
mod watch;
mod watchdog;
mod worker;

pub use backend::{Backend, Observer, Options};
pub use cuda::{Buffer, Device, Event, Stream};
pub use driver::driver_version;
pub use kernels::ptx;
pub use memory::free_caches_with;
pub use staging::{Pinned, Staging};
pub use task::{Collective, Finish, Finished, Part, Seat, Task, Team};

/// Why work on the GPU failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The call cannot work here. Nothing has been harmed.
    #[error("{0}")]
    Unsupported(String),
    /// This process can no longer use its GPU.
    #[error("{0}")]
    Fatal(String),
    /// The driver has no memory to give. The GPU is sound.
    #[error("the CUDA driver is out of memory")]
    OutOfMemory,
    /// NCCL has failed, for lack of a peer, a network or memory. New communicators may work.
    #[error("{0}")]
    Nccl(String),
    /// The back end was told to stop.
    #[error("the GPU's collectives were aborted")]
    Stopped,
}

/// The result of work on the GPU.
pub type Result<T> = std::result::Result<T, Error>;
