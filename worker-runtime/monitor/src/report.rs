//! Turns the ranks' status into the one [`Diagnosis`] that the launcher gets. It reads no clock.

use std::time::Duration;

use roundel_engine::tracker::{RankStatus, Time};
use roundel_membership::{Counters, Diagnosis, MembershipId, Stall};

use crate::straggler::Stragglers;

pub(crate) struct Reporter {
    membership_id: MembershipId,
    slow_after: Option<Duration>,
    /// Each rank's last known counters.
    counters: Vec<Counters>,
    stragglers: Stragglers,
    last: Diagnosis,
}

impl Reporter {
    pub(crate) fn new(membership_id: MembershipId, size: usize, slow_after: Option<Duration>) -> Self {
        Self {
            membership_id,
            slow_after,
            counters: vec![Counters::default(); size],
            stragglers: Stragglers::default(),
            last: Diagnosis::default(),
        }
    }

    /// Takes in one poll's answers, by rank, and gives the diagnosis if it has changed.
    pub(crate) fn update(
        &mut self,
        answers: &[Option<RankStatus>],
        stall: Option<Stall>,
        now: Time,
    ) -> Option<Diagnosis> {
        for (counters, answer) in self.counters.iter_mut().zip(answers) {
            if let Some(answer) = answer {
                *counters = answer.counters;
            }
        }
        if let Some(slow_after) = self.slow_after
            && answers.iter().all(Option::is_some)
        {
            self.stragglers.observe(&self.counters, now, slow_after);
        }
        let gpu_fallback = answers.iter().flatten().find_map(|answer| answer.gpu_fallback.clone());
        let diagnosis = Diagnosis {
            membership_id: self.membership_id,
            stall,
            slow: self.stragglers.named.clone(),
            counters: self.counters.iter().take(Diagnosis::MAX_COUNTERS).copied().collect(),
            // A fallback lasts for the whole membership, also if its rank misses a poll.
            gpu_fallback: gpu_fallback.or_else(|| self.last.gpu_fallback.clone()),
        };
        if diagnosis == self.last {
            return None;
        }
        for rank in diagnosis.slow.iter().filter(|rank| !self.last.slow.contains(rank)) {
            tracing::warn!("rank {rank} keeps the others waiting. A timeline shows where.");
        }
        self.last = diagnosis.clone();
        Some(diagnosis)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_fallback_of_any_rank_is_passed_on_and_outlasts_a_missed_poll() {
        let mut reporter = Reporter::new(MembershipId(1), 2, None);
        let mut poll = |rank_1| reporter.update(&[Some(RankStatus::default()), rank_1], None, 0);
        assert_eq!(poll(Some(RankStatus::default())).unwrap().gpu_fallback, None);
        let status = RankStatus { gpu_fallback: Some("no NCCL".into()), ..RankStatus::default() };
        let as_received = serde_json::from_value(serde_json::json!(status)).unwrap();
        assert_eq!(poll(Some(as_received)).unwrap().gpu_fallback.as_deref(), Some("no NCCL"));
        assert_eq!(poll(None), None);
    }
}
