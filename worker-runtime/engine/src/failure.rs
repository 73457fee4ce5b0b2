//! Why the engine has stopped. It never starts again: a new membership gets a new engine.

use std::sync::OnceLock;
use std::time::Duration;

use crate::error::{Error, Result};

/// After a goodbye nobody watches the links, so this bounds the wait for a peer that dies later.
const GPU_TIMEOUT_AFTER_GOODBYE: Duration = Duration::from_secs(600);

/// How the engine came to stop.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum StopCause {
    /// This rank leaves of its own accord.
    Shutdown,
    /// A peer has said goodbye, so its GPU has done its part.
    PeerShutdown,
    /// NCCL has reported this error, before anything else went wrong.
    Nccl(String),
    /// Anything else.
    Fault,
}

impl StopCause {
    /// How long the GPU may go on with what it has been given.
    pub(crate) fn gpu_grace(&self) -> Duration {
        match self {
            Self::Shutdown | Self::PeerShutdown => GPU_TIMEOUT_AFTER_GOODBYE,
            // Some rank may have aborted, and an aborted kernel hands its peers garbage.
            Self::Nccl(_) | Self::Fault => Duration::ZERO,
        }
    }
}

pub(crate) struct Failure {
    /// What pending and later requests fail with.
    pub(crate) error: Error,
    pub(crate) cause: StopCause,
}

/// Holds the engine's first failure. Later ones are its consequences, and are dropped.
#[derive(Default)]
pub(crate) struct FailureLatch(OnceLock<Failure>);

impl FailureLatch {
    pub(crate) fn set(&self, error: Error, cause: StopCause) {
        let mut is_first = false;
        let failure = self.0.get_or_init(|| {
            is_first = true;
            Failure { error, cause }
        });
        if is_first {
            tracing::debug!("the engine stops ({:?}): {}", failure.cause, failure.error);
        }
    }

    pub(crate) fn get(&self) -> Option<&Failure> {
        self.0.get()
    }

    /// Fails once the engine has stopped, which it does before a back end aborts anything.
    pub(crate) fn check(&self) -> Result<()> {
        self.get().map_or(Ok(()), |failure| Err(failure.error.clone()))
    }

    /// The error to report for work on the GPU that ended with `error`. What stopped the engine says
    /// more than what then became of that work, unless the trouble is this rank's own GPU.
    pub(crate) fn root_cause(&self, error: Error) -> Error {
        match (self.get(), &error) {
            (None, _) | (_, Error::Device(_) | Error::OutOfMemory) => error,
            (Some(failure), _) => failure.error.clone(),
        }
    }
}
