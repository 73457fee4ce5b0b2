//! What agents and the state machine say to each other: a [`Report`] goes up, and a [`Directive`] down.
//!
//! Each side sends its whole state whenever it changes, and again on every new connection. So a
//! lost, late or repeated message does no harm. Jobs outlive operator upgrades: add only optional
//! fields, and send new kinds of message only to agents that announce a newer protocol version.
//! For the same reason a field keeps its first name on the wire, whatever it is called here.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Attempt, Diagnosis, MembershipId, MembershipKey, Rank, Timestamp, bounded_list};

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Where a worker's processes accept their peers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    /// The worker's address.
    pub address: IpAddr,
    /// One port for each slot.
    #[serde(deserialize_with = "bounded_list::deserialize")]
    pub ports: Vec<u16>,
}

impl Host {
    /// Where the worker's agent answers pings: the UDP port with the same number as the first slot's port.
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
    /// Which of this worker's starts within the attempt `processes` belong to.
    #[serde(rename = "life", default, skip_serializing_if = "is_default")]
    pub incarnation: u64,
    /// One for each slot, once started.
    #[serde(deserialize_with = "bounded_list::deserialize")]
    pub processes: Vec<Process>,
    /// The agent has got SIGTERM or SIGINT, and exits once its processes have.
    pub leaving: bool,
    /// The peers that have stopped answering.
    #[serde(default, skip_serializing_if = "is_default", deserialize_with = "bounded_list::deserialize")]
    pub silent: Vec<Silence>,
    /// What is known of the trainer that its processes run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub protection: Protection,
}

/// What a worker knows of a trainer, such as Lightning's, whose state Roundel keeps through restarts.
/// It outlasts the processes that have said it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Protection {
    /// The numbers of ranks at which the trainer's global batch stays the same, in ascending order.
    /// There are none unless it has been protected.
    #[serde(deserialize_with = "bounded_list::deserialize")]
    pub sizes: Vec<u32>,
    /// Why its latest training is not protected.
    pub obstacle: Option<String>,
    /// The last attempt in which the worker had the trainer's snapshot, or 0.
    pub snapshot_attempt: Attempt,
}

/// An agent's last report.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LastReport {
    /// The report.
    pub report: Arc<Report>,
    /// Whether the agent is still connected.
    pub connected: bool,
}

/// A peer that does not answer pings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Silence {
    /// Its heartbeat address.
    pub peer: SocketAddr,
    /// Whether the peer has been silent for long enough to be dropped. Silence is first reported earlier,
    /// so that the state machine has every agent's view by the time that it must decide.
    pub overdue: bool,
}

impl Report {
    /// Whether a protected trainer runs now.
    pub fn is_protected(&self) -> bool {
        self.processes.iter().any(|process| process.is_protected)
    }

    /// The report of a worker that has started nothing yet.
    pub fn idle(host: Host) -> Self {
        Self {
            host,
            attempt: Attempt(0),
            incarnation: 0,
            processes: Vec::new(),
            leaving: false,
            silent: Vec::new(),
            protection: Protection::default(),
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
    /// Its rank in the newest membership that its agent knows.
    pub rank: Rank,
    /// Why it cannot connect to a peer, for as long as it cannot.
    #[serde(rename = "trouble")]
    pub connect_problem: Option<ConnectProblem>,
    /// How it ended, if it has.
    pub exit: Option<Exit>,
    /// What it is doing, once it has entered `elastic.run` or asked to join.
    #[serde(default, skip_serializing_if = "is_default")]
    pub progress: Option<ElasticStatus>,
    /// How far training has come. Only rank 0 reports this.
    #[serde(rename = "pace", default, skip_serializing_if = "is_default")]
    pub throughput: Option<Throughput>,
    /// What it has done with checkpoints.
    #[serde(rename = "saves", default, skip_serializing_if = "is_default")]
    pub checkpoints: CheckpointReport,
    /// When asked to stop, it saves a checkpoint first, and its agent allows it the time for that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub saves_on_stop: bool,
    /// It runs a protected trainer, which loses no step when it is asked to stop.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_protected: bool,
    /// The job's stalls and stragglers. Rank 0 reports them, and other ranks only that rank 0 is silent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub diagnosis: Option<Arc<Diagnosis>>,
    /// The last time that ranks whose replicas had parted took over the majority's. Only rank 0 reports this.
    #[serde(default, skip_serializing_if = "is_default")]
    pub healing: Option<Healing>,
}

/// Replicas that had parted were made equal again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Healing {
    /// When, by the worker's clock.
    pub at: Timestamp,
    /// Which ranks differed, and in what.
    pub description: String,
}

/// How far and how fast a job trains. It is sent at a membership's first step, and then every few seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Throughput {
    /// The membership that made the last step.
    #[serde(rename = "epoch")]
    pub membership_id: MembershipId,
    /// How many steps have led to the present state.
    pub step: u64,
    /// How long those steps took.
    pub training_milliseconds: u64,
    /// The rate since the previous message.
    pub steps_per_hour: u64,
    /// The steps that were undone on the way into this membership.
    pub rolled_back: u64,
    /// The last rollback before that. A short membership's own message may be replaced before it is read.
    #[serde(default, skip_serializing_if = "is_default")]
    pub earlier_rollback: Option<Rollback>,
}

