//! The members of a job, as its status lists them.

use roundel_api::{HorovodJobStatus, Member};

/// The members of the current or last membership in rank order. Those of a very large job are cut short.
pub fn of(status: &HorovodJobStatus) -> &[Member] {
    status.membership.as_ref().map_or(&[], |membership| &membership.members)
}
