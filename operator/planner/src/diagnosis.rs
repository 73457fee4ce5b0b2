//! Finds what keeps a job from training, so that its owner need not dig through pods.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use roundel_api::HorovodJobStatus;
use roundel_membership::machine::{MembershipState, Stage, WorkerHealth};
use roundel_membership::{ConnectProblem, Timestamp, WorkerId};

use super::report::shortened;
use super::{Observed, clock, pod_state};
use crate::objects::{CA_ANNOTATION, Installation, ca_hash};

/// An agent or a scheduler that works is heard from well within this.
const CONTACT_WITHIN: Duration = Duration::from_secs(10);
const LONGEST_CAUSE: usize = 2048;

pub struct Obstacle {
    pub reason: &'static str,
    pub message: String,
}

impl Obstacle {
    pub fn new(reason: &'static str, message: String) -> Self {
        Self { reason, message: shortened(&message, LONGEST_CAUSE) }
    }
}

/// Returns the first obstacle, and when one may appear through time alone.
pub fn diagnose(
    status: &HorovodJobStatus,
    ledger: &MembershipState,
    template_error: Option<&String>,
    installation: &Installation,
    observed: &Observed,
) -> (Option<Obstacle>, Option<Timestamp>) {
    if !matches!(ledger.stage(), Stage::WaitingForWorkers { .. } | Stage::Running) {
        return (None, None);
    }
    let pods = || {
        status.pods.iter().filter_map(|entry| Some((entry.name.as_str(), &**observed.pods.get(&entry.name)?)))
    };
    let contact_due = |(name, pod): (&str, &Pod)| {
        let started = pod_state::trainer(pod)?.running.as_ref()?.started_at.as_ref()?;
        let in_touch =
            observed.last_report.get(&WorkerId(name.into())).is_some_and(|last_report| last_report.connected);
        (!in_touch).then(|| clock::moment(started.0).max(observed.listening_since) + CONTACT_WITHIN)
    };
    let verdict_due = |(_, pod): (&str, &Pod)| {
        let is_unseen =
            pod_state::node(pod).is_none() && pod_state::condition(pod, "PodScheduled", "False").is_none();
        pod.metadata
            .creation_timestamp
            .as_ref()
            .filter(|_| is_unseen)
            .map(|made| clock::moment(made.0) + CONTACT_WITHIN)
    };
    let refusal = observed.refusal.as_ref().filter(|_| status.pods.iter().any(|entry| !entry.observed));
    let obstacle = template_error
        .map(|error| Obstacle::new("InvalidTemplate", error.clone()))
        // A pod that has its room and still cannot start says more than those that wait for room.
        .or_else(|| pods().find_map(|(name, pod)| cannot_start(name, pod)))
        .or_else(|| {
            let message = &refusal?.message;
            Some(Obstacle::new("PodRejected", format!("The API server rejected a worker pod: {message}")))
        })
        .or_else(|| pods().find_map(|(name, pod)| unplaced(name, pod)))
        .or_else(|| {
            pods()
                .find(|pod| contact_due(*pod).is_some_and(|due| due <= observed.now))
                .map(|(name, pod)| out_of_touch(name, pod, installation, observed))
        })
        .or_else(|| pods().find(|pod| verdict_due(*pod).is_some_and(|due| due <= observed.now)).map(unseen))
        .or_else(|| cut_off(ledger, observed));
    let dues = pods().filter_map(|pod| contact_due(pod).or_else(|| verdict_due(pod)));
    (obstacle, dues.filter(|due| *due > observed.now).min())
}

fn unplaced(name: &str, pod: &Pod) -> Option<Obstacle> {
    let unplaced = pod_state::condition(pod, "PodScheduled", "False").filter(|_| !is_held_by_us(pod))?;
    let cause = unplaced.message.as_deref().unwrap_or_default();
    Some(Obstacle::new("Unschedulable", format!("Pod {name} has no node. The scheduler says: {cause}")))
}

