//! One slot's process, from its start to its entry in the report.

use std::sync::Arc;
use std::time::Duration;

use super::interface::{
    Action, CANNOT_START, ExitStatus, KillCause, MAX_MISSED_HEARTBEATS, Mode, Signal, SignalTarget, Time,
};
use super::last_save::SaveRequest;
use crate::{
    Activity, AgentEvent, CheckpointReport, ConnectProblem, Diagnosis, ElasticStatus, Exit, ExitCause,
    Healing, Membership, Process, ProcessEvent, Rank, RankAssignment, Silence, Slot, Throughput, Timestamp,
};

/// From a signal to SIGKILL.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a process that is already exiting is left without a signal. It may be the one that failed
/// first, and a signal would replace its exit code.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a process that is asked to stop has to reach its next commit. It is shorter than the state
/// machine's `STOP_TIMEOUT`, after which the whole worker is dropped.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long rank 0 has to exit once its time to save is over.
const EXIT_AFTER_SAVE_TIMEOUT: Duration = Duration::from_secs(2);

/// Who ends a process that does not obey.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Escalation {
    /// The supervisor, after a timeout.
    Supervisor,
    /// The kubelet, at the end of the pod's grace period.
    Kubelet,
}

impl Escalation {
    fn deadline(self, time: Duration) -> Option<Duration> {
        (self == Self::Supervisor).then_some(time)
    }
}

#[derive(Debug)]
enum State {
    Running(Stop),
    /// It has exited, but some of its output is unread.
    AwaitingOutput(Exit),
    /// It has exited, but some of its messages are unread. They may say why.
    AwaitingMessages(Exit),
    Ended(Exit),
}

/// How far the supervisor has gone in stopping a running process. A missing deadline is the kubelet's.
#[derive(Clone, Copy, Debug)]
enum Stop {
    NotAsked,
    /// It is exiting by itself.
    Awaited {
        terminate_at: Duration,
    },
    /// It has been asked to save its next commit and exit.
    Requested {
        request: SaveRequest,
        terminate_at: Option<Duration>,
    },
    Signalled {
        /// There is one if the signal is a first Ctrl-C, on which rank 0 saves its last commit.
        request: Option<SaveRequest>,
        kill_at: Option<Duration>,
    },
    Killed,
}

/// A process is connected to its agent from its `init` until its `shutdown`.
#[derive(Debug)]
enum Connection {
    NotYet,
    Open(OpenConnection),
    /// A process that has shut its engine down is taken to be on its way out.
    Closed {
        at: Timestamp,
    },
}

/// What a process has said that holds only while it is connected.
#[derive(Debug, Default)]
struct OpenConnection {
    missed_heartbeats: u32,
    stops_at_commit: bool,
    holds_shards: bool,
    is_protected: bool,
    connect_problem: Option<ConnectProblem>,
    diagnosis: Option<Arc<Diagnosis>>,
}

#[derive(Debug)]
pub(super) struct SupervisedProcess {
    slot: Slot,
    rank: Rank,
    state: State,
    connection: Connection,
    /// The number of its next `init` in the current membership.
    next_session: u32,
    /// Whose doing its exit would be, by what it has said.
    announced_cause: ExitCause,
    progress: Option<ElasticStatus>,
    throughput: Option<Throughput>,
    healing: Option<Healing>,
    checkpoints: CheckpointReport,
}

/// Its start, and its messages.
impl SupervisedProcess {
    pub(super) fn start(slot: Slot, membership: &Membership, actions: &mut Vec<Action>) -> Self {
        let assignment = assignment(slot, membership, 0);
        let rank = assignment.rank();
        actions.push(Action::Start(slot, assignment));
        Self {
            slot,
            rank,
            state: State::Running(Stop::NotAsked),
            connection: Connection::NotYet,
            next_session: 0,
            announced_cause: ExitCause::Own,
            progress: None,
            throughput: None,
            healing: None,
            checkpoints: CheckpointReport::default(),
        }
    }

