//! Keeps each member's node on record, because an incident must name it after the pod has gone.

use roundel_membership::machine::Member;

use crate::observed::Observed;
use crate::pod_status;
use crate::state::State;

/// Room for 2,048 names of 48 bytes. Beyond that the last members' nodes are known only while their
/// pods exist, so that the status fits into etcd.
const MAX_RECORDED_BYTES: usize = 96 << 10;

pub fn node_of<'a>(pod: &str, state: &'a State, observed: &'a Observed) -> Option<&'a String> {
    match observed.pods.get(pod) {
        Some(pod) => pod_status::node(pod),
        None => {
            let position = state.membership.members().iter().position(|member| member.worker.0 == pod)?;
            state.member_nodes.get(position)?.as_ref()
        }
    }
}

/// The records for `members`, who are about to replace those in `state`.
pub fn of_members(members: &[Member], state: &State, observed: &Observed) -> Vec<Option<String>> {
    let mut room = MAX_RECORDED_BYTES;
    let record = |member: &Member| {
        let node = node_of(&member.worker.0, state, observed)?;
        room = room.checked_sub(node.len())?;
        Some(node.clone())
    };
    members.iter().map(record).collect()
}
