//! What goes into a supervisor, and what comes out.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{AgentEvent, Directive, ProcessEvent, Rank, RankAssignment, Report, Silence, Slot, Timestamp};

/// The grace period of a worker that has not been given one.
pub const DEFAULT_GRACE_PERIOD: Duration = Duration::from_secs(120);
/// The exit code of a command that cannot be started. Shells use the same.
pub const CANNOT_START: i32 = 127;
/// A process of an elastic job sends a heartbeat every second. One that misses this many is frozen.
pub const MAX_MISSED_HEARTBEATS: u32 = 8;

/// Where a supervisor runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// As a container's first process. After SIGTERM the processes may use all of the grace period, and
    /// the kubelet kills them at its end.
    Pod {
        /// The pod's `terminationGracePeriodSeconds`.
        grace_period: Duration,
    },
    /// Under `horovodrun`. Nobody else would kill a process, so SIGKILL follows soon after a signal.
    Launcher,
}

/// The time by both of a machine's clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Time {
    /// The time since any fixed point. Deadlines use it, so setting the clock moves none of them.
    pub monotonic: Duration,
    /// Reports use this one, because the exits of different workers are compared.
    pub wall: Timestamp,
}

/// A signal that asks a worker or a process to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Signal {
    /// SIGTERM.
    Terminate,
    /// SIGINT.
    Interrupt,
}

impl fmt::Display for Signal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Terminate => "SIGTERM",
            Self::Interrupt => "SIGINT",
        })
    }
}

/// How the system says that a process ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ExitStatus {
    /// It exited with this code.
    Code(i32),
    /// A signal ended it.
    Signal {
        /// The signal's number.
        number: i32,
        /// Its name, such as `SIGKILL`.
        name: String,
    },
}

impl fmt::Display for ExitStatus {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code) => write!(formatter, "exit code {code}"),
            Self::Signal { name, .. } => formatter.write_str(name),
        }
    }
}

/// Something that has happened to a worker.
///
/// A started process gives `StartFailed`, or else `Exited` and later `OutputEnded`. Each of its
/// connections gives `Connected`, its messages and `Disconnected`, in that order and before the next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The operator or the launcher has sent a directive.
    Directive(Directive),
    /// The agent has got a signal.
    Signal(Signal),
    /// The watched peers that do not answer are now these.
    PeersSilent(Vec<Silence>),
    /// A slot's command could not be started, for this reason.
    StartFailed(Slot, String),
    /// A process has called `init`.
    Connected(Slot),
    /// A connected process has sent a message.
    Message(Slot, ProcessEvent),
    /// A process has shut its engine down, or has died.
    Disconnected(Slot),
    /// A process has exited.
    Exited(Slot, ExitStatus),
    /// All output of an exited process has been passed on. These were its last lines.
    OutputEnded(Slot, String),
    /// The supervisor's deadline has come.
    Timeout,
}

/// Something that a supervisor wants done. The actions of one event are to be taken in their order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Start the command in a slot, with the variables of this assignment.
    Start(Slot, RankAssignment),
    /// Give a process that has just connected its listener and its rank.
    Assign(Slot, RankAssignment),
    /// Send a connected process a message.
    Tell(Slot, AgentEvent),
    /// Send a signal.
    Signal(Slot, Signal, SignalTarget),
    /// Send SIGKILL to a slot's process group.
    Kill(Slot, KillCause),
    /// Give `OutputEnded` for an exited process now, although some of its output may be unread.
    SkipOutput(Slot),
    /// Ping these peers from now on, and no others.
    WatchPeers(Vec<SocketAddr>),
    /// Send this report, which differs from the last one.
    Report(Report),
    /// End the agent. No process runs, and no action follows.
    Exit(Outcome),
}

/// Who in a slot gets a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SignalTarget {
    /// Only the process that has called `init`, which may be a child of the slot's command.
    ConnectedProcess,
    /// The slot's command and all its children.
    ProcessGroup,
}

/// Why a process is killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KillCause {
    /// It has not exited in time after a signal.
    IgnoredSignal,
    /// This rank has missed [`MAX_MISSED_HEARTBEATS`], and its peers would wait for it for ever.
    Frozen(Rank),
}

/// How a worker ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The job has completed.
    Complete,
    /// The job has failed. If a process of this worker failed by itself, this is its exit code.
    Failed(Option<i32>),
    /// The agent got this signal.
    Signalled(Signal),
}

impl Outcome {
    /// The agent's exit code. For a signal it is 128 plus the signal's number, as in a shell.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Complete => 0,
            Self::Failed(code) => code.unwrap_or(1) as u8,
            Self::Signalled(Signal::Interrupt) => 128 + 2,
            Self::Signalled(Signal::Terminate) => 128 + 15,
        }
    }
}
