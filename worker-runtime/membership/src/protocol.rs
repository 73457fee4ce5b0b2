//! What agents and the rendezvous say to each other.
//!
//! Each side sends its whole state whenever it changes, and again on every new connection. So a
//! lost, late or repeated message does no harm. Jobs outlive operator upgrades: add only optional
//! fields, and send new kinds of message only to agents that announce a newer protocol version.

use std::fmt;
use std::marker::PhantomData;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::{Attempt, Diagnosis, MembershipId, MembershipKey, Rank, Timestamp};

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A worker has no more slots than this, and watches no more peers.
const LONGEST_LIST: usize = 256;

/// An item can take far more memory than its text, so a long list is refused before it is built.
pub(crate) fn short_list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    struct ShortList<T>(PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for ShortList<T> {
        type Value = Vec<T>;

        fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            write!(formatter, "a list of {LONGEST_LIST} items at most")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
            let items = std::iter::from_fn(|| items.next_element().transpose());
            let mut list = items.take(LONGEST_LIST + 1).collect::<Result<Vec<_>, _>>()?;
            list.shrink_to_fit();
            if list.len() > LONGEST_LIST { Err(Error::invalid_length(list.len(), &self)) } else { Ok(list) }
        }
    }

    deserializer.deserialize_seq(ShortList(PhantomData))
}

/// Where a worker's processes accept their peers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    /// The worker's address.
    pub address: IpAddr,
    /// One port for each slot.
    #[serde(deserialize_with = "short_list")]
    pub ports: Vec<u16>,
}

impl Host {
    /// Its agent answers pings on the UDP port with the number of its first slot's.
    pub fn heartbeat_address(&self) -> SocketAddr {
        SocketAddr::new(self.address, self.ports.first().copied().unwrap_or_default())
    }
}

/// All that an agent knows of its worker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// Where its processes listen.
    pub host: Host,
    /// The attempt that `processes` belong to. It is 0 before the first.
    pub attempt: Attempt,
    /// Which start of this worker within the attempt they belong to.
    #[serde(rename = "life", default, skip_serializing_if = "is_default")]
    pub incarnation: u64,
    /// One for each slot, once started.
    #[serde(deserialize_with = "short_list")]
    pub processes: Vec<Process>,
    /// The agent has been told to end, by a signal.
    pub leaving: bool,
    /// The peers that have stopped answering.
    #[serde(default, skip_serializing_if = "is_default", deserialize_with = "short_list")]
    pub silent: Vec<Silence>,
}

/// An agent's last report.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LastReport {
    /// What it said.
    pub report: Arc<Report>,
    /// Whether it is still connected.
    pub connected: bool,
}

/// A peer that does not answer pings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Silence {
    /// Its heartbeat address.
    pub peer: SocketAddr,
    /// Whether it has been silent for long enough to act. Silence is reported earlier than that, so
    /// that all sides have been heard by then.
    pub overdue: bool,
}

impl Report {
    /// The report of a worker that has started nothing yet.
    pub fn idle(host: Host) -> Self {
        Self {
            host,
            attempt: Attempt(0),
            incarnation: 0,
            processes: Vec::new(),
            leaving: false,
            silent: Vec::new(),
        }
    }

    /// Whether any process still runs.
    pub fn is_busy(&self) -> bool {
        self.processes.iter().any(|process| process.exit.is_none())
    }
}

/// One training process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Its rank.
    pub rank: Rank,
    /// What it is stuck on.
    #[serde(rename = "trouble")]
    pub connect_problem: Option<ConnectProblem>,
    /// How it ended, if it has.
    pub exit: Option<Exit>,
    /// Where it stands, once it has entered `elastic.run` or asked to join.
    #[serde(default, skip_serializing_if = "is_default")]
    pub progress: Option<ElasticStatus>,
    /// How far training has come. Only rank 0 says.
    #[serde(rename = "pace", default, skip_serializing_if = "is_default")]
    pub throughput: Option<Throughput>,
    /// What it has done with checkpoints.
    #[serde(rename = "saves", default, skip_serializing_if = "is_default")]
    pub checkpoints: CheckpointReport,
    /// When told to stop, it saves a checkpoint first, and its agent allows it the time for that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub saves_on_stop: bool,
    /// What holds the job up. Only rank 0 says, unless that is the one that does not answer.
    #[serde(default, skip_serializing_if = "is_default")]
    pub diagnosis: Option<Arc<Diagnosis>>,
}

