//! What a mesh is told by its owner, and what it tells in return.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use crate::{AbortSignal, Error, Peer, Rank, Result};

pub(super) const INTERRUPT_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Why a link is slow to open. The mesh keeps trying.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConnectProblem {
    /// The network does not let this rank through.
    #[error("cannot reach rank {0} at {1}: {2}")]
    Unreachable(Rank, SocketAddr, String),
    /// The peer has not opened its mesh.
    #[error("has waited over a minute for rank {0} to connect")]
    Absent(Rank),
}

pub(super) type ProblemCallback = Box<dyn Fn(Option<&ConnectProblem>) + Send>;

/// What a rank needs to know to join a mesh.
pub struct MeshConfig {
    /// This process.
    pub rank: Rank,
    /// Every rank, this one included.
    pub peers: Vec<Peer>,
    /// Bound to this rank's address.
    pub listener: TcpListener,
    /// The secret that only this mesh's ranks hold.
    pub key: Vec<u8>,
    /// Ends every wait.
    pub abort_signal: Arc<AbortSignal>,
    /// Called when a link is slow to open, and with `None` once it has opened.
    pub on_connect_problem: ProblemCallback,
}

/// How the calling thread waits for its peers.
#[derive(Clone, Copy, Debug, Default)]
pub struct WaitPolicy {
    /// How long to spin before sleeping.
    pub spin: Duration,
    /// Asked during long sleeps. If it says yes, the collective fails.
    pub interrupted: Option<fn() -> bool>,
}

impl WaitPolicy {
    pub(super) fn check_interrupt(self) -> Result<()> {
        if self.interrupted.is_some_and(|interrupted| interrupted()) {
            Err(Error::Interrupted)
        } else {
            Ok(())
        }
    }
}
