//! What the tests of several files share.

use roundel_membership::{Host, Membership, MembershipId, MembershipKey};

/// The first membership of a job of a fixed size, whose only worker is `host`.
pub(crate) fn membership_of(host: Host) -> Membership {
    Membership {
        membership_id: MembershipId(1),
        key: MembershipKey(Vec::new()),
        hosts: vec![host],
        position: 0,
        elastic: None,
        checkpointed: false,
        saved_step: None,
    }
}
