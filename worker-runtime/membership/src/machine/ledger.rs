use super::{Elasticity, Retries, Termination};
use crate::{
    Attempt, Directive, ElasticRole, Host, Membership, MembershipId, MembershipKey, Order, Rank, Role,
    Timestamp, WorkerId,
};

/// All that must outlive the state machine's host. Store it before announcing it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MembershipState {
    /// Rises with every change.
    pub revision: u64,
    /// The current or last epoch.
    pub membership_id: MembershipId,
    /// The current or last attempt.
    pub attempt: Attempt,
    /// The program's failures that count against the back-off limit.
    pub failures: u32,
    /// What sets the length of the next back-off.
    pub retries: Retries,
    /// Workers whose blame is still to be decided, oldest first.
    pub terminations: Vec<Termination>,
    /// Where the job stands.
    pub stage: Stage,
    /// The epoch's members in rank order. It is empty while gathering.
    pub members: Vec<Member>,
    /// What only an elastic job keeps.
    pub elastic: Elasticity,
    /// The step of the job's last checkpoint. The host sets this.
    pub saved_step: Option<u64>,
}

/// Where a job stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Waiting for enough workers.
    Gathering {
        /// The end of the back-off.
        not_before: Timestamp,
    },
    /// The members' processes run.
    Running,
    /// A rank has exited 0, so the membership no longer changes.
    Finishing,
    /// Waiting for every member to stop, so that blame can be decided.
    Stopping {
        /// When the members were told.
        since: Timestamp,
        /// Why.
        cause: StopCause,
    },
    /// Final.
    Complete,
    /// Final.
    Failed,
}

/// Why a job's members are being stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopCause {
    /// One has failed or was lost. The blame is decided once all have stopped.
    Fault,
    /// The host asked for other workers, so nobody is to blame.
    Resize,
    /// They have stalled. That has been counted, so the exits that follow get no blame.
    Stall,
}

impl Default for Stage {
    fn default() -> Self {
        Self::Gathering { not_before: Timestamp(0) }
    }
}

impl Stage {
    /// Whether the job is over.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Complete | Self::Failed)
    }
}

/// A worker in an epoch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// Its name.
    pub worker: WorkerId,
    /// Where its processes listen.
    pub host: Host,
    /// Which start of its processes within the attempt. The attempt's first members have 0.
    pub incarnation: u64,
    /// All its processes have exited 0, so losing it no longer matters.
    pub finished: bool,
}

impl MembershipState {
    /// Rises with every change.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// The current or last membership.
    pub fn membership_id(&self) -> MembershipId {
        self.membership_id
    }

    /// The current or last attempt.
    pub fn attempt(&self) -> Attempt {
        self.attempt
    }

    /// Where the job stands.
    pub fn stage(&self) -> Stage {
        self.stage
    }

    /// What `worker` should be doing. `key` is the current epoch's.
    pub fn directive(&self, worker: &WorkerId, key: &MembershipKey) -> Directive {
        self.directive_after(self.members.iter().map(|member| member.host.clone()).collect(), worker, key)
    }

    /// The same, with `hosts` in place of the members' hosts.
    pub fn directive_after(&self, mut hosts: Vec<Host>, worker: &WorkerId, key: &MembershipKey) -> Directive {
        let order = match self.place_of(worker) {
            _ if self.stage.is_final() => Order::Exit { success: self.stage == Stage::Complete },
            Some((position, own, role)) => {
                hosts.extend((position == self.members.len()).then(|| own.host.clone()));
                let elastic = self
                    .is_elastic()
                    .then_some(ElasticRole { role, min_valid_id: self.elastic.min_valid_id });
                let membership = Membership {
                    membership_id: self.membership_id,
                    key: key.clone(),
                    hosts,
                    position,
                    elastic,
                    saved_step: self.saved_step,
                    checkpointed: self.saved_step.is_some(),
                };
                Order::Run {
                    attempt: self.attempt,
                    incarnation: own.incarnation,
                    membership,
                    finishing: self.stage == Stage::Finishing,
                }
            }
            None => Order::Wait,
        };
        Directive { revision: self.revision, order }
    }

    /// Changes whenever `worker`'s directive does, and is much shorter.
    pub fn directive_key(&self, worker: &WorkerId) -> impl PartialEq + use<> {
        let place = self.place_of(worker).map(|(_, own, role)| (own.incarnation, role));
        (self.membership_id, self.stage, self.elastic.min_valid_id, place)
    }

    /// A worker that is not a member is placed after all that are.
    fn place_of(&self, worker: &WorkerId) -> Option<(usize, &Member, Role)> {
        let (index, own) = self.everyone().enumerate().find(|(_, member)| member.worker == *worker)?;
        let role = match index.checked_sub(self.members.len()) {
            None if self.elastic.held => Role::BelowMinimum,
            None => Role::Member,
            Some(index) if index < self.elastic.joiners.len() => Role::Joiner,
            Some(_) => Role::Leaver,
        };
        let runs = self.stage == Stage::Running || (self.stage == Stage::Finishing && role != Role::Joiner);
        runs.then_some((index.min(self.members.len()), own, role))
    }

    /// Whether the current attempt began as that of an elastic job.
    pub fn is_elastic(&self) -> bool {
        self.elastic.wanted_at_start > 0
    }

    /// Whether the processes run, and go on when workers come and go.
    pub fn is_adapting(&self) -> bool {
        self.stage == Stage::Running && self.elastic.active
    }

    /// The members, then the joiners, then the leavers.
    pub fn everyone(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().chain(&self.elastic.joiners).chain(&self.elastic.leavers)
    }

    /// How many processes the epoch has.
    pub fn world_size(&self) -> usize {
        ranks_of(&self.members)
    }

    /// Everyone, each with the rank of its first slot.
    pub(super) fn ranked(&self) -> impl Iterator<Item = (Rank, &Member)> {
        self.everyone().scan(0, |next, member| {
            let first = Rank(*next);
            *next += member.host.ports.len() as u32;
            Some((first, member))
        })
    }
}

pub(super) fn ranks_of(members: &[Member]) -> usize {
    members.iter().map(|member| member.host.ports.len()).sum()
}
