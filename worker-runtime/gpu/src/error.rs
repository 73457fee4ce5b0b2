//! The crate's error.

use std::time::Duration;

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
    /// The abort signal has ended a wait, for this reason.
    #[error("{0}")]
    Aborted(String),
    /// The NCCL thread was told to stop.
    #[error("the GPU's collectives were aborted")]
    Stopped,
}

impl Error {
    pub(crate) fn abort_timed_out(timeout: Duration) -> Self {
        Self::Fatal(format!("its collectives could not be aborted within {} s", timeout.as_secs()))
    }
}

/// The result of work on the GPU.
pub type Result<T> = std::result::Result<T, Error>;
