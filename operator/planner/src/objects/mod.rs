//! The objects that a job is made of. They are built as JSON, so a template keeps fields that are
//! newer than this operator.

mod avoided;
mod checkpoint;
mod companion;
mod devices;
mod edit;
mod placement;
mod pod;

use std::time::Duration;

pub use checkpoint::{checkpoint_folder, run_id};
pub use companion::{Companion, Kind};
use kube::{Resource, ResourceExt};
pub use placement::{DO_NOT_DISRUPT, GANG_GATE};
#[cfg(test)]
pub use pod::BLUEPRINT_ANNOTATION;
pub use pod::{
    Blueprint, CA_ANNOTATION, CHECKPOINT_ANNOTATION, TOKEN_AUDIENCE, TRAINER_ANNOTATION, ca_hash,
    pod_generation, pod_index, pod_name, unique_name,
};
use roundel_api::{HorovodJob, JOB_LABEL};
use serde_json::{Value, json};

/// How this operator was installed.
#[derive(Clone, Debug, Default)]
pub struct Installation {
    pub runtime_image: String,
    pub runtime_pull_policy: String,
    pub rendezvous_address: String,
    pub authority_pem: String,
    pub notice_taints: Vec<String>,
    pub drain_taints: Vec<String>,
    /// If empty, all.
    pub namespaces: Vec<String>,
    pub runtime_pull_secrets: Vec<String>,
    /// Whether each job gets a NetworkPolicy that keeps others from its ports.
    pub isolates_jobs: bool,
    /// If set, each job gets a NetworkPolicy with these egress rules.
    pub worker_egress: Option<Vec<Value>>,
    /// For a gang that keeps another namespace's waiting.
    pub longest_turn: Option<Duration>,
}

/// Makes Kubernetes delete an object with its job.
fn owner_references(job: &HorovodJob) -> Value {
    let mut owners = job.controller_owner_ref(&());
    owners.iter_mut().for_each(|owner| owner.block_owner_deletion = Some(true));
    json!(owners.as_slice())
}

/// Gives each worker the DNS name `<job>-<index>.<job>`.
pub fn service(job: &HorovodJob) -> Value {
    let labels = json!({JOB_LABEL: job.name_any()});
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": job.name_any(), "labels": labels, "ownerReferences": owner_references(job)},
        "spec": {"clusterIP": "None", "selector": labels, "publishNotReadyAddresses": true},
    })
}
