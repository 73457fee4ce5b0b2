//! A supervisor with a virtual clock, and the events that tests give it.

use std::time::Duration;

use crate::supervisor::{Action, Event, ExitStatus, Mode, Signal, SignalTarget, Supervisor, Time};
use crate::{
    Activity, AgentEvent, Attempt, Directive, ElasticRole, ElasticStatus, Exit, Host, Membership,
    MembershipId, MembershipKey, Order, ProcessEvent, Role, Slot, Timestamp,
};

pub(super) const POD: Mode = Mode::Pod { grace_period: Duration::from_secs(120) };
pub(super) const FIRST: Slot = Slot(0);
pub(super) const SECOND: Slot = Slot(1);

/// A job of `workers` with `slots` each, as the one at `position` sees its first membership.
pub(super) fn fixed_size(position: usize, workers: u16, slots: u16) -> Membership {
    let host = |index: u16| Host {
        address: [192, 0, 2, 1].into(),
        ports: (index * slots..(index + 1) * slots).collect(),
    };
    Membership {
        membership_id: MembershipId(1),
        key: MembershipKey(Vec::new()),
        hosts: (0..workers).map(host).collect(),
        position,
        elastic: None,
        saved_step: None,
        checkpointed: false,
    }
}

pub(super) fn elastic(position: usize, workers: u16, slots: u16) -> Membership {
    let role = ElasticRole { role: Role::Member, min_valid_id: MembershipId(0), desired_workers: 0 };
    Membership { elastic: Some(role), ..fixed_size(position, workers, slots) }
}

pub(super) fn run(attempt: u32, membership: Membership) -> Order {
    Order::Run { attempt: Attempt(attempt), incarnation: 0, membership, finishing: false }
}

pub(super) fn sigterm(target: SignalTarget) -> Action {
    Action::Signal(FIRST, Signal::Terminate, target)
}

pub(super) fn told(message: AgentEvent) -> Action {
    Action::Tell(FIRST, message)
}

/// Its methods return the actions that follow, but for reports.
pub(super) struct Worker {
    pub(super) supervisor: Supervisor,
    now: Duration,
    revision: u64,
}

impl Worker {
    pub(super) fn idle(mode: Mode, membership: &Membership) -> Self {
        let supervisor = Supervisor::new(membership.hosts[membership.position].clone(), mode);
        Self { supervisor, now: Duration::ZERO, revision: 0 }
    }

    /// Its processes run, but have not called `init`.
    pub(super) fn started(mode: Mode, membership: Membership) -> Self {
        let mut worker = Self::idle(mode, &membership);
        worker.order(run(1, membership));
        worker
    }

    /// Its processes have called `init`, and hold the state inside `elastic.run`.
    pub(super) fn training(mode: Mode, membership: Membership) -> Self {
        let mut worker = Self::started(mode, membership);
        let status =
            ElasticStatus { membership_id: MembershipId(1), activity: Activity::Training, synced: true };
        for slot in worker.slots() {
            worker.handle(Event::Connected(slot));
            worker.say(slot, ProcessEvent::ElasticStatus(status));
        }
        worker
    }

    /// Its processes train, and keep checkpoints.
    pub(super) fn checkpointing(mode: Mode, membership: Membership) -> Self {
        let mut worker = Self::training(mode, membership);
        for slot in worker.slots() {
            worker.say(slot, ProcessEvent::StopsAtCommit(true));
        }
        worker
    }

    fn slots(&self) -> impl Iterator<Item = Slot> + use<> {
        (0..self.supervisor.report().host.ports.len()).map(Slot)
    }

    pub(super) fn handle_with_reports(&mut self, event: Event) -> Vec<Action> {
        let now = Time { monotonic: self.now, wall: Timestamp(0) + self.now };
        self.supervisor.handle(event, now)
    }

    pub(super) fn handle(&mut self, event: Event) -> Vec<Action> {
        let mut actions = self.handle_with_reports(event);
        actions.retain(|action| !matches!(action, Action::Report(_)));
        actions
    }

    pub(super) fn order(&mut self, order: Order) -> Vec<Action> {
        self.revision += 1;
        self.handle(Event::Directive(Directive { revision: self.revision, order }))
    }

    pub(super) fn say(&mut self, slot: Slot, message: ProcessEvent) -> Vec<Action> {
        self.handle(Event::Message(slot, message))
    }

    pub(super) fn terminate(&mut self) -> Vec<Action> {
        self.handle(Event::Signal(Signal::Terminate))
    }

    /// The process exits, and all that it has written and said is read.
    pub(super) fn exit(&mut self, slot: Slot, code: i32) -> Vec<Action> {
        let events = [
            Event::Disconnected(slot),
            Event::Exited(slot, ExitStatus::Code(code)),
            Event::OutputEnded(slot, String::new()),
        ];
        events.into_iter().flat_map(|event| self.handle(event)).collect()
    }

    /// Lets time pass, and wakes the supervisor at each of its deadlines.
    pub(super) fn wait(&mut self, seconds: u64) -> Vec<Action> {
        let end = self.now + Duration::from_secs(seconds);
        let mut actions = Vec::new();
        while let Some(deadline) = self.supervisor.deadline().filter(|deadline| *deadline <= end) {
            self.now = self.now.max(deadline);
            actions.extend(self.handle(Event::Timeout));
        }
        self.now = end;
        actions
    }

    /// Lets time pass with the agent itself stopped.
    pub(super) fn pause(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
    }

    pub(super) fn reported_exit(&self, Slot(slot): Slot) -> Option<&Exit> {
        self.supervisor.report().processes[slot].exit.as_ref()
    }
}