    pub(super) fn connect(&mut self, membership: &Membership, actions: &mut Vec<Action>) {
        if matches!(self.state, State::Running(_)) {
            actions.push(Action::Assign(self.slot, assignment(self.slot, membership, self.next_session)));
            self.next_session += 1;
            self.connection = Connection::Open(OpenConnection::default());
            self.announced_cause = ExitCause::Own;
        }
    }

    pub(super) fn disconnect(&mut self, now: Time) {
        if self.is_connected() {
            self.connection = Connection::Closed { at: now.wall };
            self.end_if_all_is_read();
        }
    }

    pub(super) fn reassign(&mut self, old: &Membership, new: &Membership, actions: &mut Vec<Action>) {
        // All members enter a new membership with session 0, however often each has called `init`.
        if old.membership_id != new.membership_id {
            self.next_session = u32::from(self.is_connected());
        }
        let assignment = assignment(self.slot, new, 0);
        self.rank = assignment.rank();
        self.tell(AgentEvent::Reassigned(assignment), actions);
    }

    /// Sends the process a message, if it is connected.
    pub(super) fn tell(&self, message: AgentEvent, actions: &mut Vec<Action>) {
        if self.is_connected() {
            actions.push(Action::Tell(self.slot, message));
        }
    }

    pub(super) fn receive(&mut self, message: ProcessEvent, now: Time) {
        let Connection::Open(connection) = &mut self.connection else { return };
        let checkpoints = &mut self.checkpoints;
        match message {
            ProcessEvent::Heartbeat => connection.missed_heartbeats = 0,
            ProcessEvent::StopsAtCommit(stops_at_commit) => connection.stops_at_commit = stops_at_commit,
            ProcessEvent::HoldsShards => connection.holds_shards = true,
            ProcessEvent::Protected(_) => connection.is_protected = true,
            ProcessEvent::Unprotected(_) => connection.is_protected = false,
            ProcessEvent::HoldsSnapshot => {}
            ProcessEvent::ConnectProblem(problem) => connection.connect_problem = problem,
            ProcessEvent::Diagnosis(diagnosis) => {
                connection.diagnosis = (diagnosis != Diagnosis::default()).then(|| diagnosis.into());
            }
            ProcessEvent::PeerLost => self.announced_cause = ExitCause::PeerLost,
            ProcessEvent::OutOfMemory => self.announced_cause = ExitCause::OutOfMemory,
            ProcessEvent::ElasticStatus(progress) => {
                self.progress = Some(progress);
                // The process has recovered from any loss of a peer, so its next failure is its own.
                self.announced_cause = ExitCause::Own;
            }
            ProcessEvent::Throughput(throughput) => self.throughput = Some(throughput),
            ProcessEvent::Healed(description) => self.healing = Some(Healing { at: now.wall, description }),
            ProcessEvent::Saved(step) => {
                checkpoints.saved = Some((step, now.wall));
                checkpoints.problem = None;
                checkpoints.tried_at = now.wall;
            }
            ProcessEvent::Resumed(step, damage) => {
                checkpoints.resumed = step;
                checkpoints.damage = damage;
            }
            ProcessEvent::EarlierRun(description) => checkpoints.earlier_run = Some(description),
            ProcessEvent::StoreProblem(problem) => {
                checkpoints.problem = problem;
                checkpoints.tried_at = now.wall;
            }
        }
    }

    /// Counts one heartbeat interval, and kills the process if it is frozen.
    pub(super) fn check_heartbeat(&mut self, actions: &mut Vec<Action>) {
        if let (State::Running(_), Connection::Open(connection)) = (&self.state, &mut self.connection) {
            connection.missed_heartbeats += 1;
            if connection.missed_heartbeats == MAX_MISSED_HEARTBEATS {
                actions.push(Action::Kill(self.slot, KillCause::Frozen(self.rank)));
            }
        }
    }
}

/// Stopping it.
impl SupervisedProcess {
    /// Ends the process within a bounded time, unless it is being stopped already.
    pub(super) fn stop(&mut self, now: Time, actions: &mut Vec<Action>) {
        if !matches!(self.state, State::Running(Stop::NotAsked)) {
            return;
        }
        if let Connection::Closed { .. } = self.connection {
            self.state = State::Running(Stop::Awaited { terminate_at: now.monotonic + EXIT_TIMEOUT });
        } else {
            self.terminate_gracefully(Escalation::Supervisor, now, actions);
        }
    }

