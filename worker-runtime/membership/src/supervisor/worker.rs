//! Brings one worker's processes in line with the newest directive, and with the agent's signals.

use std::time::Duration;

use super::interface::{Action, Event, Mode, Outcome, Signal, Time};
use super::peers;
use super::process::{Escalation, SupervisedProcess};
use crate::{
    AgentEvent, Attempt, Directive, ExitCause, Host, Membership, Order, ProcessEvent, Protection, Report,
    Silence, Slot,
};

/// How often the processes of an elastic job send a heartbeat.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// How near a worker is to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// The agent has got no signal.
    Active,
    /// The pod has got SIGTERM, and its processes train on until a new membership lets them go.
    Draining,
    /// The processes are being ended, because the agent has got this signal.
    Terminating(Signal),
    Exited,
}

/// One start of all of a worker's processes.
#[derive(Debug)]
struct Run {
    attempt: Attempt,
    incarnation: u64,
    membership: Membership,
    /// Some rank of the job has exited 0.
    finishing: bool,
    /// One for each slot.
    processes: Vec<SupervisedProcess>,
}

/// The state machine of one worker's agent. Only [`Supervisor::handle`] changes it.
#[derive(Debug)]
pub struct Supervisor {
    mode: Mode,
    phase: Phase,
    /// That of the newest directive.
    revision: Option<u64>,
    /// The newest directive's order, until it has been carried out.
    pending_order: Option<Order>,
    /// The current run, or the last.
    run: Option<Run>,
    silent_peers: Vec<Silence>,
    protection: Protection,
    next_heartbeat_check: Option<Duration>,
    last_report: Report,
}

impl Supervisor {
    /// A supervisor with one slot for each of `host`'s ports. It runs nothing until it is told to.
    pub fn new(host: Host, mode: Mode) -> Self {
        Self {
            mode,
            phase: Phase::Active,
            revision: None,
            pending_order: None,
            run: None,
            silent_peers: Vec::new(),
            protection: Protection::default(),
            next_heartbeat_check: None,
            last_report: Report::idle(host),
        }
    }

    /// What the worker has to report now.
    pub fn report(&self) -> &Report {
        &self.last_report
    }

    /// The monotonic time at which [`Event::Timeout`] is due, if any. Every event may change it.
    pub fn deadline(&self) -> Option<Duration> {
        self.processes().iter().filter_map(SupervisedProcess::deadline).chain(self.next_heartbeat_check).min()
    }

    /// Takes in one event, and returns what is to be done about it.
    #[must_use]
    pub fn handle(&mut self, event: Event, now: Time) -> Vec<Action> {
        let mut actions = Vec::new();
        if self.phase == Phase::Exited {
            return actions;
        }
        // This event may end rank 0's time to save, which has lasted until now.
        self.extend_last_save(now);
        // Heartbeats are most of all events, and lead to no action.
        let is_heartbeat = matches!(event, Event::Message(_, ProcessEvent::Heartbeat));
        self.apply(event, now, &mut actions);
        if is_heartbeat {
            return actions;
        }
        let outcome = self.outcome();
        if outcome.is_none() {
            self.follow_order(now, &mut actions);
        }
        self.extend_last_save(now);
        for process in self.processes_mut() {
            process.escalate_if_due(now, &mut actions);
        }
        self.schedule_heartbeat_check(now);
        self.update_report(&mut actions);
        if let Some(outcome) = outcome {
            self.phase = Phase::Exited;
            actions.push(Action::Exit(outcome));
        }
        actions
    }

    fn apply(&mut self, event: Event, now: Time, actions: &mut Vec<Action>) {
        match event {
            Event::Directive(directive) => self.accept(directive),
            Event::Signal(signal) => self.shut_down(signal, now, actions),
            Event::PeersSilent(silent_peers) => self.silent_peers = silent_peers,
            Event::Timeout => self.check_heartbeats(now, actions),
            Event::Connected(slot) => self.connect(slot, actions),
            Event::StartFailed(slot, reason) => {
                self.update(slot, |process| process.fail_to_start(reason, now))
            }
            Event::Message(slot, message) => {
                self.note_protection(&message);
                self.update(slot, |process| process.receive(message, now));
            }
            Event::Disconnected(slot) => self.update(slot, |process| process.disconnect(now)),
            Event::Exited(slot, status) => self.update(slot, |process| process.record_exit(status, now)),
            Event::OutputEnded(slot, lines) => self.update(slot, |process| process.record_last_lines(lines)),
        }
    }

