//! How often a job's status is written. A status grows with the job, and so does the number of changes
//! to it, so writing each would cost the square of the job's size.

use std::time::{Duration, Instant};

use roundel_net::Throttle;
use roundel_planner::Change;

const COST_OF_WRITE: Duration = Duration::from_millis(250);
const COST_PER_POD: Duration = Duration::from_millis(2);
/// Decisions may run up this much debt. Observations may run up none, so they never delay a decision.
const MAX_DECISION_DEBT: Duration = Duration::from_secs(30);
/// A job rests between passes, so that changes gather.
const REST_PER_POD: Duration = Duration::from_micros(50);

/// Jobs that come this close together are one batch, such as a sweep.
const BATCH_GAP: Duration = Duration::from_millis(200);
const MAX_BATCH_DELAY: Duration = Duration::from_secs(3);

/// When to store a new state.
pub enum Write {
    Needless,
    Now,
    /// The actions rest on no new decision, so they may take effect meanwhile.
    ObservationsAfter(Duration),
    DecisionsAfter(Duration),
}

#[derive(Default)]
pub struct RateLimit {
    writes: Throttle,
    arrived_at: Option<Instant>,
}

impl RateLimit {
    /// While a batch of jobs arrives, each gets its pods before any goes further. Returns how long this
    /// job should wait for that. `last_arrival` is shared by all jobs.
    pub fn batch_delay(
        &mut self,
        is_new: bool,
        last_arrival: &mut Option<Instant>,
        now: Instant,
    ) -> Option<Duration> {
        if is_new {
            self.arrived_at = Some(now);
            *last_arrival = Some(now);
        }
        let (own, last) = self.arrived_at.zip(*last_arrival)?;
        (own < last && now < (last + BATCH_GAP).min(own + MAX_BATCH_DELAY)).then_some(BATCH_GAP / 2)
    }

    /// For a job with so many `pods`. A write that is due now is charged.
    pub fn schedule(&mut self, change: Change, pods: usize, now: Instant) -> Write {
        let max_debt = match change {
            Change::None => return Write::Needless,
            Change::Observations => Duration::ZERO,
            Change::Decisions => MAX_DECISION_DEBT,
        };
        match self.writes.wait(max_debt, now) {
            Duration::ZERO => {
                self.writes.charge(COST_OF_WRITE + COST_PER_POD * pods as u32, now);
                Write::Now
            }
            wait if change == Change::Observations => Write::ObservationsAfter(wait),
            wait => Write::DecisionsAfter(wait),
        }
    }
}

/// How long a job with so many `pods` rests after a pass.
pub fn rest(pods: usize) -> Duration {
    REST_PER_POD * pods as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_job_defers_only_to_a_later_one_and_not_for_long() {
        let (mut first, mut last, start) = (RateLimit::default(), None, Instant::now());
        assert_eq!(
            (first.batch_delay(true, &mut last, start), first.batch_delay(false, &mut last, start)),
            (None, None)
        );
        let deferred = (1..100).map(|tick| start + BATCH_GAP * tick).filter(|now| {
            RateLimit::default().batch_delay(true, &mut last, *now);
            first.batch_delay(false, &mut last, *now).is_some()
        });
        assert_eq!(deferred.count(), 14);
    }

    #[test]
    fn a_flood_of_observations_is_written_a_few_times_a_second_and_holds_up_no_decision() {
        let (mut limit, start) = (RateLimit::default(), Instant::now());
        let mut writes = |change, times: std::ops::Range<u64>| {
            let times = times.map(|milliseconds| start + Duration::from_millis(milliseconds));
            times.filter(|now| matches!(limit.schedule(change, 0, *now), Write::Now)).count()
        };
        assert_eq!(writes(Change::Observations, 0..10_000), 40);
        assert_eq!(writes(Change::Decisions, 10_000..10_100), 100);
        assert_eq!(writes(Change::Decisions, 10_100..20_000), 60);
    }
}
