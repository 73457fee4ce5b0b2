use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::dial::{Call, Progress};
use super::door::Door;
use super::handshake::Key;
use super::link::{Direction, Link};
use super::{AbortSignal, Tray, Waker};
use crate::{Error, Rank, Result};

const INTERRUPT_CHECK: Duration = Duration::from_millis(100);
const UNREACHABLE_AFTER: Duration = Duration::from_secs(4);
const ABSENT_AFTER: Duration = Duration::from_secs(60);
const DEPARTED_AFTER: Duration = Duration::from_secs(5);
/// Spins that do not yet offer the core to other threads.
const BUSY_SPINS: u32 = 64;
/// Each wait in a row that outlasts the spin halves the next one's, busy spins included, down to
/// this many times. On a socket each spin is a system call, so a slow link would keep a core busy.
const MOST_HALVINGS: u32 = 5;

/// Where a rank is found.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    /// Its listener.
    pub address: SocketAddr,
    /// Ranks with equal numbers here share memory.
    pub host: usize,
}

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

type TroubleListener = Box<dyn Fn(Option<&ConnectProblem>) + Send>;

/// What a rank needs to know to take its place in a mesh.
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
    /// Told when a link is slow to open, and given `None` once it has.
    pub on_connect_problem: TroubleListener,
}

/// How the calling thread waits for its peers.
#[derive(Clone, Copy, Debug, Default)]
pub struct WaitPolicy {
    /// How long to spin before sleeping.
    pub spin: Duration,
    /// Asked during long sleeps. If it says yes, the collective fails.
    pub interrupted: Option<fn() -> bool>,
}

/// One rank's links to the others. A link opens when an algorithm first needs it.
pub struct Mesh {
    rank: Rank,
    peers: Vec<Peer>,
    links: Vec<Option<Link>>,
    key: Key,
    door: Door,
    abort_signal: Arc<AbortSignal>,
    on_connect_problem: TroubleListener,
    /// May be changed between calls.
    pub wait_policy: WaitPolicy,
    pub(crate) chunk_bytes: usize,
    /// Whether all links among these ranks have trays, once they have agreed on that.
    pub(crate) trays_among: BTreeMap<Vec<Rank>, bool>,
    /// Whether this host has more ranks than cores for them.
    is_crowded: bool,
    long_waits: u32,
    last_wait_was_long: bool,
}

/// A rank that is bound to one core has most likely been dealt its own. The count heeds a CPU quota.
fn is_crowded(ranks: usize) -> bool {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    #[cfg(target_os = "linux")]
    if rustix::thread::sched_getaffinity(None).is_ok_and(|allowed| allowed.count() == 1) {
        return false;
    }
    ranks > cores
}

impl Mesh {
    /// Starts accepting peers. It waits for none of them.
    pub fn new(config: MeshConfig) -> Result<Self> {
        let MeshConfig { rank, peers, listener, key, abort_signal, on_connect_problem } = config;
        let key = Key::new(&key);
        let door = Door::open(rank, key.clone(), listener.into())?;
        let links = peers.iter().map(|_| None).collect();
        let is_crowded = is_crowded(peers.iter().filter(|peer| peer.host == peers[rank.0].host).count());
        Ok(Self {
            rank,
            peers,
            links,
            key,
            door,
            abort_signal,
            on_connect_problem,
            wait_policy: WaitPolicy::default(),
            chunk_bytes: 256 << 10,
            trays_among: BTreeMap::new(),
            is_crowded,
            long_waits: 0,
            last_wait_was_long: false,
        })
    }

    /// This process.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    /// Whether some rank shares no memory with this one.
    pub fn spans_hosts(&self) -> bool {
        self.peers.iter().any(|peer| peer.host != self.host_of(self.rank))
    }

    pub(crate) fn host_of(&self, rank: Rank) -> usize {
        self.peers[rank.0].host
    }

    pub(crate) fn check_alarm(&self) -> Result<()> {
        self.abort_signal.check()
    }