    fn note_protection(&mut self, message: &ProcessEvent) {
        match message {
            ProcessEvent::Protected(sizes) => {
                self.protection.sizes.clone_from(sizes);
                self.protection.obstacle = None;
            }
            ProcessEvent::HoldsSnapshot => self.protection.snapshot_attempt = self.last_report.attempt,
            ProcessEvent::Unprotected(obstacle) => self.protection.obstacle.clone_from(obstacle),
            _ => {}
        }
    }

    /// An older directive comes from a deposed operator, and must not undo a newer one.
    fn accept(&mut self, Directive { revision, order }: Directive) {
        if self.revision.is_none_or(|newest| newest < revision) {
            self.revision = Some(revision);
            self.pending_order = Some(order);
        }
    }

    fn connect(&mut self, Slot(slot): Slot, actions: &mut Vec<Action>) {
        if let Some(run) = &mut self.run
            && let Some(process) = run.processes.get_mut(slot)
        {
            process.connect(&run.membership, actions);
            if run.finishing {
                process.tell(AgentEvent::Finishing, actions);
            }
        }
    }

    /// The first SIGTERM is a termination notice, which leaves the processes time to keep their work.
    /// Any other signal is passed on at once.
    fn shut_down(&mut self, signal: Signal, now: Time, actions: &mut Vec<Action>) {
        let is_notice = self.phase == Phase::Active && signal == Signal::Terminate;
        // The processes of a deleted elastic job would wait in vain for a membership that lets them go.
        let is_abandoned = self.is_elastic() && self.pending_order == Some(Order::Abandon);
        let can_drain = self.is_pod()
            && self.is_elastic()
            && self.processes().iter().all(SupervisedProcess::is_in_elastic_run);
        if !is_notice || is_abandoned {
            self.pass_on(signal, now, actions);
        } else if can_drain {
            self.phase = Phase::Draining;
            for process in self.processes() {
                process.tell(AgentEvent::TerminationNotice, actions);
            }
        } else {
            self.terminate_gracefully(now, actions);
        }
    }

    fn pass_on(&mut self, signal: Signal, now: Time, actions: &mut Vec<Action>) {
        self.phase = Phase::Terminating(signal);
        let escalation = self.escalation_after_signal();
        for process in self.processes_mut() {
            process.signal(signal, escalation, now, actions);
        }
    }

    fn terminate_gracefully(&mut self, now: Time, actions: &mut Vec<Action>) {
        self.phase = Phase::Terminating(Signal::Terminate);
        let escalation = self.escalation_after_signal();
        for process in self.processes_mut() {
            process.terminate_gracefully(escalation, now, actions);
        }
    }

    fn escalation_after_signal(&self) -> Escalation {
        if self.is_pod() { Escalation::Kubelet } else { Escalation::Supervisor }
    }

    /// How the worker ends, if that is due.
    fn outcome(&self) -> Option<Outcome> {
        if !self.is_idle() {
            return None;
        }
        let exits = || self.processes().iter().filter_map(SupervisedProcess::exit);
        let failed = || {
            let own_failure = exits().find(|exit| exit.code != 0 && exit.cause < ExitCause::PeerLost);
            Outcome::Failed(own_failure.map(|exit| exit.code))
        };
        match (self.phase, &self.pending_order) {
            (Phase::Draining, _) => Some(Outcome::Signalled(Signal::Terminate)),
            (Phase::Terminating(signal), _) => Some(Outcome::Signalled(signal)),
            (_, Some(Order::Exit { success: true })) => Some(Outcome::Complete),
            // A pod outlives a job that was deleted without its dependents, and then goes by its own exits.
            (_, Some(Order::Abandon)) if self.run.is_some() && exits().all(|exit| exit.code == 0) => {
                Some(Outcome::Complete)
            }
            (_, Some(Order::Exit { success: false } | Order::Abandon)) => Some(failed()),
            (_, Some(Order::Run { .. } | Order::Wait) | None) => None,
        }
    }

