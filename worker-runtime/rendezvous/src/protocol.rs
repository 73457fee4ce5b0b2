//! What agents and the rendezvous say to each other.
//!
//! Each side sends its whole state whenever it changes, and again on every new connection. So a
//! lost, late or repeated message does no harm. Jobs outlive operator upgrades: add only optional
//! fields, and send new kinds of message only to agents whose [`Hello`] has a newer version.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::{Attempt, Epoch, EpochKey, Moment, Rank};

pub(crate) const VERSION: u32 = 1;

/// An agent's first message.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hello {
    /// The newest version of the protocol that the agent speaks.
    pub version: u32,
    /// The job that it wants to join.
    pub job: String,
    /// Proof of which worker it is.
    pub token: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Admitted,
    Refused {
        reason: String,
    },
    /// Ask the replica at this address.
    Redirect {
        address: String,
    },
}

/// Where a worker's processes accept their peers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    /// The worker's address.
    pub address: IpAddr,
    /// One port for each slot.
    pub ports: Vec<u16>,
}

/// All that an agent knows of its worker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// Where its processes listen.
    pub host: Host,
    /// The attempt that `processes` belong to. It is 0 before the first.
    pub attempt: Attempt,
    /// One for each slot, once started.
    pub processes: Vec<Process>,
    /// The agent has been told to end, by a signal.
    pub leaving: bool,
}

impl Report {
    /// The report of a worker that has started nothing yet.
    pub fn idle(host: Host) -> Self {
        Self { host, attempt: Attempt(0), processes: Vec::new(), leaving: false }
    }

    /// Whether any process still runs.
    pub fn is_busy(&self) -> bool {
        self.processes.iter().any(|process| process.exit.is_none())
    }
}

/// One training process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Its rank.
    pub rank: Rank,
    /// What it is stuck on.
    pub trouble: Option<Trouble>,
    /// How it ended, if it has.
    pub exit: Option<Exit>,
}

/// Why a process cannot connect to a peer, most telling first. The text follows "Rank 3".
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Trouble {
    /// The network does not let it through.
    Unreachable(String),
    /// The peer has not come, perhaps because it is the one that cannot get through.
    Absent(String),
}

/// How a process ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// Its exit code, or 128 plus the signal that killed it.
    pub code: i32,
    /// A word on the code, such as `SIGKILL` or `OOMKilled`.
    pub reason: Option<String>,
    /// Whose doing it was.
    pub cause: ExitCause,
    /// When it began to end, by its worker's clock.
    pub at: Moment,
    /// The end of its output.
    pub last_lines: String,
}

/// Whose doing an exit was, most to blame first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ExitCause {
    /// Its own.
    Own,
    /// It had lost a peer.
    PeerLost,
    /// Its agent stopped it.
    Stopped,
}

/// The members of an epoch, as they need to know each other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    /// Which epoch.
    pub epoch: Epoch,
    /// What its members show each other.
    pub key: EpochKey,
    /// Ranks count through these hosts' ports in order.
    pub hosts: Vec<Host>,
    /// The receiver's index in `hosts`.
    pub position: usize,
}

impl Roster {
    /// Each rank's address, and the index of its host.
    pub fn ranks(&self) -> impl Iterator<Item = (SocketAddr, usize)> {
        let hosts = self.hosts.iter().enumerate();
        hosts.flat_map(|(index, host)| {
            host.ports.iter().map(move |&port| (SocketAddr::new(host.address, port), index))
        })
    }
}

/// What an agent should be doing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Directive {
    /// An agent ignores a directive older than the one it has, so a stale host cannot undo one.
    pub revision: u64,
    /// What to do.
    pub order: Order,
}

/// The content of a [`Directive`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    /// Run nothing. Stop whatever runs.
    Wait,
    /// Start this attempt's processes, once.
    Run {
        /// Which attempt.
        attempt: Attempt,
        /// With whom.
        roster: Roster,
        /// Some rank has exited 0.
        finishing: bool,
    },
    /// The job is over.
    Exit {
        /// Whether it completed.
        success: bool,
    },
}