/// Steps that were undone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rollback {
    /// The membership that made the next step.
    pub membership_id: MembershipId,
    /// How many they were.
    pub steps: u64,
}

/// What a process has saved and resumed, and whether its store works.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckpointReport {
    /// The step of its last checkpoint, and when that was complete.
    pub saved: Option<(u64, Timestamp)>,
    /// The step of the checkpoint that it started from.
    pub resumed: Option<u64>,
    /// The damaged checkpoints that it skipped when it resumed.
    pub damage: Option<String>,
    /// If it started afresh, what an earlier job of the same name had saved.
    #[serde(default, skip_serializing_if = "is_default")]
    pub earlier_run: Option<String>,
    /// Why its last use of the store failed.
    pub problem: Option<String>,
    /// When it last used the store.
    pub tried_at: Timestamp,
}

/// How far a process has come in `elastic.run`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ElasticStatus {
    /// The last membership that it entered, or 0.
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
    /// Waiting for a later membership.
    Waiting,
    /// Waiting for the other members to connect.
    Connecting,
    /// Running collectives.
    Training,
    /// It has returned from `elastic.run`, so it follows no further change.
    Left,
}

/// Why a process cannot connect to a peer. The more informative variant sorts first. Each text completes
/// a sentence that begins with a rank, such as "Rank 3".
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ConnectProblem {
    /// The process cannot reach the peer.
    Unreachable(String),
    /// The peer has not connected, perhaps because it cannot reach this process.
    Absent(String),
}

/// How a process ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// Its exit code, or 128 plus the signal that killed it.
    pub code: i32,
    /// What is behind the code, such as `SIGKILL` or `OOMKilled`.
    pub reason: Option<String>,
    /// Whose doing it was.
    pub cause: ExitCause,
    /// When it shut its engine down or exited, whichever came first, by its worker's clock.
    pub at: Timestamp,
    /// The end of its output.
    pub last_lines: String,
}

/// Whose doing an exit was. The likeliest root cause of a failure sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ExitCause {
    /// The process's own.
    Own,
    /// The process's own, for lack of memory. That does not count against its node.
    OutOfMemory,
    /// The process had lost a peer, so its failure is secondary.
    PeerLost,
    /// Its agent stopped it.
    Stopped,
}

/// One numbered set of ranks, as one of its workers needs to know it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    /// Its number.
    #[serde(rename = "epoch")]
    pub membership_id: MembershipId,
    /// The secret with which its members authenticate each other.
    pub key: MembershipKey,
    /// Its workers. Ranks are numbered through their ports, in order.
    pub hosts: Vec<Host>,
    /// The index in `hosts` of the worker that receives this.
    pub position: usize,
    /// Set if the job is elastic.
    #[serde(default, skip_serializing_if = "is_default")]
    pub elastic: Option<ElasticRole>,
    /// The step of the job's last checkpoint. Rank 0 waits for it rather than resume from an older one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub saved_step: Option<u64>,
    /// Whether `saved_step` is set. Running jobs keep their runtime, and the first release's reads only this.
    #[serde(default, skip_serializing_if = "is_default")]
    pub checkpointed: bool,
}

/// What an elastic job asks of one worker in a membership.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ElasticRole {
    /// The worker's part.
    pub role: Role,
    /// Memberships with a lower number have lost a member, so their ranks must leave them at once.
    #[serde(rename = "sound_since")]
    pub min_valid_id: MembershipId,
    /// How many workers were desired when the attempt began. A trainer's global batch is that of so many.
    #[serde(default, skip_serializing_if = "is_default")]
    pub desired_workers: usize,
}

/// A worker's part in a membership of an elastic job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// It trains.
    Member,
    /// It is a member, but there are too few to train. It waits for the next membership.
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
    /// An agent ignores a directive older than the one it has, so a deposed operator cannot undo it.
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
        /// Tells apart the starts of one worker within the attempt. The attempt's first members have 0.
        #[serde(rename = "life", default, skip_serializing_if = "is_default")]
        incarnation: u64,
        /// The ranks that they train with.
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