    /// Opens the links to `peers`. Dialling comes first, so two ranks never wait for each other.
    pub(crate) fn connect(&mut self, peers: &[Rank]) -> Result<()> {
        self.check_alarm()?;
        for dialling in [true, false] {
            for &peer in peers {
                if (peer < self.rank) == dialling && self.links[peer.0].is_none() {
                    self.links[peer.0] = Some(self.open(peer)?);
                }
            }
        }
        Ok(())
    }

    fn open(&self, peer: Rank) -> Result<Link> {
        let started = Instant::now();
        let (mut call, mut failure, mut reported) = (None, None, None);
        let link = loop {
            if peer < self.rank {
                match self.dial(peer, call.take()) {
                    Ok(Progress::Open(link)) => break link,
                    Ok(Progress::Waiting(waiting)) => call = Some(waiting),
                    // It was reached, but is still in another epoch.
                    Err(error)
                        if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) =>
                    {
                        failure = None
                    }
                    Err(error) => failure = Some(error.to_string()),
                }
            } else if let Some(link) = self.door.take(peer) {
                break link;
            }
            let waited = started.elapsed();
            if let Some(departure) = self.abort_signal.departure().filter(|_| waited > DEPARTED_AFTER) {
                return Err(Error::lost(peer, departure));
            }
            // On one host a refusal only means that the peer has not started.
            let blocked = !self.shares_memory_with(peer) && !call.as_ref().is_some_and(Call::is_connected);
            let trouble = match &failure {
                Some(cause) if blocked && waited > UNREACHABLE_AFTER => {
                    Some(ConnectProblem::Unreachable(peer, self.peers[peer.0].address, cause.clone()))
                }
                _ => (waited > ABSENT_AFTER).then_some(ConnectProblem::Absent(peer)),
            };
            if trouble != reported {
                (self.on_connect_problem)(trouble.as_ref());
                reported = trouble;
            }
            let arrival = (peer > self.rank).then(|| self.door.waker().poll_fd());
            let pause = (waited / 8).clamp(Duration::from_millis(1), INTERRUPT_CHECK);
            self.abort_signal
                .sleep(&mut call.iter().map(Call::poll_fd).chain(arrival).collect(), Some(pause))?;
            self.check_interrupt()?;
        };
        if reported.is_some() {
            (self.on_connect_problem)(None);
        }
        Ok(link)
    }

    fn dial(&self, peer: Rank, call: Option<Call>) -> io::Result<Progress> {
        let call = match call {
            Some(call) => call,
            None if self.shares_memory_with(peer) => {
                Call::start(&self.key, self.rank, peer, &self.key.local_address(peer)?)?
            }
            None => Call::start(&self.key, self.rank, peer, &self.peers[peer.0].address.into())?,
        };
        call.advance(&self.key)
    }

    pub(crate) fn shares_memory_with(&self, peer: Rank) -> bool {
        self.peers[peer.0].host == self.peers[self.rank.0].host
    }

    fn check_interrupt(&self) -> Result<()> {
        if self.wait_policy.interrupted.is_some_and(|interrupted| interrupted()) {
            return Err(Error::Interrupted);
        }
        Ok(())
    }

    fn on_link<T>(&mut self, peer: Rank, action: impl FnOnce(&mut Link) -> io::Result<T>) -> Result<T> {
        let link =
            self.links[peer.0].as_mut().ok_or_else(|| Error::lost(peer, "its link was never opened"))?;
        action(link).map_err(|error| Error::lost(peer, error))
    }

    pub(crate) fn send(&mut self, peer: Rank, bytes: &[u8]) -> Result<usize> {
        self.on_link(peer, |link| link.send(bytes))
    }

    pub(crate) fn receive_into(&mut self, peer: Rank, into: &mut [u8]) -> Result<usize> {
        self.on_link(peer, |link| link.receive_into(into))
    }

    pub(crate) fn receive_with(
        &mut self,
        peer: Rank,
        most: usize,
        unit: usize,
        take: impl FnOnce(&[u8]),
    ) -> Result<usize> {
        self.on_link(peer, |link| link.receive_with(most, unit, take))
    }

    pub(crate) fn has_data(&mut self, peer: Rank) -> Result<bool> {
        self.on_link(peer, Link::has_data)
    }

    pub(crate) fn has_tray(&mut self, peer: Rank) -> bool {
        self.links[peer.0].as_mut().and_then(Link::tray).is_some()
    }

    pub(crate) fn on_tray<T>(
        &mut self,
        peer: Rank,
        action: impl FnOnce(Tray<'_>) -> io::Result<T>,
    ) -> Result<T> {
        self.on_link(peer, |link| action(link.tray().ok_or(ErrorKind::Unsupported)?))
    }
}

