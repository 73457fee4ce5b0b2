//! The job's headless Service.

use kube::ResourceExt;
use roundel_api::{HorovodJob, JOB_LABEL};
use serde_json::{Value, json};

use super::owned::owner_references;

/// The Service that gives each worker the DNS name `<job>-<index>.<job>`.
pub fn service(job: &HorovodJob) -> Value {
    let labels = json!({JOB_LABEL: job.name_any()});
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": job.name_any(), "labels": labels, "ownerReferences": owner_references(job)},
        "spec": {"clusterIP": "None", "selector": labels, "publishNotReadyAddresses": true},
    })
}
