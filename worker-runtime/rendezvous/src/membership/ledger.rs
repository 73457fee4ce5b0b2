use crate::{Attempt, Directive, Epoch, EpochKey, Host, Moment, Order, Rank, Roster, WorkerId};

/// All that must outlive the state machine's host. Store it before announcing it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ledger {
    /// Rises with every change.
    pub revision: u64,
    /// The current or last epoch.
    pub epoch: Epoch,
    /// The current or last attempt.
    pub attempt: Attempt,
    /// The program's failures so far.
    pub failures: u32,
    /// Where the job stands.
    pub stage: Stage,
    /// The epoch's members in rank order. It is empty while gathering.
    pub members: Vec<Member>,
}

/// Where a job stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Waiting for enough workers.
    Gathering {
        /// The end of the back-off.
        not_before: Moment,
    },
    /// The members' processes run.
    Running,
    /// A rank has exited 0, so the membership no longer changes.
    Finishing,
    /// Waiting for every member to stop, so that blame can be decided.
    Stopping {
        /// When the members were told.
        since: Moment,
        /// The host asked for other workers, so nobody is to blame.
        planned: bool,
    },
    /// Final.
    Complete,
    /// Final.
    Failed,
}

impl Default for Stage {
    fn default() -> Self {
        Self::Gathering { not_before: Moment(0) }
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
    /// All its processes have exited 0, so losing it no longer matters.
    pub finished: bool,
}

impl Ledger {
    /// What `worker` should be doing. `key` is the current epoch's.
    pub fn directive(&self, worker: &WorkerId, key: &EpochKey) -> Directive {
        let order = match (self.stage, self.members.iter().position(|member| member.worker == *worker)) {
            (Stage::Complete | Stage::Failed, _) => Order::Exit { success: self.stage == Stage::Complete },
            (Stage::Running | Stage::Finishing, Some(position)) => {
                let hosts = self.members.iter().map(|member| member.host.clone()).collect();
                let roster = Roster { epoch: self.epoch, key: key.clone(), hosts, position };
                Order::Run { attempt: self.attempt, roster, finishing: self.stage == Stage::Finishing }
            }
            _ => Order::Wait,
        };
        Directive { revision: self.revision, order }
    }

    /// How many processes the epoch has.
    pub fn world_size(&self) -> usize {
        self.members.iter().map(|member| member.host.ports.len()).sum()
    }

    /// Each member with the rank of its first slot.
    pub(super) fn ranked(&self) -> impl Iterator<Item = (Rank, &Member)> {
        self.members.iter().scan(0, |next, member| {
            let first = Rank(*next);
            *next += member.host.ports.len() as u32;
            Some((first, member))
        })
    }
}
