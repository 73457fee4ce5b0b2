//! When the next checkpoint is due.

use std::time::{Duration, Instant};

const MIN_SAVE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_SAVE_RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// How long an urgent save waits for a compared commit.
const URGENT_COMPARISON_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a save that was asked for does. One at the interval waits for an interval.
const REQUESTED_COMPARISON_TIMEOUT: Duration = Duration::from_secs(30);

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

    /// When a save is due, and for how long it then waits for a compared commit.
    pub(super) fn timing(&self, role: Role, is_requested: bool) -> Option<(Instant, Duration)> {
        let timeout = match role {
            Role::Urgent => URGENT_COMPARISON_TIMEOUT,
            Role::Periodic if is_requested => self.interval.min(REQUESTED_COMPARISON_TIMEOUT),
            Role::Periodic | Role::Standby => self.interval,
        };
        let pace = if role == Role::Periodic && is_requested { Role::Urgent } else { role };
        Some((self.next_save(pace)?, timeout))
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
}
