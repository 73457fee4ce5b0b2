//! Tells the job's owner when replicas had parted and were healed. The job trains on, but a node's memory
//! or GPU may be failing.

use crate::actions::Actions;
use crate::event::EventReason;
use crate::observed::Observed;
use crate::state::State;

pub fn announce(state: &mut State, observed: &Observed, actions: &mut Actions) {
    let latest =
        observed.processes().filter_map(|process| process.healing.as_ref()).max_by_key(|each| each.at);
    if let Some(healing) = latest.filter(|healing| Some(healing.at) > state.last_healing_at) {
        state.last_healing_at = Some(healing.at);
        actions.emit(EventReason::ReplicasHealed, &healing.description);
    }
}