    /// Asks a process that keeps checkpoints or snapshots to save its next commit and exit. Any other gets SIGTERM.
    pub(super) fn terminate_gracefully(
        &mut self,
        escalation: Escalation,
        now: Time,
        actions: &mut Vec<Action>,
    ) {
        let request = match self.state {
            State::Running(Stop::NotAsked) if self.stops_at_commit() => {
                SaveRequest::new(&self.checkpoints, now.monotonic)
            }
            State::Running(Stop::Requested { request, .. }) if self.stops_at_commit() => request,
            _ => return self.signal(Signal::Terminate, escalation, now, actions),
        };
        self.tell(AgentEvent::StopRequested, actions);
        let terminate_at = escalation.deadline(now.monotonic + COMMIT_TIMEOUT);
        self.state = State::Running(Stop::Requested { request, terminate_at });
    }

    pub(super) fn signal(
        &mut self,
        signal: Signal,
        escalation: Escalation,
        now: Time,
        actions: &mut Vec<Action>,
    ) {
        let earlier_deadline = match self.state {
            // Whoever reads the agent's output may never take the rest.
            State::AwaitingOutput(_) => return actions.push(Action::SkipOutput(self.slot)),
            State::Running(Stop::Killed) | State::AwaitingMessages(_) | State::Ended(_) => return,
            State::Running(Stop::Signalled { kill_at, .. }) => kill_at,
            State::Running(_) => None,
        };
        let kill_at = escalation.deadline(earlier_deadline.unwrap_or(now.monotonic + KILL_TIMEOUT));
        let is_first = !matches!(self.state, State::Running(Stop::Signalled { .. }));
        let request = (is_first && signal == Signal::Interrupt)
            .then(|| SaveRequest::new(&self.checkpoints, now.monotonic));
        self.state = State::Running(Stop::Signalled { request, kill_at });
        // The operator's order to stop can outrun the kubelet's SIGTERM for the same deletion. The
        // process then has its signal already, and only gains the pod's grace period.
        if signal == Signal::Terminate && escalation == Escalation::Kubelet && earlier_deadline.is_some() {
            return;
        }
        // A script that handles SIGTERM, say to save its model, crashes if its data loaders die of it.
        let target = if signal == Signal::Terminate && self.is_connected() {
            SignalTarget::ConnectedProcess
        } else {
            SignalTarget::ProcessGroup
        };
        actions.push(Action::Signal(self.slot, signal, target));
    }

    /// Puts off the next signal to a process that has been asked to stop, for as long as it may go on saving.
    pub(super) fn extend_last_save(&mut self, mode: Mode, silent_peers: &[Silence], now: Time) {
        if self.saves_on_stop()
            && let State::Running(
                Stop::Requested { request, terminate_at: Some(deadline) }
                | Stop::Signalled { request: Some(request), kill_at: Some(deadline) },
            ) = &mut self.state
            && request.allows_more_time(mode, silent_peers, &self.checkpoints, now.monotonic)
        {
            *deadline = (now.monotonic + EXIT_AFTER_SAVE_TIMEOUT).max(*deadline);
        }
    }

    /// When the next step in stopping the process is due.
    pub(super) fn deadline(&self) -> Option<Duration> {
        match self.state {
            State::Running(Stop::Awaited { terminate_at }) => Some(terminate_at),
            State::Running(Stop::Requested { terminate_at, .. }) => terminate_at,
            State::Running(Stop::Signalled { kill_at, .. }) => kill_at,
            _ => None,
        }
    }

    pub(super) fn escalate_if_due(&mut self, now: Time, actions: &mut Vec<Action>) {
        if self.deadline().is_none_or(|deadline| now.monotonic < deadline) {
            return;
        }
        if let State::Running(Stop::Signalled { .. }) = self.state {
            self.state = State::Running(Stop::Killed);
            actions.push(Action::Kill(self.slot, KillCause::IgnoredSignal));
        } else {
            self.signal(Signal::Terminate, Escalation::Supervisor, now, actions);
        }
    }
}

