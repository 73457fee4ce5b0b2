//! The objects that a job may need beside its pods and its Service.

use kube::ResourceExt;
use kube::core::ApiResource;
use kube::core::GroupVersionKind;
use roundel_api::{HorovodJob, JOB_LABEL};
use serde_json::{Value, json};

use super::{owner_references, unique_name};
use crate::JobKey;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind {
    pub group: &'static str,
    pub version: &'static str,
    pub name: &'static str,
    pub plural: &'static str,
}

impl Kind {
    pub fn pod_group(group: &'static str, version: &'static str) -> Self {
        Self { group, version, name: "PodGroup", plural: "podgroups" }
    }

    pub fn resource(self) -> ApiResource {
        ApiResource::from_gvk_with_plural(
            &GroupVersionKind::gvk(self.group, self.version, self.name),
            self.plural,
        )
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Companion {
    pub kind: Kind,
    pub name: String,
    /// `None` if somebody else makes the object, so that only its kind must be installed.
    pub object: Option<Value>,
}

impl Companion {
    pub fn new(job: &HorovodJob, kind: Kind, name: String, spec: Option<Value>) -> Self {
        let object = spec.map(|mut spec| {
            spec.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
            json!({
                "apiVersion": kind.resource().api_version,
                "kind": kind.name,
                "metadata": {"name": name, "labels": {JOB_LABEL: job.name_any()}, "ownerReferences": owner_references(job)},
                "spec": spec,
            })
        });
        Self { kind, name, object }
    }

    /// Lets the job's pods reach each other, and be reached as `ingress` allows. Only with `egress`
    /// does it limit what they may reach.
    pub fn network_policy(job: &HorovodJob, ingress: Option<Value>, egress: Option<&[Value]>) -> Self {
        let kind = Kind {
            group: "networking.k8s.io",
            version: "v1",
            name: "NetworkPolicy",
            plural: "networkpolicies",
        };
        let workers = json!({"matchLabels": {JOB_LABEL: job.name_any()}});
        let to_peers = json!({"to": [{"podSelector": workers}]});
        let from_peers = json!({"from": [{"podSelector": workers}]});
        let spec = json!({
            "podSelector": workers,
            "policyTypes": if egress.is_some() { json!(["Ingress", "Egress"]) } else { json!(["Ingress"]) },
            "ingress": std::iter::once(from_peers).chain(ingress).collect::<Vec<_>>(),
            "egress": egress.map(|egress| std::iter::once(&to_peers).chain(egress).collect::<Vec<_>>()),
        });
        Self::new(job, kind, unique_name(&JobKey::of(job)), Some(spec))
    }
}
