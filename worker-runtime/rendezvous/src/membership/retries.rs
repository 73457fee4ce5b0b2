//! What an incident costs its job: a retry, a back-off, or nothing.

use std::time::Duration;

use super::{Cause, Incident, Situation, Stage, Step};

/// The first back-off of every kind.
pub const MIN_BACKOFF: Duration = Duration::from_secs(1);
/// No back-off is longer.
pub const MAX_BACKOFF: Duration = Duration::from_secs(300);

/// What a failure of the program means for its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weight {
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

impl Step {
    /// Counts `incident`, sets the back-off that follows it, and fails the job if that is due.
    pub(super) fn record(&mut self, situation: &Situation<'_>, incident: Incident) {
        let doublings = match &incident.cause {
            Cause::Failure(exit) => match (situation.weigh)(exit.code) {
                Weight::Free => Some(0),
                weight => Some(self.count_failure(situation, weight)),
            },
            Cause::JoinFailure(_) => self.count_failed_join(situation),
            Cause::Loss(_) if incident.rank.is_some() => None,
            // A node that turns every new worker away must not cause a storm of them.
            Cause::Loss(_) => Some(0),
        };
        let backoff =
            doublings.map_or(Duration::ZERO, |times| doubled(MIN_BACKOFF, times, situation.max_backoff));
        self.ledger.elastic.restart_at = self.ledger.elastic.restart_at.max(situation.now + backoff);
        self.incidents.push(incident);
    }

    /// Returns how many failures came before this one.
    fn count_failure(&mut self, situation: &Situation<'_>, weight: Weight) -> u32 {
        self.ledger.failures += 1;
        if weight == Weight::Fatal || self.ledger.failures > situation.backoff_limit {
            self.ledger.stage = Stage::Failed;
        }
        self.ledger.failures - 1
    }

    /// Newcomers that fail during a back-off were started before it, so they do not lengthen it.
    fn count_failed_join(&mut self, situation: &Situation<'_>) -> Option<u32> {
        let elastic = &mut self.ledger.elastic;
        if elastic.failed_joins > 0 && situation.now < elastic.restart_at {
            return None;
        }
        elastic.failed_joins += 1;
        elastic.failed_join_revision = self.ledger.revision;
        Some(elastic.failed_joins - 1)
    }
}
