//! Test doubles for nodes and their kubelets. They exist only as API objects.

use std::collections::HashSet;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, Time};
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::core::PartialObjectMeta;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::error::Result;

pub const MAX_CONCURRENT_REQUESTS: usize = 8;
const NODES: usize = 128;
const GPUS_EACH: usize = 8;

fn names() -> impl Iterator<Item = String> {
    (0..NODES).map(|number| format!("simulated-{number}"))
}

pub async fn register(client: &Client) -> Result<()> {
    let room =
        json!({"cpu": "64", "memory": "512Gi", "pods": "110", "nvidia.com/gpu": GPUS_EACH.to_string()});
    for name in names() {
        let status = json!({"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]});
        let node = serde_json::from_value(
            json!({"metadata": {"name": name}, "status": status, "spec": {"taints": [
                {"key": "nvidia.com/gpu", "effect": "NoSchedule"},
            ]}}),
        )?;
        Api::<Node>::all(client.clone()).create(&Default::default(), &node).await?;
    }
    Ok(())
}

pub async fn keep_alive(client: Client) -> Result<()> {
    let leases = Api::<Lease>::namespaced(client, "kube-node-lease");
    for name in std::iter::repeat_with(names).flatten() {
        let spec = json!({"holderIdentity": name, "renewTime": MicroTime(Timestamp::now())});
        let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": name}, "spec": spec});
        leases.patch(&name, &PatchParams::apply("kubelet"), &Patch::Apply(lease)).await?;
        tokio::time::sleep(Duration::from_secs(15) / NODES as u32).await;
    }
    Ok(())
}

/// Keeps `count` at the number of pods that `selector` finds.
pub async fn count(
    pods: Api<PartialObjectMeta<Pod>>,
    selector: &str,
    count: watch::Sender<usize>,
) -> Result<()> {
    let mut events = watcher(pods, watcher::Config::default().fields(selector)).applied_objects().boxed();
    let mut seen = HashSet::new();
    while let Some(pod) = events.try_next().await? {
        seen.insert(pod.name_any());
        count.send_replace(seen.len());
    }
    Ok(())
}

/// Gives each pod a status of the size that a kubelet would.
pub async fn start(api: &Api<Pod>, pods: &[Pod]) -> Result<()> {
    let now = Time(Timestamp::now());
    let container = |name: &str, state: Value| {
        let (id, mount) = (
            "0123456789abcdef".repeat(4),
            json!({"name": "roundel-runtime", "mountPath": "/.roundel/runtime"}),
        );
        json!([{
            "name": name, "image": "stock:1", "imageID": format!("stock@sha256:{id}"), "containerID": format!("containerd://{id}"),
            "ready": true, "restartCount": 0, "state": state, "volumeMounts": [mount, mount, mount],
        }])
    };
    let conditions = ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"]
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": now}));
    let status = &Patch::Merge(json!({"status": {
        "phase": "Running", "podIP": "192.0.2.1", "hostIP": "192.0.2.2", "startTime": now, "conditions": conditions,
        "initContainerStatuses": container("roundel-runtime", json!({"terminated": {"exitCode": 0, "finishedAt": now}})),
        "containerStatuses": container("train", json!({"running": {"startedAt": now}})),
    }}));
    let start =
        async |pod: &Pod| api.patch_status(&pod.name_any(), &PatchParams::default(), status).await.map(drop);
    Ok(stream::iter(pods).map(Ok).try_for_each_concurrent(MAX_CONCURRENT_REQUESTS, start).await?)
}
