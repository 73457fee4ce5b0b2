//! How long rank 0 may take over the checkpoint that it saves when it is told to stop.

use std::time::Duration;

use roundel_membership::CheckpointReport;

/// For a worker whose grace period is not known.
pub(crate) const DEFAULT_GRACE_PERIOD: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
pub(crate) struct Allowance {
    pub(crate) grace_period: Duration,
    /// Whether a save that fails may be tried again without limit, since the worker is not going away.
    pub(crate) outlasts_failures: bool,
    /// Whether the ranks may still reach another commit, which would be saved too.
    pub(crate) awaits_commit: bool,
}

impl Allowance {
    /// Whether a process that was told to stop so long ago, and had `saved_before` then, may go on.
    pub(crate) fn covers(
        self,
        elapsed: Duration,
        saved_before: Option<u64>,
        checkpoints: &CheckpointReport,
    ) -> bool {
        let has_saved = checkpoints.saved.map(|(step, _)| step) != saved_before;
        (self.outlasts_failures && checkpoints.problem.is_some())
            || (elapsed < self.grace_period && (self.awaits_commit || !has_saved))
    }
}

#[cfg(test)]
mod tests {
    use roundel_membership::Timestamp;

    use super::*;

    #[test]
    fn a_save_gets_the_grace_period_and_one_that_fails_keeps_its_pod() {
        let pod = Allowance {
            grace_period: Duration::from_secs(120),
            outlasts_failures: true,
            awaits_commit: true,
        };
        let cut_off = Allowance { awaits_commit: false, ..pod };
        let launcher = Allowance { outlasts_failures: false, ..cut_off };
        let saving = CheckpointReport { saved: Some((5, Timestamp(1))), ..CheckpointReport::default() };
        let saved = CheckpointReport { saved: Some((9, Timestamp(2))), ..CheckpointReport::default() };
        let failing = CheckpointReport { problem: Some("denied".into()), ..saving.clone() };
        let covered = |seconds, checkpoints| {
            [pod, cut_off, launcher]
                .map(|each| each.covers(Duration::from_secs(seconds), Some(5), checkpoints))
        };
        assert_eq!(covered(119, &saving), [true; 3]);
        assert_eq!(covered(120, &saving), [false; 3]);
        assert_eq!(covered(30, &saved), [true, false, false]);
        assert_eq!(covered(86_400, &failing), [true, true, false]);
    }
}
