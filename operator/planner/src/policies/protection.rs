//! Tells the job's owner whether its trainer is protected, and if not, why.

use crate::actions::Actions;
use crate::event::EventReason;
use crate::observed::Observed;
use crate::render::conditions;
use crate::state::{State, TrainerProtection};
use crate::text::shortened;

const MAX_OBSTACLE_BYTES: usize = 512;

/// What rank 0's worker last said holds until it says otherwise.
pub fn update(state: &mut State, observed: &Observed, actions: &mut Actions) {
    let first = state.membership.members().first();
    let Some(last) = first.and_then(|member| observed.last_report.get(&member.worker)) else { return };
    let said = &last.report.protection;
    let protection = match &said.obstacle {
        Some(obstacle) => TrainerProtection::Refused { obstacle: shortened(obstacle, MAX_OBSTACLE_BYTES) },
        None if said.sizes.is_empty() => return,
        None => TrainerProtection::Active { sizes: said.sizes.clone() },
    };
    if let TrainerProtection::Refused { obstacle } = &protection
        && state.observations.protection.as_ref() != Some(&protection)
    {
        actions.emit(EventReason::Unprotected, &conditions::unprotected_message(obstacle));
    }
    state.observations.protection = Some(protection);
}
