//! What the state means for each agent.

use super::state::{Member, MembershipState, Stage};
use crate::{Directive, ElasticRole, Host, Membership, MembershipKey, Order, Role, WorkerId};

/// Where a worker whose processes should run stands among the others.
struct Assignment<'a> {
    member: &'a Member,
    role: Role,
    /// A worker that is not a member comes after all that are.
    position: usize,
}

impl MembershipState {
    /// What `worker` should be doing. `key` is the current membership's.
    pub fn directive(&self, worker: &WorkerId, key: &MembershipKey) -> Directive {
        self.directive_after(self.members.iter().map(|member| member.host.clone()).collect(), worker, key)
    }

    /// The same directive, with `hosts` in place of the members' hosts.
    pub fn directive_after(&self, mut hosts: Vec<Host>, worker: &WorkerId, key: &MembershipKey) -> Directive {
        let order = if self.stage.is_final() {
            Order::Exit { success: self.stage == Stage::Complete }
        } else if let Some(Assignment { member, role, position }) = self.assignment(worker) {
            if position == self.members.len() {
                hosts.push(member.host.clone());
            }
            let membership = Membership {
                membership_id: self.membership_id,
                key: key.clone(),
                hosts,
                position,
                elastic: self.initial_workers().map(|desired_workers| ElasticRole {
                    role,
                    min_valid_id: self.min_valid_id(),
                    desired_workers,
                }),
                saved_step: self.saved_step,
                checkpointed: self.saved_step.is_some(),
            };
            Order::Run {
                attempt: self.attempt,
                incarnation: member.incarnation,
                membership,
                finishing: self.stage == Stage::Finishing,
            }
        } else {
            Order::Wait
        };
        Directive { revision: self.revision, order }
    }

    /// Changes whenever `worker` must be sent its directive again, and is much shorter. A new saved step
    /// alone is no reason, since processes read that only when they enter a membership.
    pub fn directive_key(&self, worker: &WorkerId) -> impl PartialEq + use<> {
        let assignment = self.assignment(worker).map(|own| (own.member.incarnation, own.role));
        (self.membership_id, std::mem::discriminant(&self.stage), self.min_valid_id(), assignment)
    }

    fn assignment(&self, worker: &WorkerId) -> Option<Assignment<'_>> {
        let (index, member) = self.everyone().enumerate().find(|(_, member)| member.worker == *worker)?;
        let role = match index.checked_sub(self.members.len()) {
            None if self.is_below_minimum() => Role::BelowMinimum,
            None => Role::Member,
            Some(index) if index < self.joiners().len() => Role::Joiner,
            Some(_) => Role::Leaver,
        };
        let runs = self.stage == Stage::Running || (self.stage == Stage::Finishing && role != Role::Joiner);
        runs.then_some(Assignment { member, role, position: index.min(self.members.len()) })
    }
}
