//! Keeps a job's new pods off the nodes on which its workers keep failing.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::event::{Event, EventType};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use roundel_api::{HorovodJob, HorovodJobStatus, Incident, Loss, Scheduler};
use roundel_membership::Timestamp;
use roundel_membership::machine::WorkerHealth;

use super::report::event;
use super::{Observed, clock, pod_state};

const STRIKES: usize = 3;
const REMEMBERED_FOR: Duration = Duration::from_secs(3600);
/// A pod on a barred node is replaced at this age. Sooner would be a busy loop while only that node has room.
const REPLACE_AFTER: Duration = Duration::from_secs(60);

/// It follows from the incidents in the status, so it ends as they age.
#[derive(Default)]
pub struct Avoidance {
    pub nodes: Vec<String>,
    /// Whether new pods that land there all the same are kept out of the job.
    is_strict: bool,
    /// The pods that failed on those nodes.
    culprits: Vec<String>,
    pub recheck_at: Option<Timestamp>,
}

/// An eviction or a lack of memory says nothing against a node. Silence does, and so does turning a new pod away.
fn is_strike(incident: &Incident) -> bool {
    (incident.exit_code.is_some() && !incident.out_of_memory)
        || matches!(incident.loss, Some(Loss::Silent | Loss::Refused))
}

fn replace_at(pod: &Pod) -> Timestamp {
    pod.creation_timestamp().map_or(Timestamp(0), |time| clock::moment(time.0)) + REPLACE_AFTER
}

impl Avoidance {
    pub fn of(job: &HorovodJob, status: &HorovodJobStatus, observed: &Observed) -> Self {
        let expiry = |incident: &Incident| clock::moment(incident.time.0) + REMEMBERED_FOR;
        let mut strikes: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for incident in status.incidents.iter().filter(|each| is_strike(each) && observed.now < expiry(each))
        {
            incident.node.iter().for_each(|node| strikes.entry(node).or_default().push(incident));
        }
        // To Kueue a pod with another affinity is no replacement.
        strikes.retain(|_, incidents| incidents.len() >= STRIKES && job.spec.scheduler() != Scheduler::Kueue);
        let pods = status.pods.iter().filter_map(|entry| observed.pods.get(&entry.name));
        let elsewhere = pods
            .filter(|pod| pod_state::node(pod).is_some_and(|node| !strikes.contains_key(node)))
            .filter(|pod| pod_state::presence(pod) == WorkerHealth::Present);
        let elsewhere = if strikes.is_empty() { 0 } else { elsewhere.count() };
        // With no worker that fares better on another node, the program is the likelier cause, if it ran.
        strikes.retain(|_, incidents| {
            elsewhere > 0 || incidents.iter().all(|each| each.loss == Some(Loss::Refused))
        });
        let mut avoidance = Self {
            culprits: strikes.values().flatten().map(|incident| incident.pod.clone()).collect(),
            recheck_at: None,
            nodes: strikes.keys().copied().cloned().collect(),
            // Only a job that can train without them may wait for another node.
            is_strict: job.spec.min_replicas.is_some_and(|least| elsewhere >= least as usize),
        };
        let barred = observed.pods.values().filter(|pod| avoidance.bars(pod));
        let replacements = barred.map(|pod| replace_at(pod)).filter(|due| observed.now < *due);
        avoidance.recheck_at =
            strikes.values().flatten().map(|incident| expiry(incident)).chain(replacements).min();
        avoidance
    }

    /// Whether a new pod may not join from where it has landed.
    pub fn bars(&self, pod: &Pod) -> bool {
        self.is_strict && pod_state::node(pod).is_some_and(|node| self.nodes.contains(node))
    }

    /// Whether a pod that is not a member should give way to a new one.
    pub fn rejects(&self, pod: &Pod, now: Timestamp) -> bool {
        self.culprits.contains(&pod.name_any()) || (self.bars(pod) && replace_at(pod) <= now)
    }

    pub fn events_since(&self, before: &Self) -> impl Iterator<Item = Event> {
        self.nodes.iter().filter(|node| !before.nodes.contains(node)).map(|node| {
            let note = format!(
                "Workers have failed {STRIKES} times on node {node}, so new pods avoid it for up to an hour."
            );
            event(EventType::Warning, "NodeAvoided", &note)
        })
    }
}