fn cannot_start(name: &str, pod: &Pod) -> Option<Obstacle> {
    if let WorkerHealth::Crashed(exit) = pod_state::presence(pod) {
        return Some(Obstacle::new(
            "ContainerFailed",
            format!("Pod {name} exited with code {}: {}", exit.code, exit.last_lines),
        ));
    }
    pod_state::init_containers(pod).iter().chain(pod_state::containers(pod)).find_map(|container| {
        let waiting = container.state.as_ref()?.waiting.as_ref()?;
        let (reason, cause) = (waiting.reason.as_deref()?, waiting.message.as_deref().unwrap_or_default());
        match reason {
            "ContainerCreating" | "PodInitializing" => None,
            "ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName"
            | "ImageInspectError" => Some(Obstacle::new(
                "ImagePullFailed",
                format!("Pod {name} cannot pull the image {}: {cause}", container.image),
            )),
            _ => Some(Obstacle::new(
                "ContainerFailed",
                format!("Pod {name} cannot start its container {}: {reason}: {cause}", container.name),
            )),
        }
    })
}

/// A gate is news only if it is somebody else's. The condition also lags behind the gate's removal.
fn is_held_by_us(pod: &Pod) -> bool {
    let unplaced = pod_state::condition(pod, "PodScheduled", "False");
    unplaced.is_some_and(|unplaced| unplaced.reason.as_deref() == Some("SchedulingGated"))
        && pod_state::gates(pod).all(|gate| gate == crate::objects::GANG_GATE)
}

fn unseen((name, pod): (&str, &Pod)) -> Obstacle {
    let scheduler = pod.spec.as_ref().and_then(|spec| spec.scheduler_name.as_deref()).unwrap_or_default();
    let message = format!(
        "Pod {name} has no node, and the scheduler {scheduler} has not said why. Check that it runs."
    );
    Obstacle::new("Unschedulable", message)
}

fn out_of_touch(name: &str, pod: &Pod, installation: &Installation, observed: &Observed) -> Obstacle {
    if pod.annotations().get(CA_ANNOTATION).is_some_and(|trusted| *trusted != ca_hash(installation)) {
        let message = format!(
            "Pod {name} does not trust the operator, whose CA Secret has been replaced since the pod was made. \
             Restore that Secret and restart the operator, or delete the job's pods."
        );
        return Obstacle::new("OperatorNotTrusted", message);
    }
    let message = if observed.last_report.contains_key(&WorkerId(name.into())) {
        let node = pod_state::node(pod).map_or("", String::as_str);
        format!(
            "Pod {name} has lost contact with the operator. Check that its node {node} is up and can be reached."
        )
    } else {
        format!(
            "Pod {name} is running but cannot reach the operator. Check its DNS settings, and any NetworkPolicy or \
             service mesh between it and the operator's Service. `kubectl logs {name}` has the error."
        )
    };
    Obstacle::new("OperatorUnreachable", message)
}

fn cut_off(ledger: &MembershipState, observed: &Observed) -> Option<Obstacle> {
    let current = observed
        .last_report
        .iter()
        .filter(|(_, last_report)| last_report.connected && last_report.report.attempt == ledger.attempt());
    let troubles = current.flat_map(|(pod, last_report)| {
        last_report
            .report
            .processes
            .iter()
            .filter_map(move |process| Some((process.connect_problem.as_ref()?, process.rank, pod)))
    });
    let (trouble, rank, pod) = troubles.min()?;
    let (reason, text, advice) = match trouble {
        ConnectProblem::Unreachable(text) => {
            ("PeerUnreachable", text, "A job's pods must be allowed to reach each other on any TCP port")
        }
        ConnectProblem::Absent(text) => ("WaitingForRank", text, "Every rank must call hvd.init()"),
    };
    Some(Obstacle::new(reason, format!("Rank {rank} in pod {pod} {text}. {advice}.")))
}
