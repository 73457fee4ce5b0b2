//! What a training process and its agent say to each other.

use std::collections::HashMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::{ConnectProblem, Diagnosis, ElasticStatus, Membership, Rank, Throughput};

/// A process's place in its job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankAssignment {
    /// The membership that the process has a rank in.
    pub membership: Membership,
    /// The process's slot in its worker.
    pub slot: usize,
    /// How often this slot has called `init` in this membership before. Ranks connect only if these are equal.
    pub session: u32,
    /// For each rank, its index in [`Membership::ranks`], if the script or its launcher has chosen a subset
    /// or another order. This process must be among them. Empty means all, in the membership's order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub order: Vec<usize>,
}

impl RankAssignment {
    /// The process's rank.
    pub fn rank(&self) -> Rank {
        let listed = self.membership.ranks().take_while(|(_, host)| *host < self.membership.position).count()
            + self.slot;
        Rank(self.order.iter().position(|each| *each == listed).unwrap_or(listed) as u32)
    }

    /// Each rank's address, and the index of its host.
    pub fn peers(&self) -> Vec<(SocketAddr, usize)> {
        let listed: Vec<_> = self.membership.ranks().collect();
        if self.order.is_empty() { listed } else { self.order.iter().map(|each| listed[*each]).collect() }
    }

    /// Whether each host's ranks follow one another.
    pub fn is_in_blocks(&self) -> bool {
        self.peers().is_sorted_by_key(|(_, host)| *host)
    }

    /// The process's place in the job, in its worker, and among the workers that have its local rank.
    pub fn topology(&self) -> Topology {
        let rank = self.rank().0 as usize;
        let mut host_sizes: HashMap<usize, usize> = HashMap::new();
        let mut local_ranks = Vec::new();
        for (_, host) in self.peers() {
            let size = host_sizes.entry(host).or_default();
            local_ranks.push(*size);
            *size += 1;
        }
        let local_rank = local_ranks[rank];
        let local_size = host_sizes[&self.membership.position];
        let count_same_local_rank =
            |ranks: &[usize]| ranks.iter().filter(|each| **each == local_rank).count();
        Topology {
            rank,
            size: local_ranks.len(),
            local_rank,
            local_size,
            cross_rank: count_same_local_rank(&local_ranks[..rank]),
            cross_size: count_same_local_rank(&local_ranks),
            homogeneous: host_sizes.values().all(|size| *size == local_size),
        }
    }
}

/// What Horovod's calls of the same names return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names are Horovod's")]
pub struct Topology {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    pub local_size: usize,
    pub cross_rank: usize,
    pub cross_size: usize,
    pub homogeneous: bool,
}

/// A message from the agent to a process that has called `init`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AgentEvent {
    /// Some rank has exited 0.
    Finishing,
    /// The membership has changed.
    Reassigned(RankAssignment),
    /// The pod has got SIGTERM. The process trains on until a new membership lets it go.
    TerminationNotice,
    /// The process should exit at its next commit, once that is saved.
    StopRequested,
}

/// A message to the agent from a process that has called `init`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProcessEvent {
    /// It has lost a peer, so if it fails now, it was not the first.
    PeerLost,
    /// It is ending for lack of memory, on the host or on its GPU.
    OutOfMemory,
    /// Why it cannot connect to a peer, or `None` once it can.
    ConnectProblem(Option<ConnectProblem>),
    /// How far it has come in `elastic.run`.
    ElasticStatus(ElasticStatus),
    /// Sent every second in an elastic job, by a thread that the script cannot hold up.
    Heartbeat,
    /// How far training has come.
    Throughput(Throughput),
    /// Whether it wants [`AgentEvent::StopRequested`] in place of SIGTERM, because the job keeps checkpoints.
    StopsAtCommit(bool),
    /// It has saved the checkpoint of this step.
    Saved(u64),
    /// It has started from the checkpoint of this step, if any, and skipped the damaged ones described.
    Resumed(Option<u64>, Option<String>),
    /// It starts afresh, and this says what an earlier job of the same name had saved.
    EarlierRun(String),
    /// Why it cannot use the store, or `None` if it can.
    StoreProblem(Option<String>),
    /// Replicas had parted and have been healed, as this describes.
    Healed(String),
    /// What it has found out about all ranks. The default value withdraws the last diagnosis.
    Diagnosis(Diagnosis),
    /// It has a part of the state that no other rank has, and so must save when it is asked to stop.
    HoldsShards,
    /// Its trainer is protected, and can go on at these numbers of ranks. It wants
    /// [`AgentEvent::StopRequested`] in place of SIGTERM.
    Protected(Vec<u32>),
    /// Its worker has the snapshot from which the protected trainer goes on.
    HoldsSnapshot,
    /// Its trainer has ended, or cannot be protected for this reason.
    Unprotected(Option<String>),
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Host, MembershipId, MembershipKey};

    #[test]
    fn cross_ranks_count_only_the_workers_that_have_the_slot() {
        let hosts =
            [1, 3, 2].map(|slots| Host { address: [127, 0, 0, 1].into(), ports: vec![0; slots] }).into();
        let membership = Membership {
            membership_id: MembershipId(1),
            key: MembershipKey(Vec::new()),
            hosts,
            position: 2,
            elastic: None,
            checkpointed: false,
            saved_step: None,
        };
        let expected = Topology {
            rank: 5,
            size: 6,
            local_rank: 1,
            local_size: 2,
            cross_rank: 1,
            cross_size: 2,
            homogeneous: false,
        };
        assert_eq!(
            RankAssignment { membership, slot: 1, session: 0, order: Vec::new() }.topology(),
            expected
        );
    }
}