/// Its end.
impl SupervisedProcess {
    /// A command that cannot start counts as a process that failed at once.
    pub(super) fn fail_to_start(&mut self, reason: String, now: Time) {
        let cause = ExitCause::Own;
        let exit = Exit { code: CANNOT_START, reason: None, cause, at: now.wall, last_lines: reason };
        self.state = State::Ended(exit);
    }

    pub(super) fn record_exit(&mut self, status: ExitStatus, now: Time) {
        let State::Running(stop) = self.state else { return };
        let (code, reason) = match status {
            ExitStatus::Code(code) => (code, None),
            ExitStatus::Signal { number, name } => (128 + number, Some(name)),
        };
        let cause = match stop {
            Stop::Signalled { .. } | Stop::Killed => ExitCause::Stopped,
            Stop::Requested { .. } if code == 0 => ExitCause::Stopped,
            Stop::NotAsked | Stop::Awaited { .. } | Stop::Requested { .. } => ExitCause::Own,
        };
        let exit = Exit { code, reason, cause, at: now.wall, last_lines: String::new() };
        self.state = State::AwaitingOutput(exit);
    }

    pub(super) fn record_last_lines(&mut self, last_lines: String) {
        if let State::AwaitingOutput(exit) = &self.state {
            self.state = State::AwaitingMessages(Exit { last_lines, ..exit.clone() });
            self.end_if_all_is_read();
        }
    }

    fn end_if_all_is_read(&mut self) {
        let State::AwaitingMessages(exit) = &self.state else { return };
        let at = match self.connection {
            Connection::Open(_) => return,
            // Its peers began to fail when its engine was gone, however long it then took to exit.
            Connection::Closed { at } => at.min(exit.at),
            Connection::NotYet => exit.at,
        };
        self.state = State::Ended(Exit { cause: exit.cause.max(self.announced_cause), at, ..exit.clone() });
    }
}

/// What is known of it.
impl SupervisedProcess {
    /// How it ended, once nothing more will be learnt of that.
    pub(super) fn exit(&self) -> Option<&Exit> {
        if let State::Ended(exit) = &self.state { Some(exit) } else { None }
    }

    /// Whether it holds the state inside `elastic.run`, and would hear of a new membership.
    pub(super) fn is_in_elastic_run(&self) -> bool {
        self.is_connected()
            && self.progress.is_some_and(|progress| progress.synced && progress.activity != Activity::Left)
    }

    pub(super) fn report(&self) -> Process {
        let connection = self.open_connection();
        Process {
            rank: self.rank,
            connect_problem: connection.and_then(|connection| connection.connect_problem.clone()),
            exit: self.exit().cloned(),
            progress: self.progress,
            throughput: self.throughput,
            healing: self.healing.clone(),
            checkpoints: self.checkpoints.clone(),
            saves_on_stop: self.saves_on_stop(),
            is_protected: connection.is_some_and(|connection| connection.is_protected),
            diagnosis: connection.and_then(|connection| connection.diagnosis.clone()),
        }
    }

    fn open_connection(&self) -> Option<&OpenConnection> {
        if let Connection::Open(connection) = &self.connection { Some(connection) } else { None }
    }

    fn is_connected(&self) -> bool {
        self.open_connection().is_some()
    }

    fn stops_at_commit(&self) -> bool {
        self.open_connection().is_some_and(|connection| connection.stops_at_commit || connection.is_protected)
    }

    /// With checkpoints every rank stops at a commit when it is asked to, but only rank 0 and holders of shards save then.
    fn saves_on_stop(&self) -> bool {
        self.open_connection().is_some_and(|connection| {
            connection.stops_at_commit && (self.rank == Rank(0) || connection.holds_shards)
        })
    }
}

fn assignment(Slot(slot): Slot, membership: &Membership, session: u32) -> RankAssignment {
    RankAssignment { membership: membership.clone(), slot, session, order: Vec::new() }
}
