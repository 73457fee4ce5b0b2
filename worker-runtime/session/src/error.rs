use roundel_checkpoint::CallbackError;
use roundel_config::InvalidVariable;

/// Why a call of the runtime or of an elastic loop has failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The process is in no job.
    #[error("Horovod has not been initialized; use hvd.init().")]
    NotInitialized,
    /// The process is a forked child of one that is in a job.
    #[error("A forked process cannot run collectives. Call them in the process that called hvd.init().")]
    Forked,
    /// A variable has a value that cannot be used.
    #[error(transparent)]
    Variable(#[from] InvalidVariable),
    /// The launcher's variables, or the `comm` of `init`, describe no job that can start.
    #[error("{0}")]
    InvalidLaunch(String),
    /// The launcher's MPI cannot be used.
    #[error(transparent)]
    Mpi(#[from] roundel_mpi::Error),
    /// Rank 0 has not been found in time.
    #[error("{0}")]
    StartTimeout(String),
    /// A collective has failed, or connecting to the other ranks.
    #[error(transparent)]
    Engine(#[from] roundel_engine::Error),
    /// A checkpoint could not be saved or resumed from.
    #[error(transparent)]
    Checkpoint(#[from] roundel_checkpoint::Error),
    /// The ranks' weights or settings differ, and training must not go on with this rank.
    #[error("{0}")]
    Parted(String),
    /// A callback into the script has failed.
    #[error("{0}")]
    Callback(CallbackError),
    /// A signal's handler has ended a callback into the script, as that of Ctrl-C does.
    #[error("{0}")]
    CallbackInterrupted(CallbackError),
}

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Engine(error.into())
    }
}
