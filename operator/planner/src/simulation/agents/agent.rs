//! A pod's agent: the real supervisor, whose actions are taken on modelled processes.

use std::time::Duration;

use roundel_membership::machine::MembershipState;
use roundel_membership::supervisor::{
    Action, DEFAULT_GRACE_PERIOD, Event, ExitStatus, Mode, Signal, Supervisor, Time,
};
use roundel_membership::{
    Activity, Directive, ElasticStatus, ExitCause, Host, ProcessEvent, Report, Silence, Slot, Timestamp,
};

use super::process::{ModelProcess, ProcessState};

/// The exit code of a process that gets SIGKILL.
const KILLED: i32 = 137;

pub(in crate::simulation) struct Agent {
    /// Its node is silent, toward the operator and its peers.
    pub(in crate::simulation) cut_off: bool,
    /// By slot.
    pub(super) processes: Vec<ModelProcess>,
    supervisor: Supervisor,
    /// The directives that have reached it since its last turn.
    inbox: Vec<Directive>,
    now: Time,
}

impl Agent {
    pub(in crate::simulation) fn new(host: Host) -> Self {
        let supervisor = Supervisor::new(host, Mode::Pod { grace_period: DEFAULT_GRACE_PERIOD });
        Self { cut_off: false, processes: Vec::new(), supervisor, inbox: Vec::new(), now: Time::default() }
    }

    pub(in crate::simulation) fn report(&self) -> &Report {
        self.supervisor.report()
    }

    pub(in crate::simulation) fn direct(&mut self, directive: Directive) {
        self.inbox.push(directive);
    }

    /// The kubelet sends SIGTERM, which it does once.
    pub(in crate::simulation) fn terminate(&mut self) {
        if !self.report().leaving {
            self.handle(Event::Signal(Signal::Terminate));
        }
    }

    pub(in crate::simulation) fn observe_silence(&mut self, silent: Vec<Silence>) {
        if self.report().silent != silent {
            self.handle(Event::PeersSilent(silent));
        }
    }

    /// A fault of the program ends the process in the last slot.
    pub(in crate::simulation) fn exit(&mut self, code: i32, cause: ExitCause) {
        if let Some(last) = self.processes.len().checked_sub(1) {
            self.end_process(Slot(last), code, cause);
        }
    }

    pub(in crate::simulation) fn trains_in(&self, state: &MembershipState) -> bool {
        let training = ElasticStatus {
            membership_id: state.membership_id(),
            activity: Activity::Training,
            synced: true,
        };
        let trains = |process: &ModelProcess| {
            process.state == ProcessState::Running
                && process.progress == state.is_elastic().then_some(training)
        };
        self.report().attempt == state.attempt()
            && !self.report().leaving
            && !self.cut_off
            && self.processes.iter().all(trains)
    }

    /// Gives the supervisor the time, and the directives that have arrived.
    pub(super) fn wake(&mut self, now: Timestamp) {
        self.now = Time { monotonic: Duration::from_millis(now.0), wall: now };
        for directive in std::mem::take(&mut self.inbox) {
            self.handle(Event::Directive(directive));
        }
        if self.supervisor.deadline().is_some_and(|deadline| deadline <= self.now.monotonic) {
            self.handle(Event::Timeout);
        }
    }

    /// The process calls `init`.
    pub(super) fn connect(&mut self, slot: Slot) {
        self.processes[slot.0].state = ProcessState::Running;
        self.handle(Event::Connected(slot));
    }

    pub(super) fn say(&mut self, slot: Slot, message: ProcessEvent) {
        self.handle(Event::Message(slot, message));
    }

    /// The process exits, unless it has. It first says why, if it is not simply its own doing.
    pub(super) fn end_process(&mut self, slot: Slot, code: i32, cause: ExitCause) {
        if !self.processes[slot.0].is_alive() {
            return;
        }
        self.processes[slot.0].state = ProcessState::Exited(code);
        self.handle(Event::Exited(slot, ExitStatus::Code(code)));
        match cause {
            ExitCause::PeerLost => self.say(slot, ProcessEvent::PeerLost),
            ExitCause::OutOfMemory => self.say(slot, ProcessEvent::OutOfMemory),
            ExitCause::Own | ExitCause::Stopped => {}
        }
        self.handle(Event::Disconnected(slot));
        self.handle(Event::OutputEnded(slot, String::new()));
    }

    fn handle(&mut self, event: Event) {
        let mut killed = Vec::new();
        for action in self.supervisor.handle(event, self.now) {
            match action {
                Action::Start(Slot(slot), assignment) => {
                    self.processes.truncate(slot);
                    self.processes.push(ModelProcess::new(assignment));
                }
                Action::Assign(Slot(slot), assignment) => self.processes[slot].assignment = assignment,
                Action::Tell(Slot(slot), message) => self.processes[slot].hear(message),
                Action::Signal(Slot(slot), ..) => self.processes[slot].state = ProcessState::Signalled,
                Action::Kill(slot, _) => killed.push(slot),
                // The operator reads the report when a message gets through.
                Action::Report(_) => {}
                // There is no output, the simulation knows who is silent, and its kubelet ends the pod.
                Action::SkipOutput(_) | Action::WatchPeers(_) | Action::Exit(_) => {}
            }
        }
        for slot in killed {
            self.end_process(slot, KILLED, ExitCause::Own);
        }
    }
}
