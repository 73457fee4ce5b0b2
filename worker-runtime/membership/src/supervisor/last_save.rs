//! How long rank 0 may take over the checkpoint that it saves when it is asked to stop.

use std::time::Duration;

use super::interface::{DEFAULT_GRACE_PERIOD, Mode};
use crate::{CheckpointReport, Silence};

/// The first request to a process to save and exit.
#[derive(Clone, Copy, Debug)]
pub(super) struct SaveRequest {
    made_at: Duration,
    /// The step of the process's last checkpoint at that time.
    saved_before: Option<u64>,
}

impl SaveRequest {
    pub(super) fn new(checkpoints: &CheckpointReport, now: Duration) -> Self {
        Self { made_at: now, saved_before: saved_step(checkpoints) }
    }

    /// Whether rank 0 should still be left to save.
    pub(super) fn allows_more_time(
        self,
        mode: Mode,
        silent_peers: &[Silence],
        checkpoints: &CheckpointReport,
        now: Duration,
    ) -> bool {
        let elapsed = now.saturating_sub(self.made_at);
        let has_saved = saved_step(checkpoints) != self.saved_before;
        match mode {
            // A pod that is not being deleted can keep the only copy of the state until the store works.
            Mode::Pod { .. } if checkpoints.problem.is_some() => true,
            Mode::Pod { grace_period } => {
                // While all peers answer, the ranks may reach one more commit, which is saved too.
                let may_commit_again = !silent_peers.iter().any(|silence| silence.overdue);
                elapsed < grace_period && (may_commit_again || !has_saved)
            }
            Mode::Launcher => elapsed < DEFAULT_GRACE_PERIOD && !has_saved,
        }
    }
}

fn saved_step(checkpoints: &CheckpointReport) -> Option<u64> {
    checkpoints.saved.map(|(step, _)| step)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Timestamp;

    #[test]
    fn a_save_gets_the_grace_period_and_one_that_fails_keeps_its_pod() {
        let in_a_pod = Mode::Pod { grace_period: Duration::from_secs(120) };
        let silence = [Silence { peer: ([192, 0, 2, 1], 1).into(), overdue: true }];
        let (pod, cut_off, launcher) =
            ((in_a_pod, &[][..]), (in_a_pod, &silence[..]), (Mode::Launcher, &[][..]));
        let saving = CheckpointReport { saved: Some((5, Timestamp(1))), ..CheckpointReport::default() };
        let saved = CheckpointReport { saved: Some((9, Timestamp(2))), ..CheckpointReport::default() };
        let failing = CheckpointReport { problem: Some("denied".into()), ..saving.clone() };
        let request = SaveRequest::new(&saving, Duration::ZERO);
        let allowed = |seconds, checkpoints| {
            [pod, cut_off, launcher].map(|(mode, silent_peers)| {
                request.allows_more_time(mode, silent_peers, checkpoints, Duration::from_secs(seconds))
            })
        };
        assert_eq!(allowed(119, &saving), [true; 3]);
        assert_eq!(allowed(120, &saving), [false; 3]);
        assert_eq!(allowed(30, &saved), [true, false, false]);
        assert_eq!(allowed(86_400, &failing), [true, true, false]);
    }
}
