//! Epochs that the ranks give up although no member has gone, as after an error in the engine.
//! One such reset is a hiccup. Many with no new step between them are a fault of the program.

use std::time::Duration;

use super::standing::Standing;
use super::{Cause, Inputs, Step, doubled};
use crate::Timestamp;

/// When an epoch breaks, news of the cause is usually just behind.
const CAUSE_WITHIN: Duration = Duration::from_secs(1);
/// Further resets with no new step count as failures. A rank gives up on NCCL a little sooner, with
/// a better message.
const MAX_FREE_RESETS: u32 = 6;

impl Step {
    /// When members that have given their epoch up may have the next.
    pub(super) fn reset_due(&self, situation: &Inputs<'_>, members: &[Standing<'_>]) -> Timestamp {
        let doublings = self.futile_resets(members).saturating_sub(1);
        self.ledger.elastic.changed_at + doubled(CAUSE_WITHIN, doublings, situation.max_backoff)
    }

    /// The resets since the members last got further than before.
    fn futile_resets(&self, members: &[Standing<'_>]) -> u32 {
        let elastic = &self.ledger.elastic;
        if furthest_step(members) > elastic.reset_step { 0 } else { elastic.resets }
    }

    /// Takes note that the same `members` get a new epoch.
    pub(super) fn count_reset(&mut self, situation: &Inputs<'_>, members: &[Standing<'_>]) {
        let resets = self.futile_resets(members) + 1;
        self.ledger.elastic.resets = resets;
        self.ledger.elastic.reset_step = self.ledger.elastic.reset_step.max(furthest_step(members));
        let first = members.iter().find(|member| member.has_abandoned(self.ledger.membership_id));
        if let Some(first) = first.filter(|_| resets > MAX_FREE_RESETS) {
            self.record(situation, first.incident(first.first_rank, Cause::ResetLoop(resets)));
        }
    }
}

/// A host stores the step as a signed number.
fn furthest_step(members: &[Standing<'_>]) -> u64 {
    members.iter().filter_map(Standing::step).max().unwrap_or(0).min(i64::MAX as u64)
}
