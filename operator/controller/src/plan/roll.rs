//! The roll of pods in the status: which pod stands for each index, and when it gets a successor.

use std::collections::HashSet;

use kube::ResourceExt;
use roundel_api::{HorovodJob, HorovodJobStatus, WorkerPod};
use roundel_rendezvous::WorkerId;
use roundel_rendezvous::membership::{Ledger, Presence, Stage, Step, Worker};

use super::{Observed, pod_state};
use crate::objects::{self, BLUEPRINT_ANNOTATION, Blueprint};

pub fn take_attendance(roll: &mut [WorkerPod], observed: &Observed) {
    for entry in roll {
        entry.observed |= observed.pods.contains_key(&entry.name);
    }
}

/// The pods on the roll in order of index, then the members that have left the roll but still exist.
pub fn workers(
    job: &HorovodJob,
    roll: &[WorkerPod],
    ledger: &Ledger,
    blueprint: Option<&Blueprint>,
    observed: &Observed,
) -> Vec<Worker> {
    let worker = |name: &str, wanted: bool, seen_before: bool| {
        let id = WorkerId(name.into());
        let (pod, heard) = (observed.pods.get(name), observed.heard.get(&id).cloned());
        let outdated = pod.zip(blueprint).is_some_and(|(pod, blueprint)| {
            pod.annotations().get(BLUEPRINT_ANNOTATION) != Some(&blueprint.hash)
        });
        let presence = match pod.map(|pod| pod_state::presence(pod)) {
            None if seen_before => Presence::Lost("it was deleted".into()),
            Some(lost @ Presence::Lost(_)) => lost,
            // The exit code of a container that was signalled says nothing of the program.
            _ if heard.as_ref().is_some_and(|heard| heard.report.leaving) => {
                Presence::Lost("it was told to terminate".into())
            }
            Some(crashed @ Presence::Crashed(_)) => crashed,
            _ if !wanted || outdated => Presence::Retired,
            _ => Presence::Present,
        };
        Worker { id, presence, heard }
    };
    let listed: HashSet<_> = roll.iter().map(|entry| &entry.name).collect();
    let former = ledger
        .members
        .iter()
        .map(|member| &member.worker.0)
        .filter(|name| !listed.contains(name) && observed.pods.contains_key(*name));
    let current =
        roll.iter().map(|entry| worker(&entry.name, entry.index < job.spec.wanted_workers(), entry.observed));
    current.chain(former.map(|name| worker(name, false, true))).collect()
}

/// Strikes off the pods that are of no more use, and names a pod for each index that lacks one.
pub fn renew(
    job: &HorovodJob,
    status: &mut HorovodJobStatus,
    workers: &[Worker],
    before: &Ledger,
    step: &Step,
) {
    if step.ledger.stage.is_final() || step.ledger.stage == Stage::Finishing {
        return;
    }
    let members: HashSet<_> = before.members.iter().map(|member| &member.worker).collect();
    let is_spent = |worker: &&Worker| match worker.presence {
        Presence::Present => step.dropped.contains(&worker.id),
        Presence::Retired | Presence::Lost(_) => true,
        // A crash stays on the roll until the state machine has seen it, so that it is counted.
        Presence::Crashed(_) => {
            members.contains(&worker.id) || matches!(before.stage, Stage::Gathering { .. })
        }
    };
    let spent: HashSet<_> = workers.iter().filter(is_spent).map(|worker| &worker.id.0).collect();
    status.pods.retain(|entry| !spent.contains(&entry.name));

    let taken: HashSet<_> = status.pods.iter().map(|entry| entry.index).collect();
    let vacant: Vec<_> = (0..job.spec.wanted_workers()).filter(|index| !taken.contains(index)).collect();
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
