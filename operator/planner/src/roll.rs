//! The roll of pods in the status: which pod stands for each index, and when it gets a successor.

use std::collections::{HashMap, HashSet};

use roundel_api::{HorovodJob, HorovodJobStatus, WorkerPod};
use roundel_membership::WorkerId;
use roundel_membership::machine::{Loss, MembershipState, Stage, Step, Worker, WorkerHealth};

use super::{Avoidance, Observed, pod_state, rollout};
use crate::objects::{self, Blueprint};

pub fn take_attendance(roll: &mut [WorkerPod], observed: &Observed) {
    for entry in roll {
        entry.observed |= observed.pods.contains_key(&entry.name);
    }
}

pub fn lacks_nodes(roll: &[WorkerPod], observed: &Observed) -> bool {
    roll.iter().any(|entry| observed.pods.get(&entry.name).is_none_or(|pod| pod_state::node(pod).is_none()))
}

/// The pods on the roll in order of index, then those in the ledger that have left the roll but still exist.
pub fn workers(
    job: &HorovodJob,
    roll: &[WorkerPod],
    ledger: &MembershipState,
    blueprint: Option<&Blueprint>,
    avoidance: &Avoidance,
    observed: &Observed,
) -> Vec<Worker> {
    let members: HashSet<_> = ledger.members().iter().map(|member| &member.worker).collect();
    let hands_over = rollout::is_possible(job, ledger);
    let worker = |name: &str, wanted: bool, seen_before: bool| {
        let id = WorkerId(name.into());
        let (pod, last_report) = (observed.pods.get(name), observed.last_report.get(&id).cloned());
        let outdated = pod.zip(blueprint).is_some_and(|(pod, blueprint)| blueprint.outdates(pod));
        let is_member = members.contains(&id);
        let misplaced = pod.is_some_and(|pod| avoidance.rejects(pod, observed.now)) && !is_member;
        let is_signalled = observed.is_signalled(name);
        // A job that is not elastic gains nothing by leaving early.
        let heeding = pod.filter(|_| ledger.is_in_elastic_run() || is_signalled);
        let doom = heeding.and_then(|pod| observed.doomed_nodes.get(pod_state::node(pod)?));
        let drain = heeding.and_then(|pod| rollout::drain_taint(pod, observed));
        let notice = |taint: &String| WorkerHealth::Lost(Loss::Notice(taint.clone()));
        let judge = if is_signalled { pod_state::presence_after_signal } else { pod_state::presence };
        let presence = match pod.map(|pod| judge(pod)) {
            None if seen_before => WorkerHealth::Lost(Loss::Deleted),
            Some(crashed @ WorkerHealth::Crashed(_)) if !is_signalled => crashed,
            // The operator itself deletes a pod on a doomed node, which must not hide the cause.
            _ if let Some(taint) = doom.or(drain.filter(|_| !is_member)) => notice(taint),
            Some(WorkerHealth::Terminating | WorkerHealth::Lost(Loss::Deleted))
                if let Some(taint) = drain =>
            {
                notice(taint)
            }
            Some(ending) if ending != WorkerHealth::Present => ending,
            _ if is_member && hands_over && (outdated || drain.is_some()) => WorkerHealth::Superseded,
            _ if !wanted || outdated || misplaced => WorkerHealth::Retired,
            _ => WorkerHealth::Present,
        };
        // A worker that is not heard is never admitted.
        let is_barred =
            pod.is_some_and(|pod| avoidance.bars(pod)) && ledger.everyone().all(|known| known.worker != id);
        let mut worker = Worker { id, health: presence, last_report: last_report.filter(|_| !is_barred) };
        // A newcomer that is still taking over the state has nothing to hand on.
        if worker.health == WorkerHealth::Superseded && worker.is_newcomer() {
            worker.health = WorkerHealth::Retired;
        }
        worker
    };
    let listed: HashSet<_> = roll.iter().map(|entry| &entry.name).collect();
    let former = ledger.everyone().map(|member| &member.worker.0);
    let former = former.chain(ledger.terminating().map(|worker| &worker.0));
    let mut seen = HashSet::new();
    let former = former.filter(|name| seen.insert(*name));
    let former = former.filter(|name| !listed.contains(name) && observed.pods.contains_key(*name));
    let mut workers: Vec<_> = roll.iter().map(|entry| worker(&entry.name, true, entry.observed)).collect();
    retire_surplus(&mut workers, job.spec.wanted_workers() as usize, ledger, observed);
    workers.extend(former.map(|name| worker(name, false, true)));
    workers
}

/// Pods with no node go first, then those on doomed nodes, then those that are not members,
/// then the highest ranks.
fn retire_surplus(workers: &mut [Worker], wanted: usize, ledger: &MembershipState, observed: &Observed) {
    let positions: HashMap<_, _> =
        ledger.members().iter().zip(0..).map(|(member, position)| (&member.worker, position)).collect();
    let mut present: Vec<_> =
        workers.iter_mut().filter(|worker| worker.health == WorkerHealth::Present).collect();
    present.sort_by_key(|worker| {
        let node = observed.pods.get(&worker.id.0).and_then(|pod| pod_state::node(pod));
        let doomed = node.is_some_and(|node| {
            observed.doomed_nodes.contains_key(node) || observed.draining_nodes.contains_key(node)
        });
        (node.is_none(), doomed, positions.get(&worker.id).copied().unwrap_or(usize::MAX))
    });
    present.into_iter().skip(wanted).for_each(|worker| worker.health = WorkerHealth::Retired);
}

/// Strikes off the pods that are of no more use, and names a pod for each index that lacks one.
pub fn renew(
    job: &HorovodJob,
    status: &mut HorovodJobStatus,
    workers: &[Worker],
    before: &MembershipState,
    step: &Step,
) {
    if step.state.stage().is_final() || step.state.stage() == Stage::Finishing {
        return;
    }
    let members: HashSet<_> = before.everyone().map(|member| &member.worker).collect();
    let is_spent = |worker: &&Worker| match worker.health {
        WorkerHealth::Present => step.dropped.contains(&worker.id),
        WorkerHealth::Retired
        | WorkerHealth::Superseded
        | WorkerHealth::Lost(_)
        | WorkerHealth::Terminating => true,
        // A crash stays on the roll until the state machine has seen it, so that it is counted.
        WorkerHealth::Crashed(_) => {
            members.contains(&worker.id) || step.incidents.iter().any(|incident| incident.exit().is_some())
        }
    };
    let spent: HashSet<_> = workers.iter().filter(is_spent).map(|worker| &worker.id.0).collect();
    status.pods.retain(|entry| !spent.contains(&entry.name));

    let taken: HashSet<_> = status.pods.iter().map(|entry| entry.index).collect();
    let missing = (job.spec.wanted_workers() as usize).saturating_sub(taken.len());
    let vacant: Vec<_> = (0..).filter(|index| !taken.contains(index)).take(missing).collect();
    status.pod_generation += u32::from(!vacant.is_empty());
    for index in vacant {
        status.pods.push(WorkerPod {
            index,
            name: objects::pod_name(job, index, status.pod_generation),
            observed: false,
        });
    }
    status.pods.sort_by_key(|entry| entry.index);
}
