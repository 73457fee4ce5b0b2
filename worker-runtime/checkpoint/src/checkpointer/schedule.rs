//! When the next checkpoint is due, and the events that change that.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

const MIN_SAVE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_SAVE_RETRY_INTERVAL: Duration = Duration::from_secs(30);

/// What the membership asks of a process's checkpointer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// Save nothing, because another rank does.
    #[default]
    Standby,
    /// Save as often as the job asks.
    Periodic,
    /// Save every commit that it can, because the state is in danger.
    Urgent,
}

/// The timing of background saves. It reads no clock.
pub(super) struct Schedule {
    interval: Duration,
    due: Instant,
    /// Holds for urgent saves too, which would otherwise follow one another without a pause.
    not_before: Instant,
}

impl Schedule {
    pub(super) fn new(interval: Duration, now: Instant) -> Self {
        Self { interval, due: now + interval, not_before: now }
    }

    fn next_save(&self, role: Role) -> Option<Instant> {
        match role {
            Role::Standby => None,
            Role::Periodic => Some(self.due.max(self.not_before)),
            Role::Urgent => Some(self.not_before),
        }
    }

    pub(super) fn record_success(&mut self, started: Instant, ended: Instant) {
        self.due = started + self.interval;
        self.not_before = ended + MIN_SAVE_INTERVAL;
    }

    pub(super) fn record_failure(&mut self, started: Instant, ended: Instant) {
        self.due = started + self.interval.min(MAX_SAVE_RETRY_INTERVAL);
        self.not_before = ended + MIN_SAVE_INTERVAL;
    }
}

/// How far the checkpointer's background work has been wound down.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Training,
    /// The caller makes the last save itself, for which the lease must still be renewed.
    LastSave,
    #[default]
    Stopped,
}

#[derive(Default)]
struct Inputs {
    role: Role,
    phase: Phase,
    has_unsaved_commit: bool,
}

/// Wakes the checkpointer's threads. No other lock is taken under this one.
#[derive(Default)]
pub(super) struct Signals {
    inputs: Mutex<Inputs>,
    changed: Condvar,
}

impl Signals {
    pub(super) fn role(&self) -> Role {
        self.inputs.lock().role
    }

    pub(super) fn is_writer(&self) -> bool {
        self.role() != Role::Standby
    }

    pub(super) fn set_role(&self, role: Role) {
        self.inputs.lock().role = role;
        self.changed.notify_all();
    }

    pub(super) fn set_phase(&self, phase: Phase) {
        self.inputs.lock().phase = phase;
        self.changed.notify_all();
    }

    /// Only the first commit after a save wakes a thread, so that frequent commits stay cheap.
    pub(super) fn mark_unsaved_commit(&self) {
        if !std::mem::replace(&mut self.inputs.lock().has_unsaved_commit, true) {
            self.changed.notify_all();
        }
    }

    /// Waits until there is an unsaved commit and `schedule` asks for it. Returns false once training ends.
    pub(super) fn wait_until_due(&self, schedule: &Schedule) -> bool {
        let mut inputs = self.inputs.lock();
        while inputs.phase == Phase::Training {
            match schedule.next_save(inputs.role).filter(|_| inputs.has_unsaved_commit) {
                None => self.changed.wait(&mut inputs),
                Some(time) if time > Instant::now() => {
                    self.changed.wait_until(&mut inputs, time);
                }
                Some(_) => {
                    inputs.has_unsaved_commit = false;
                    return true;
                }
            }
        }
        false
    }

    /// Waits for `duration`. Returns false at once when the checkpointer stops.
    pub(super) fn pause(&self, duration: Duration) -> bool {
        let mut inputs = self.inputs.lock();
        self.changed.wait_while_for(&mut inputs, |inputs| inputs.phase != Phase::Stopped, duration);
        inputs.phase != Phase::Stopped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_failed_save_is_retried_within_30_s_and_urgent_saves_come_once_a_second() {
        let start = Instant::now();
        let mut schedule = Schedule::new(300 * SECOND, start);
        let waits = |schedule: &Schedule| {
            [Role::Standby, Role::Periodic, Role::Urgent]
                .map(|role| schedule.next_save(role).map(|time| (time - start).as_secs()))
        };
        assert_eq!(waits(&schedule), [None, Some(300), Some(0)]);
        schedule.record_failure(start + 300 * SECOND, start + 302 * SECOND);
        assert_eq!(waits(&schedule), [None, Some(330), Some(303)]);
        schedule.record_success(start + 330 * SECOND, start + 700 * SECOND);
        assert_eq!(waits(&schedule), [None, Some(701), Some(701)]);
    }

    #[test]
    fn a_change_of_role_wakes_the_thread_for_a_commit_that_is_not_due() {
        let (signals, schedule) = (Signals::default(), Schedule::new(3600 * SECOND, Instant::now()));
        signals.set_phase(Phase::Training);
        signals.set_role(Role::Periodic);
        signals.mark_unsaved_commit();
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| signals.wait_until_due(&schedule));
            signals.set_role(Role::Urgent);
            assert!(waiter.join().unwrap());

            let waiter = scope.spawn(|| signals.wait_until_due(&schedule));
            signals.set_phase(Phase::LastSave);
            assert!(!waiter.join().unwrap(), "one commit was due twice");
        });
    }
}
