//! The accept loop.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use socket2::{SockAddr, Socket};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{AbortHandle, JoinSet};

use super::per_address::AddressLimiter;

/// `accept` fails when the process is out of descriptors. The socket stays readable then, so a retry
/// with no pause would spin.
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// How many pending connections a job's own listener takes, beyond one for each of its peers.
const MAX_UNEXPECTED_PENDING: usize = 128;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// What happens to a new connection while [`Limits::max_pending`] others are pending.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhenFull {
    /// It waits in the kernel's backlog. This suits authentication that is slow even for a genuine peer.
    Wait,
    /// It takes the place of the oldest. This suits authentication that takes one round trip.
    DropOldest,
}

/// What pending connections may cost.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How many may be pending at once.
    pub max_pending: usize,
    /// What happens to one more.
    pub when_full: WhenFull,
    /// How many may be pending from one IP address. With this limit, an address may also fail to
    /// authenticate only 32 times, and then twice a second.
    pub max_pending_per_address: Option<usize>,
    /// How long each may take to authenticate.
    pub timeout: Duration,
}

impl Limits {
    /// For the shared-key handshake with up to `peers` processes of one job. No address has a limit of its
    /// own: a host's processes share one, and they fail often while the job changes its key.
    pub fn for_peers(peers: usize) -> Self {
        Self {
            max_pending: peers + MAX_UNEXPECTED_PENDING,
            when_full: WhenFull::DropOldest,
            max_pending_per_address: None,
            timeout: HANDSHAKE_TIMEOUT,
        }
    }
}

/// Why a pending connection was closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    /// It was over one of the [`Limits`], or its authentication failed with [`io::ErrorKind::QuotaExceeded`].
    OverLimit,
    /// Its authentication failed in another way.
    Unauthenticated,
}

/// A listening socket, and its pending connections. Dropping it closes them all.
pub struct Listener<Peer, Authenticate> {
    socket: AsyncFd<Socket>,
    limits: Limits,
    authenticate: Authenticate,
    addresses: Option<AddressLimiter>,
    /// One task for each pending connection.
    tasks: JoinSet<Result<Peer, Rejection>>,
    /// The same tasks, the oldest first.
    by_age: VecDeque<AbortHandle>,
    warned_at: Option<Instant>,
}

impl<Peer, Authenticate, Authentication> Listener<Peer, Authenticate>
where
    Peer: Send + 'static,
    Authenticate: FnMut(Socket) -> Authentication,
    Authentication: Future<Output = io::Result<Peer>> + Send + 'static,
{
    /// Takes over a listening socket, inside a tokio runtime. `authenticate` is given each new connection, as a
    /// socket that does not block.
    pub fn new(socket: impl Into<Socket>, limits: Limits, authenticate: Authenticate) -> io::Result<Self> {
        let socket = socket.into();
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket: crate::socket::register(socket)?,
            limits,
            authenticate,
            addresses: limits.max_pending_per_address.map(AddressLimiter::new),
            tasks: JoinSet::new(),
            by_age: VecDeque::new(),
            warned_at: None,
        })
    }

    /// Waits until a connection has authenticated or been rejected. Safe to cancel.
    pub async fn accept(&mut self) -> Result<Peer, Rejection> {
        loop {
            let has_room = self.tasks.len() < self.limits.max_pending;
            let is_accepting = has_room || self.limits.when_full == WhenFull::DropOldest;
            tokio::select! {
                biased;
                Some(outcome) = self.tasks.join_next() => return match outcome {
                    Ok(outcome) => outcome,
                    Err(error) if error.is_cancelled() => Err(Rejection::OverLimit),
                    Err(_) => Err(Rejection::Unauthenticated),
                },
                accepted = self.socket.async_io(Interest::READABLE, Socket::accept), if is_accepting => {
                    match accepted {
                        Ok((socket, address)) => self.start_authentication(socket, &address)?,
                        Err(error) => {
                            if self.warned_at.is_none_or(|at| at.elapsed() > WARNING_INTERVAL) {
                                self.warned_at = Some(Instant::now());
                                tracing::warn!("cannot accept a connection: {error}");
                            }
                            tokio::time::sleep(ACCEPT_RETRY_INTERVAL).await;
                        }
                    }
                }
            }
        }
    }

    fn start_authentication(&mut self, socket: Socket, address: &SockAddr) -> Result<(), Rejection> {
        let address = address.as_socket();
        let permit = match (&self.addresses, address) {
            (Some(limiter), Some(address)) => {
                Some(limiter.acquire(address.ip()).ok_or(Rejection::OverLimit)?)
            }
            _ => None,
        };
        socket.set_nonblocking(true).map_err(|_| Rejection::Unauthenticated)?;
        self.by_age.retain(|task| !task.is_finished());
        if self.by_age.len() >= self.limits.max_pending
            && let Some(oldest) = self.by_age.pop_front()
        {
            oldest.abort();
        }
        let authentication = tokio::time::timeout(self.limits.timeout, (self.authenticate)(socket));
        self.by_age.push_back(self.tasks.spawn(async move {
            let outcome = authentication.await;
            match outcome.unwrap_or_else(|late| Err(io::Error::new(io::ErrorKind::QuotaExceeded, late))) {
                Ok(peer) => {
                    if let Some(permit) = permit {
                        permit.succeed();
                    }
                    Ok(peer)
                }
                Err(error) => {
                    tracing::debug!(?address, %error, "a connection did not authenticate");
                    Err(match error.kind() {
                        io::ErrorKind::QuotaExceeded => Rejection::OverLimit,
                        _ => Rejection::Unauthenticated,
                    })
                }
            }
        }));
        Ok(())
    }
}
