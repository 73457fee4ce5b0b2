//! Counts training steps and the time that they took. It reads no clock.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use roundel_checkpoint::Progress;
use roundel_membership::{MembershipId, Rollback, Throughput};

const REPORT_INTERVAL: Duration = Duration::from_secs(5);

/// The progress of the live state. A commit keeps a copy, which is rolled back to and checkpointed.
#[derive(Default)]
pub(crate) struct StepCounter {
    progress: Progress,
    /// When the last step ended, or the state was last set.
    last_step_at: Option<Instant>,
    /// The optimizers that have made their update in the current step.
    updated: HashSet<usize>,
    membership_id: MembershipId,
    /// The step and the time up to which this membership's throughput has been reported.
    reported: Option<(u64, Instant)>,
    /// Steps undone since the last membership that made one.
    undone: u64,
    /// Steps undone on the way into this membership.
    rolled_back: u64,
    earlier_rollback: Option<Rollback>,
}

impl StepCounter {
    pub(crate) fn progress(&self) -> Progress {
        self.progress
    }

    /// The first step of a membership is reported at once, since it ends a recovery.
    pub(crate) fn enter(&mut self, membership_id: MembershipId) {
        if self.rolled_back > 0 {
            let steps = std::mem::take(&mut self.rolled_back);
            self.earlier_rollback = Some(Rollback { membership_id: self.membership_id, steps });
        }
        self.membership_id = membership_id;
        self.reported = None;
    }

    pub(crate) fn start_from(&mut self, progress: Progress, now: Instant) {
        self.progress = progress;
        self.last_step_at = Some(now);
    }

    pub(crate) fn roll_back(&mut self, progress: Progress, now: Instant) {
        self.undone += self.progress.step.saturating_sub(progress.step);
        self.start_from(progress, now);
    }

    /// Optimizers that take turns, as in a GAN, make one step together. Gives a report if one is due.
    pub(crate) fn count_update(&mut self, optimizer: usize, now: Instant) -> Option<Throughput> {
        let begins_step = self.updated.is_empty() || self.updated.contains(&optimizer);
        if begins_step {
            self.updated.clear();
        }
        self.updated.insert(optimizer);
        if begins_step { self.count_step(now) } else { None }
    }

    /// A commit stands for a step in a script that has no `DistributedOptimizer`.
    pub(crate) fn count_commit(&mut self, now: Instant) -> Option<Throughput> {
        if self.updated.is_empty() { self.count_step(now) } else { None }
    }

    fn count_step(&mut self, now: Instant) -> Option<Throughput> {
        let began = self.last_step_at.replace(now).unwrap_or(now);
        self.progress.step += 1;
        self.progress.training_time += now - began;
        match self.reported {
            Some((_, at)) if now - at < REPORT_INTERVAL => return None,
            Some(_) => {}
            None => {
                self.rolled_back = std::mem::take(&mut self.undone);
                self.reported = Some((self.progress.step - 1, began));
            }
        }
        self.take_report()
    }

    /// The throughput since the last report, if there has been a step since.
    pub(crate) fn take_report(&mut self) -> Option<Throughput> {
        let (from_step, from) = self.reported.filter(|(step, _)| *step < self.progress.step)?;
        let until = self.last_step_at?;
        self.reported = Some((self.progress.step, until));
        let hours = (until - from).as_secs_f64() / 3600.0;
        let steps = (self.progress.step - from_step) as f64;
        Some(Throughput {
            membership_id: self.membership_id,
            step: self.progress.step,
            training_milliseconds: self.progress.training_time.as_millis() as u64,
            steps_per_hour: if hours > 0.0 { (steps / hours).round() as u64 } else { 0 },
            rolled_back: self.rolled_back,
            earlier_rollback: self.earlier_rollback,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn optimizers_that_take_turns_make_one_step_and_commits_then_make_none() {
        let (mut counter, now) = (StepCounter::default(), Instant::now());
        counter.count_commit(now);
        for optimizer in [1, 2, 1, 2, 1] {
            counter.count_update(optimizer, now);
            counter.count_commit(now);
        }
        assert_eq!(counter.progress().step, 4);
    }

    #[test]
    fn a_rollback_takes_back_steps_and_their_time_and_the_next_membership_reports_them() {
        let (mut counter, start) = (StepCounter::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        counter.start_from(Progress::default(), at(0));
        assert_eq!(counter.count_commit(at(1)).map(|report| report.steps_per_hour), Some(3600));
        let committed = counter.progress();
        assert_eq!([2, 3].map(|seconds| counter.count_commit(at(seconds))), [None, None]);

        counter.roll_back(committed, at(60));
        counter.enter(MembershipId(2));
        let expected = Throughput {
            membership_id: MembershipId(2),
            step: 2,
            training_milliseconds: 3000,
            steps_per_hour: 1800,
            rolled_back: 2,
            earlier_rollback: None,
        };
        assert_eq!(counter.count_commit(at(62)), Some(expected));
        assert_eq!(counter.take_report(), None);

        counter.enter(MembershipId(3));
        let next = counter.count_commit(at(63)).unwrap();
        let earlier = Rollback { membership_id: MembershipId(2), steps: 2 };
        assert_eq!((next.rolled_back, next.earlier_rollback), (0, Some(earlier)));
    }
}
