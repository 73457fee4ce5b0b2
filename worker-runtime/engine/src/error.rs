/// Why an operation failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// This rank's own request is wrong. Nothing was sent.
    #[error("{0}")]
    Invalid(String),
    /// The ranks' requests cannot be carried out together. All get this, and the engine goes on.
    #[error("{0}")]
    Rejected(String),
    /// The operation needs every rank, and some have joined. The others get this, and the engine goes on.
    #[error("{0}")]
    Joined(String),
    /// Horovod does not define the operation for these tensors or ranks. The engine goes on.
    #[error("{0}")]
    Unsupported(String),
    /// Another rank is gone, and the engine has stopped.
    #[error("Horovod has been shut down: {0}. If that rank failed, its own output says why.")]
    PeerLost(String),
    /// The launcher has stopped the engine.
    #[error("Horovod has been shut down: {0}.")]
    Aborted(String),
    /// The engine has stopped for another reason.
    #[error("Horovod has been shut down: {0}.")]
    ShutDown(String),
    /// The process can no longer use its GPU, so only a restart helps.
    #[error("The GPU has failed: {0}.")]
    Device(String),
    /// The GPU is sound but full, and the engine has stopped. A new epoch would need as much.
    #[error(
        "There is no GPU memory, or pinned host memory, for a collective. Leave some free: allgather and alltoall need twice their result's size."
    )]
    OutOfMemory,
    /// NCCL has ended so many epochs, with no progress between them, that another would not help.
    #[error(
        "NCCL has failed {0} times in a row with no commit between. NCCL_DEBUG=INFO shows more. The last time, {1}."
    )]
    NcclKeepsFailing(u32, String),
    /// The caller's interrupt check fired. The operation is still under way.
    #[error("interrupted")]
    Interrupted,
}

/// The result of an operation.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// The same failure, as the end of one request.
    pub(crate) fn ending(&self, request: &impl std::fmt::Display) -> Self {
        match self {
            Self::PeerLost(cause) => Self::PeerLost(format!("{cause}, so {request} cannot finish")),
            other => other.clone(),
        }
    }
}

impl From<roundel_collectives::Error> for Error {
    fn from(error: roundel_collectives::Error) -> Self {
        match error {
            roundel_collectives::Error::PeerLost { .. } => Self::PeerLost(error.to_string()),
            roundel_collectives::Error::Aborted(reason) => Self::Aborted(reason),
            _ => Self::ShutDown(error.to_string()),
        }
    }
}

impl From<roundel_config::InvalidVariable> for Error {
    fn from(error: roundel_config::InvalidVariable) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::ShutDown(error.to_string())
    }
}

impl From<roundel_gpu::Error> for Error {
    fn from(error: roundel_gpu::Error) -> Self {
        match error {
            roundel_gpu::Error::Unsupported(problem) => Self::Invalid(problem),
            roundel_gpu::Error::Fatal(cause) => Self::Device(cause),
            roundel_gpu::Error::OutOfMemory => Self::OutOfMemory,
            roundel_gpu::Error::Nccl(cause) => Self::PeerLost(cause),
            roundel_gpu::Error::Stopped => Self::Aborted(error.to_string()),
        }
    }
}