    fn follow_order(&mut self, now: Time, actions: &mut Vec<Action>) {
        let Some(order) = self.pending_order.take() else { return };
        match order {
            Order::Run { attempt, incarnation, membership, finishing } if self.runs(attempt, incarnation) => {
                self.update_run(membership, finishing, actions);
            }
            Order::Run { attempt, incarnation, membership, finishing } if self.is_idle() => {
                self.watch_peers(&membership, actions);
                let processes = (0..self.last_report.host.ports.len())
                    .map(|slot| SupervisedProcess::start(Slot(slot), &membership, actions))
                    .collect();
                self.run = Some(Run { attempt, incarnation, membership, finishing, processes });
            }
            // Every other order needs the processes to have ended first.
            order => {
                match (self.phase, &order) {
                    (Phase::Draining, Order::Abandon) => self.pass_on(Signal::Terminate, now, actions),
                    (Phase::Draining, _) => self.terminate_gracefully(now, actions),
                    (_, Order::Abandon) => {}
                    _ => {
                        for process in self.processes_mut() {
                            process.stop(now, actions);
                        }
                    }
                }
                self.pending_order = Some(order);
            }
        }
    }

    /// Tells the running processes what is new in an order for their own run.
    fn update_run(&mut self, membership: Membership, finishing: bool, actions: &mut Vec<Action>) {
        let Some(mut run) = self.run.take() else { return };
        if run.membership != membership {
            for process in &mut run.processes {
                process.reassign(&run.membership, &membership, actions);
            }
            self.watch_peers(&membership, actions);
            run.membership = membership;
        }
        if finishing && !run.finishing {
            run.finishing = true;
            for process in &run.processes {
                process.tell(AgentEvent::Finishing, actions);
            }
        }
        self.run = Some(run);
    }

    fn watch_peers(&self, membership: &Membership, actions: &mut Vec<Action>) {
        // A launcher cannot replace a host of a fixed-size job, so it waits for one that is only paused.
        if self.is_pod() || membership.elastic.is_some() {
            actions.push(Action::WatchPeers(peers::to_watch(membership)));
        }
    }

    fn extend_last_save(&mut self, now: Time) {
        // Only a worker's first slot can have rank 0.
        if let Some(first) = self.run.as_mut().and_then(|run| run.processes.first_mut()) {
            first.extend_last_save(self.mode, &self.silent_peers, now);
        }
    }

    /// Checks are counted and not seconds, so an agent that was itself paused takes nobody for frozen.
    fn check_heartbeats(&mut self, now: Time, actions: &mut Vec<Action>) {
        if self.next_heartbeat_check.take_if(|due| *due <= now.monotonic).is_some() {
            for process in self.processes_mut() {
                process.check_heartbeat(actions);
            }
        }
    }

    /// Only the processes of an elastic job send heartbeats.
    fn schedule_heartbeat_check(&mut self, now: Time) {
        let next = self.next_heartbeat_check.unwrap_or(now.monotonic + HEARTBEAT_INTERVAL);
        self.next_heartbeat_check = (self.is_elastic() && !self.is_idle()).then_some(next);
    }

    fn update_report(&mut self, actions: &mut Vec<Action>) {
        let report = Report {
            host: self.last_report.host.clone(),
            attempt: self.run.as_ref().map_or(Attempt(0), |run| run.attempt),
            incarnation: self.run.as_ref().map_or(0, |run| run.incarnation),
            processes: self.processes().iter().map(SupervisedProcess::report).collect(),
            leaving: self.phase != Phase::Active,
            silent: self.silent_peers.clone(),
            protection: self.protection.clone(),
        };
        if report != self.last_report {
            self.last_report = report.clone();
            actions.push(Action::Report(report));
        }
    }

    fn update(&mut self, Slot(slot): Slot, change: impl FnOnce(&mut SupervisedProcess)) {
        if let Some(process) = self.processes_mut().get_mut(slot) {
            change(process);
        }
    }

    fn processes(&self) -> &[SupervisedProcess] {
        self.run.as_ref().map_or(&[], |run| &run.processes)
    }

    fn processes_mut(&mut self) -> &mut [SupervisedProcess] {
        self.run.as_mut().map_or(&mut [], |run| &mut run.processes)
    }

    fn runs(&self, attempt: Attempt, incarnation: u64) -> bool {
        self.run.as_ref().is_some_and(|run| run.attempt == attempt && run.incarnation == incarnation)
    }

    fn is_idle(&self) -> bool {
        self.processes().iter().all(|process| process.exit().is_some())
    }

    fn is_elastic(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.membership.elastic.is_some())
    }

    fn is_pod(&self) -> bool {
        matches!(self.mode, Mode::Pod { .. })
    }
}
