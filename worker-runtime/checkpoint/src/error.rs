use std::sync::Arc;

/// What a callback into the training script has raised. It is passed back to the script unchanged.
pub type CallbackError = Arc<dyn std::error::Error + Send + Sync>;

/// Why a checkpoint could not be read or written.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The store cannot be used, at least for now.
    #[error("{0}")]
    Unavailable(String),
    /// The file is not what was written.
    #[error("{0}")]
    Damaged(String),
    /// The file is valid, but of a later release.
    #[error("Cannot read a checkpoint: it has format version {0}, which needs a newer release of Roundel.")]
    Newer(u32),
    /// The store holds less than this run has saved. The text follows "because".
    #[error("{0}")]
    LostWork(String),
    /// The run that `resumeFrom` names has no valid checkpoint.
    #[error("{0}")]
    NothingToResume(String),
    /// Another launch holds the lease of this run.
    #[error("Another launch is writing the checkpoints of the run {0}. End it, or name another run.")]
    RunInUse(String),
    /// This weight was finite when the script built it, and now holds an inf or a NaN.
    #[error("\"{0}\" is no longer finite, so this state is not saved. The last finite checkpoint stays.")]
    NotFinite(String),
    /// A checkpoint would hold only part of the script's state, for this reason.
    #[error("Cannot save checkpoints: {0}.")]
    Incomplete(String),
    /// The script has failed to serialize its state.
    #[error("The state cannot be saved in a checkpoint: {0}")]
    NotSerializable(CallbackError),
    /// Another callback has failed.
    #[error("{0}")]
    Callback(CallbackError),
    /// The caller's interrupt check has ended a wait.
    #[error("interrupted")]
    Interrupted,
}

impl Error {
    pub(crate) fn missing(file: impl std::fmt::Display) -> Self {
        Self::Damaged(format!("{file} is missing"))
    }
}

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        // An HTTP client keeps the telling part, such as "connection refused", for last.
        let causes = std::iter::successors(std::error::Error::source(&error), |cause| cause.source());
        let text = error.to_string();
        match causes.last().map(ToString::to_string) {
            Some(root) if !text.contains(&root) => Self::Unavailable(format!("{text}: {root}")),
            _ => Self::Unavailable(text),
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}
