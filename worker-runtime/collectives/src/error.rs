//! Why a collective fails.

use crate::Rank;

/// Why a collective stopped. After any of these the mesh is out of step and must be dropped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A peer closed its link, or the link broke.
    #[error("lost rank {peer}: {cause}")]
    PeerLost {
        /// The other end of the link.
        peer: Rank,
        /// What the link said.
        cause: String,
    },
    /// The [`AbortSignal`](crate::AbortSignal) was raised, for the reason given.
    #[error("{0}")]
    Aborted(String),
    /// The caller's interrupt check fired.
    #[error("a collective was interrupted halfway")]
    Interrupted,
    /// This machine refused something, such as a socket or a thread.
    #[error("{0}")]
    System(String),
}

/// The result of anything that uses a mesh.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn lost(peer: Rank, cause: impl ToString) -> Self {
        Self::PeerLost { peer, cause: cause.to_string() }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::System(error.to_string())
    }
}