/// Paces a loop that polls links: it spins, then yields, then sleeps until a link is ready.
#[derive(Default)]
pub(crate) struct Waiter<'a> {
    /// Also ends a sleep.
    pub(crate) waker: Option<&'a Waker>,
    /// When to give up. A wait that can be given up is not checked for interrupts.
    pub(crate) deadline: Option<Instant>,
    spins: u32,
    idle_since: Option<Instant>,
    wake_up_requested: bool,
}

impl<'a> Waiter<'a> {
    pub(crate) fn new(waker: Option<&'a Waker>, deadline: Option<Instant>) -> Self {
        Self { waker, deadline, ..Self::default() }
    }

    pub(crate) fn progressed(&mut self) {
        *self = Self::new(self.waker, self.deadline);
    }

    /// Call after a pass that moved nothing. Returns `false` once the deadline has passed.
    pub(crate) fn pause(
        &mut self,
        mesh: &mut Mesh,
        awaited: impl Iterator<Item = (Rank, Direction)> + Clone,
    ) -> Result<bool> {
        self.spins = self.spins.saturating_add(1);
        if self.spins < BUSY_SPINS >> mesh.long_waits && !mesh.wait_policy.spin.is_zero() && !mesh.is_crowded
        {
            std::hint::spin_loop();
            return Ok(true);
        }
        let now = Instant::now();
        if self.idle_since.is_none() {
            let was_long = std::mem::take(&mut mesh.last_wait_was_long);
            mesh.long_waits = if was_long { MOST_HALVINGS.min(mesh.long_waits + 1) } else { 0 };
        }
        let (idle_since, halvings) = (
            *self.idle_since.get_or_insert(now),
            if mesh.is_crowded { MOST_HALVINGS } else { mesh.long_waits },
        );
        if now - idle_since < mesh.wait_policy.spin / (1 << halvings) {
            std::thread::yield_now();
            return Ok(true);
        }
        let links =
            awaited.clone().filter_map(|(peer, direction)| Some((mesh.links[peer.0].as_ref()?, direction)));
        self.wake_up_requested = !self.wake_up_requested;
        if self.wake_up_requested {
            links.for_each(|(link, direction)| link.request_wake_up(direction));
            return Ok(true);
        }
        let timeout = match self.deadline {
            Some(deadline) if deadline <= now => return Ok(false),
            Some(deadline) => Some(deadline - now),
            None => mesh.wait_policy.interrupted.map(|_| INTERRUPT_CHECK),
        };
        let mut watched: Vec<_> = links.map(|(link, direction)| link.poll_fd(direction)).collect();
        watched.extend(self.waker.map(Waker::poll_fd));
        mesh.abort_signal.sleep(&mut watched, timeout)?;
        let ready: Vec<bool> = watched.iter().map(|socket| !socket.revents().is_empty()).collect();
        mesh.last_wait_was_long = idle_since.elapsed() > mesh.wait_policy.spin;
        for ((peer, _), _) in awaited.zip(&ready).filter(|(_, ready)| **ready) {
            mesh.links[peer.0].iter_mut().for_each(Link::woken);
        }
        if let Some(waker) = self.waker.filter(|_| ready.last() == Some(&true)) {
            waker.drain();
        }
        if self.deadline.is_none() && !ready.contains(&true) {
            mesh.check_interrupt()?;
        }
        Ok(true)
    }
}
