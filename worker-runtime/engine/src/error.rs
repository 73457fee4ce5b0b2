//! Why an operation fails, and what can be done about it.

/// What it takes to get past an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The request is wrong, so repeating it cannot help. The engine goes on.
    BadRequest,
    /// The engine has stopped. The engine of a new membership, in this same process, may work.
    Recoverable,
    /// The engine has stopped, and a new membership would fail alike. Only a new process can help.
    Fatal,
    /// The caller's wait was interrupted. The operation is still under way.
    Interrupted,
}

/// Why an operation failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// This rank's own request is wrong. Nothing was sent.
    #[error("{0}")]
    Invalid(String),
    /// The ranks' requests cannot be carried out together. All of them get this error.
    #[error("{0}")]
    Rejected(String),
    /// The operation needs every rank, and some have joined. The others get this error.
    #[error("{0}")]
    Joined(String),
    /// Horovod does not define the operation for these tensors or ranks.
    #[error("{0}")]
    Unsupported(String),
    /// Another rank is gone.
    #[error("Horovod has been shut down: {0}. If that rank failed, its own output says why.")]
    PeerLost(String),
    /// The abort signal was raised, usually by the launcher.
    #[error("Horovod has been shut down: {0}.")]
    Aborted(String),
    /// The script has called `shutdown()`, or the process has left this membership.
    #[error("Horovod has been shut down: this rank called shutdown().")]
    ShutdownCalled,
    /// A collective was stalled for longer than the job allows.
    #[error("Horovod has been shut down: {0}.")]
    Stalled(String),
    /// A thread panicked while it ran the engine.
    #[error("Horovod has been shut down: the engine panicked, which is a bug in Roundel.")]
    Panicked,
    /// A message between ranks could not be encoded, or made no sense to its receiver.
    #[error("Horovod has been shut down: {0}.")]
    Codec(String),
    /// A call to the operating system or to the MPI library failed.
    #[error("Horovod has been shut down: {0}.")]
    System(String),
    /// There is no running engine, for a reason that has no variant of its own.
    #[error("Horovod has been shut down: {0}.")]
    ShutDown(String),
    /// The process can no longer use its GPU.
    #[error("The GPU has failed: {0}.")]
    Device(String),
    /// The GPU works but is full. A new membership would need as much memory.
    #[error(
        "There is no GPU memory, or pinned host memory, for a collective. Leave some free: allgather and alltoall need room for their results."
    )]
    OutOfMemory,
    /// A request's [`OutputAllocator`](crate::OutputAllocator) gave no memory that can be used.
    #[error("The result of a collective could not be allocated: {0}")]
    Allocation(#[from] AllocationError),
    /// NCCL has ended so many memberships, with no progress between them, that another would not help.
    #[error(
        "NCCL has failed {0} times in a row with no commit between. NCCL_DEBUG=INFO shows more. The last time, {1}."
    )]
    NcclKeepsFailing(u32, String),
    /// The caller's interrupt check fired.
    #[error("interrupted")]
    Interrupted,
}

/// Why an [`OutputAllocator`](crate::OutputAllocator) failed. The text is the framework's own.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AllocationError {
    /// The framework has no room for the result.
    #[error("{0}")]
    OutOfMemory(String),
    /// Anything else, such as an exception in the script's own allocator.
    #[error("{0}")]
    Other(String),
}

/// The result of an operation.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Whether trying again can help, and at what level.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Invalid(_) | Self::Rejected(_) | Self::Joined(_) | Self::Unsupported(_) => {
                ErrorKind::BadRequest
            }
            Self::PeerLost(_)
            | Self::Aborted(_)
            | Self::ShutdownCalled
            | Self::Stalled(_)
            | Self::Panicked
            | Self::Codec(_)
            | Self::System(_)
            | Self::ShutDown(_) => ErrorKind::Recoverable,
            Self::Device(_) | Self::OutOfMemory | Self::Allocation(_) | Self::NcclKeepsFailing(..) => {
                ErrorKind::Fatal
            }
            Self::Interrupted => ErrorKind::Interrupted,
        }
    }

    /// The engine's failure, as the error of one request that it cut short.
    pub(crate) fn for_request(&self, request: &impl std::fmt::Display) -> Self {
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
            roundel_collectives::Error::System(cause) => Self::System(cause),
            // Unlike an interrupted wait, this leaves the links out of step, so the engine stops.
            roundel_collectives::Error::Interrupted => Self::ShutDown(error.to_string()),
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
        Self::System(error.to_string())
    }
}

impl From<roundel_mpi::Error> for Error {
    fn from(error: roundel_mpi::Error) -> Self {
        Self::System(error.to_string().trim_end_matches('.').into())
    }
}

impl From<roundel_gpu::Error> for Error {
    fn from(error: roundel_gpu::Error) -> Self {
        match error {
            roundel_gpu::Error::Unsupported(problem) => Self::Invalid(problem),
            roundel_gpu::Error::Fatal(cause) => Self::Device(cause),
            roundel_gpu::Error::OutOfMemory => Self::OutOfMemory,
            roundel_gpu::Error::Nccl(cause) => Self::PeerLost(cause),
            roundel_gpu::Error::Aborted(reason) => Self::Aborted(reason),
            roundel_gpu::Error::Stopped => Self::Aborted(error.to_string()),
        }
    }
}
