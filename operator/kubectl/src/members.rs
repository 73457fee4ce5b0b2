//! The members of a job.

use std::borrow::Cow;

use roundel_api::{HorovodJobStatus, Member};

/// The members of the current or last membership in rank order. The status of a very large job lists
/// only the first, so the rest come from the operator's state, unless a later release has written that.
pub fn of(status: &HorovodJobStatus) -> Cow<'_, [Member]> {
    let Some(membership) = &status.membership else { return Cow::Borrowed(&[]) };
    let listed_ranks = membership.members.last().map_or(0, |member| member.ranks().end);
    let internal = status.internal.as_ref().filter(|_| listed_ranks < membership.ranks);
    match internal.map(roundel_planner::all_members) {
        Some(Ok(all)) => Cow::Owned(all),
        Some(Err(_)) | None => Cow::Borrowed(&membership.members),
    }
}
