//! What an incident costs its job: a retry, a back-off, or nothing.

use std::time::Duration;

use super::{Cause, Incident, Inputs, Stage, Step};
use crate::Timestamp;

/// The first back-off of every kind.
pub const MIN_BACKOFF: Duration = Duration::from_secs(1);
/// No back-off is longer.
pub const MAX_BACKOFF: Duration = Duration::from_secs(300);

/// A failure no longer counts once the job has kept this much more work.
pub const FAILURES_EXPIRE_AFTER: Duration = Duration::from_secs(600);
/// Older failures expire with the oldest that has a mark.
const MAX_FAILURE_MARKS: usize = 32;
/// A job that has run for this long since its last back-off is not in a loop.
const STABLE_AFTER: Duration = Duration::from_secs(600);

/// What a job remembers of its incidents, across attempts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Retries {
    /// How many attempts in a row have ended, or could not begin, with no progress and no counted failure.
    pub setbacks: u32,
    /// The end of the back-off after the last of those.
    pub setback_until: Timestamp,
    /// The most work that the job had kept at any of those. To keep more is progress.
    pub setback_work: Duration,
    /// For each of the last failures that count, the most work that the job had kept by then.
    pub failure_marks: Vec<Duration>,
    /// How many failures no longer count.
    pub expired_failures: u32,
}

/// What a failure of the program means for its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailurePolicy {
    /// It is retried, and not counted.
    Free,
    /// It counts against the back-off limit.
    Counted,
    /// It fails the job.
    Fatal,
}

/// A back-off: `first`, doubled so many `times`, up to `longest`.
pub fn doubled(first: Duration, times: u32, longest: Duration) -> Duration {
    longest.min(first.saturating_mul(2_u32.saturating_pow(times)))
}

/// When a back-off ends that has doubled so often. With `None` there is none.
fn back_off(situation: &Inputs<'_>, doublings: Option<u32>) -> Timestamp {
    situation.now
        + doublings.map_or(Duration::ZERO, |times| doubled(MIN_BACKOFF, times, situation.max_backoff))
}

impl Step {
    /// Counts `incident`, sets the back-off that follows it, and fails the job if that is due.
    pub(super) fn record(&mut self, situation: &Inputs<'_>, incident: Incident) {
        if self.defer(situation, &incident) {
            return;
        }
        let (adapts, had_joined) = (self.ledger.is_adapting(), incident.rank.is_some());
        let doublings = match &incident.cause {
            Cause::Failure(exit) => match (situation.weigh)(exit.code) {
                FailurePolicy::Free if adapts && had_joined => Some(0),
                FailurePolicy::Free if adapts => self.count_failed_join(situation),
                FailurePolicy::Free => self.count_setback(situation, 0),
                weight => Some(self.count_failure(situation, weight)),
            },
            Cause::Stall(_) | Cause::ResetLoop(_) => {
                Some(self.count_failure(situation, FailurePolicy::Counted))
            }
            Cause::JoinFailure(_) => self.count_failed_join(situation),
            Cause::Loss(_) if adapts && had_joined => None,
            Cause::Loss(_) if adapts => self.count_failed_join(situation),
            // A member's replacement is asked for at once, the first time.
            Cause::Loss(_) => self.count_setback(situation, had_joined.into()),
        };
        let restart_at = back_off(situation, doublings);
        self.ledger.elastic.restart_at = self.ledger.elastic.restart_at.max(restart_at);
        self.incidents.push(incident);
    }

    /// Returns how often the back-off has doubled, or nothing for the first `free` setbacks in a row.
    fn count_setback(&mut self, situation: &Inputs<'_>, free: u32) -> Option<u32> {
        let retries = &mut self.ledger.retries;
        // One cause can take many workers, and those that go during the back-off do not lengthen it.
        if situation.now < retries.setback_until {
            return None;
        }
        if situation.now >= retries.setback_until + STABLE_AFTER {
            retries.setbacks = 0;
            retries.setback_work = Duration::ZERO;
        } else if situation.kept_work > retries.setback_work {
            retries.setbacks = 0;
        }
        let doublings = retries.setbacks.checked_sub(free);
        retries.setbacks += 1;
        retries.setback_until = back_off(situation, doublings);
        retries.setback_work = retries.setback_work.max(situation.kept_work);
        doublings
    }

    /// Forgets the failures that the job has got well past.
    pub(super) fn expire_failures(&mut self, situation: &Inputs<'_>) {
        let marks = &mut self.ledger.retries.failure_marks;
        let count = marks.len();
        marks.retain(|mark| situation.kept_work < *mark + FAILURES_EXPIRE_AFTER);
        if marks.len() < count {
            let left = self.ledger.failures.min(marks.len() as u32);
            self.ledger.retries.expired_failures += self.ledger.failures - left;
            self.ledger.failures = left;
        }
    }

    /// Returns how many failures came before this one.
    fn count_failure(&mut self, situation: &Inputs<'_>, weight: FailurePolicy) -> u32 {
        // Work that is done again after a restart is no progress, so a mark is never below an earlier one.
        let marks = &mut self.ledger.retries.failure_marks;
        marks.push(marks.last().copied().unwrap_or_default().max(situation.kept_work));
        marks.drain(..marks.len().saturating_sub(MAX_FAILURE_MARKS));
        self.ledger.failures += 1;
        if weight == FailurePolicy::Fatal || self.ledger.failures > situation.backoff_limit {
            self.ledger.stage = Stage::Failed;
        }
        self.ledger.failures - 1
    }

    /// Newcomers that fail during a back-off were started before it, so they do not lengthen it.
    fn count_failed_join(&mut self, situation: &Inputs<'_>) -> Option<u32> {
        let elastic = &mut self.ledger.elastic;
        if elastic.failed_joins > 0 && situation.now < elastic.restart_at {
            return None;
        }
        elastic.failed_joins += 1;
        elastic.failed_join_revision = self.ledger.revision;
        Some(elastic.failed_joins - 1)
    }
}
