//! A pod's agent: the real supervisor, whose actions are taken on modelled processes.

use std::time::Duration;

use roundel_membership::machine::MembershipState;
use roundel_membership::supervisor::{
    Action, DEFAULT_GRACE_PERIOD, Event, ExitStatus, Mode, Signal, Supervisor, Time,
};
use roundel_membership::{
    Activity, Directive, ElasticStatus, ExitCause, Host, ProcessEvent, Report, Slot, Timestamp,
};

use super::process::{ModelProcess, ProcessState};

/// The exit code of a process that gets SIGKILL.
const KILLED: i32 = 137;

pub(in crate::simulation) struct Agent {
    /// The supervisor's last report. Setting `leaving` sends the agent SIGTERM, and setting `silent`
    /// gives it the result of its pings.
    pub(in crate::simulation) report: Report,
    /// The newest directive that has reached it.
    pub(in crate::simulation) directive: Option<Directive>,
    /// Its node is silent, toward the operator and its peers.
    pub(in crate::simulation) cut_off: bool,
    /// By slot.
    pub(super) processes: Vec<ModelProcess>,
    supervisor: Supervisor,
    handled_revision: Option<u64>,
    now: Time,
}

impl Agent {
    pub(in crate::simulation) fn new(host: Host) -> Self {
        let supervisor = Supervisor::new(host, Mode::Pod { grace_period: DEFAULT_GRACE_PERIOD });
        Self {
            report: supervisor.report().clone(),
            directive: None,
            cut_off: false,
            processes: Vec::new(),
            supervisor,
            handled_revision: None,
            now: Time::default(),
        }
    }

    pub(in crate::simulation) fn report_of_all_slots(&self) -> Report {
        self.report.clone()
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
        self.report.attempt == state.attempt()
            && !self.report.leaving
            && !self.cut_off
            && self.processes.iter().all(trains)
    }

    /// Gives the supervisor the time, and all that has reached the agent since its last turn.
    pub(super) fn wake(&mut self, now: Timestamp) {
        self.now = Time { monotonic: Duration::from_millis(now.0), wall: now };
        self.notice_signal_and_silence();
        if let Some(directive) = &self.directive
            && self.handled_revision.replace(directive.revision) != Some(directive.revision)
        {
            self.handle(Event::Directive(directive.clone()));
        }
        if self.supervisor.deadline().is_some_and(|deadline| deadline <= self.now.monotonic) {
            self.handle(Event::Timeout);
        }
    }

    fn notice_signal_and_silence(&mut self) {
        let known = self.supervisor.report();
        let signal = (self.report.leaving && !known.leaving).then_some(Event::Signal(Signal::Terminate));
        let silence =
            (self.report.silent != known.silent).then(|| Event::PeersSilent(self.report.silent.clone()));
        for event in [silence, signal].into_iter().flatten() {
            self.handle(event);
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
        self.notice_signal_and_silence();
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
                Action::Report(report) => self.report = report,
                // There is no output, the simulation knows who is silent, and its kubelet ends the pod.
                Action::SkipOutput(_) | Action::WatchPeers(_) | Action::Exit(_) => {}
            }
        }
        for slot in killed {
            self.end_process(slot, KILLED, ExitCause::Own);
        }
    }
}
