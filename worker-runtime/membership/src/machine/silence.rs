//! Which members to drop when agents report that they no longer hear each other.

use std::collections::{HashMap, HashSet};

use super::member_status::MemberStatus;
use crate::Rank;

/// The first ranks of the members to drop.
pub(super) fn silent(members: &[MemberStatus<'_>]) -> HashSet<Rank> {
    culprits(members).into_iter().map(|position| members[position].first_rank).collect()
}

/// Tells the members that neither their peers nor the driver can reach, for no known cause. To drop one
/// restarts a job that is not elastic, so a broken link between live members is left to TCP, which may outlast it.
pub(super) fn cut_off(members: &[MemberStatus<'_>]) -> impl Fn(&MemberStatus<'_>) -> bool + use<> {
    let silent = silent(members);
    move |member| silent.contains(&member.first_rank) && member.is_out_of_touch() && !member.has_known_end()
}

/// The positions of a few members that explain every report. It takes the member in the most
/// reports, again and again, which finds the fewest for a dead node or one broken link.
fn culprits(members: &[MemberStatus<'_>]) -> Vec<usize> {
    let positions: HashMap<_, _> = members
        .iter()
        .zip(0..)
        .map(|(member, position)| (member.member.host.heartbeat_address(), position))
        .collect();
    let mut reports: Vec<[usize; 2]> = Vec::new();
    let mut overdue = false;
    for (accuser, member) in members.iter().enumerate().filter(|(_, member)| !member.member.finished) {
        for silence in member.silent_peers() {
            // A member that has finished need not answer.
            if let Some(&accused) = positions.get(&silence.peer).filter(|at| !members[**at].member.finished) {
                reports.push([accuser, accused]);
                overdue |= silence.overdue;
            }
        }
    }
    if !overdue {
        return Vec::new();
    }
    let mut culprits = Vec::new();
    loop {
        // A dead node accuses nobody, so between equals the accused goes. After that, rank 0 stays.
        let mut scores = vec![(0, 0); members.len()];
        for &[accuser, accused] in &reports {
            scores[accuser].0 += 1;
            scores[accused] = (scores[accused].0 + 1, scores[accused].1 + 1);
        }
        let Some(culprit) =
            reports.iter().flatten().copied().max_by_key(|position| (scores[*position], *position))
        else {
            return culprits;
        };
        reports.retain(|report| !report.contains(&culprit));
        culprits.push(culprit);
    }
}
