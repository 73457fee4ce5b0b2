//! Tells the job's owner when GPU tensors go through host memory. Such a job trains, but slowly, and
//! would otherwise say so only in rank 0's log.

use super::stalls;
use crate::actions::Actions;
use crate::event::EventReason;
use crate::observed::Observed;
use crate::render::conditions;
use crate::state::State;
use crate::text::shortened;

const MAX_CAUSE_BYTES: usize = 512;

/// What rank 0 last said holds until it says otherwise, so a restart of the operator changes nothing.
pub fn update(state: &mut State, observed: &Observed, actions: &mut Actions) {
    let rank_0 = state.membership.members().first().map(|member| &member.worker);
    let own =
        stalls::diagnoses(&state.membership, observed).next().filter(|(worker, _)| Some(*worker) == rank_0);
    let Some((_, diagnosis)) = own else { return };
    let cause = diagnosis.gpu_fallback.as_ref().map(|cause| shortened(cause, MAX_CAUSE_BYTES));
    if let Some(cause) = &cause
        && !state.has_warned_of_gpu_fallback
    {
        state.has_warned_of_gpu_fallback = true;
        actions.emit(EventReason::HostMemoryFallback, &conditions::gpu_fallback_message(cause));
    }
    state.observations.gpu_fallback = cause;
}