/// Sent at the first step of each epoch, and then every few seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Throughput {
    /// The epoch of the last step.
    #[serde(rename = "epoch")]
    pub membership_id: MembershipId,
    /// How many steps have led to the present state.
    pub step: u64,
    /// How long those steps took.
    pub training_milliseconds: u64,
    /// Since the last such message.
    pub steps_per_hour: u64,
    /// The steps that were undone on the way into this epoch.
    pub rolled_back: u64,
}

/// A process's dealings with checkpoints.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckpointReport {
    /// The step of its last checkpoint, and when that was complete.
    pub saved: Option<(u64, Timestamp)>,
    /// The step of the checkpoint that it started from.
    pub resumed: Option<u64>,
    /// The damaged checkpoints that it passed over on the way.
    pub damage: Option<String>,
    /// It started afresh, and this says what a job of the same name had saved.
    #[serde(default, skip_serializing_if = "is_default")]
    pub earlier_run: Option<String>,
    /// Why its last use of the store failed.
    pub problem: Option<String>,
    /// When it last used the store.
    pub tried_at: Timestamp,
}

/// Where a process of an elastic job stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ElasticStatus {
    /// The last epoch that it entered, or 0.
    #[serde(rename = "epoch")]
    pub membership_id: MembershipId,
    /// What it is doing.
    pub activity: Activity,
    /// Whether it holds the job's state.
    pub synced: bool,
}

/// What a process of an elastic job is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activity {
    /// Waiting for a later epoch.
    Waiting,
    /// Waiting for its epoch's other members.
    Connecting,
    /// Running collectives.
    Training,
    /// It has returned from `elastic.run`, so it follows no further change.
    Left,
}

/// Why a process cannot connect to a peer, most telling first. The text follows "Rank 3".
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ConnectProblem {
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
    pub at: Timestamp,
    /// The end of its output.
    pub last_lines: String,
}

/// Whose doing an exit was, most to blame first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ExitCause {
    /// Its own.
    Own,
    /// Its own, for lack of memory. That says nothing against its node.
    OutOfMemory,
    /// It had lost a peer.
    PeerLost,
    /// Its agent stopped it.
    Stopped,
}

/// The members of an epoch, as they need to know each other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    /// Which epoch.
    #[serde(rename = "epoch")]
    pub membership_id: MembershipId,
    /// What its members show each other.
    pub key: MembershipKey,
    /// Ranks count through these hosts' ports in order.
    pub hosts: Vec<Host>,
    /// The receiver's index in `hosts`.
    pub position: usize,
    /// Set if the job is elastic.
    #[serde(default, skip_serializing_if = "is_default")]
    pub elastic: Option<ElasticRole>,
    /// The step of the job's last checkpoint. The job waits rather than start from less.
    #[serde(default, skip_serializing_if = "is_default")]
    pub saved_step: Option<u64>,
    /// Whether there is such a step. A running job keeps its runtime, and the first release reads only this.
    #[serde(default, skip_serializing_if = "is_default")]
    pub checkpointed: bool,
}

/// What an elastic job asks of one worker in an epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ElasticRole {
    /// Its part.
    pub role: Role,
    /// Earlier epochs have lost a member, and must be left at once.
    #[serde(rename = "sound_since")]
    pub min_valid_id: MembershipId,
}

/// A worker's part in an epoch of an elastic job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// It trains.
    Member,
    /// It is a member, but there are too few. It waits for the next epoch.
    #[serde(rename = "Held")]
    BelowMinimum,
    /// It is not a member yet, and its ranks are provisional.
    Joiner,
    /// It is not a member, and exits at its next commit.
    Leaver,
}

impl Membership {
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
        /// A worker that is started again by itself gets a new life within the attempt.
        #[serde(rename = "life", default, skip_serializing_if = "is_default")]
        incarnation: u64,
        /// With whom.
        #[serde(rename = "roster")]
        membership: Membership,
        /// Some rank has exited 0.
        finishing: bool,
    },
    /// The job has been deleted, so no further order will come. The agent ends once its processes have.
    Abandon,
    /// The job is over.
    Exit {
        /// Whether it completed.
        success: bool,
    },
}
