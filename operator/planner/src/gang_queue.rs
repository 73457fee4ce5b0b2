//! Which gangs compete for the same nodes, and which is admitted next. Capacity is left to the scheduler.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use kube::ResourceExt;
use roundel_api::{HorovodJob, Scheduler};
use roundel_membership::Timestamp;
use serde_json::Value;

use crate::clock;
use crate::job_key::JobKey;
use crate::schedulers::{self, kueue};
use crate::state::{Gang, GangStage, Placement, State};

/// Stands for all that pods claim through Dynamic Resource Allocation, whose kinds the template does not show.
const CLAIMED_DEVICES: &str = "resource.k8s.io/claims";

/// The nodes that a job's pods may go to, as far as their template tells.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodePool {
    /// The values that each label may have.
    labels: BTreeMap<String, BTreeSet<String>>,
    /// Such as `nvidia.com/gpu`.
    devices: BTreeSet<String>,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn entries(map: &Value) -> impl Iterator<Item = (&String, &Value)> {
    map.as_object().into_iter().flatten()
}

impl NodePool {
    /// `None` for a job that does not queue: it asks for no resources, or others decide where it goes.
    pub fn of(job: &HorovodJob) -> Option<Self> {
        let (template, spec) = (&job.spec.template, &job.spec.template["spec"]);
        let amounts = items(&spec["containers"])
            .chain([spec])
            .flat_map(|each| ["requests", "limits"].map(|bound| &each["resources"][bound]));
        let resources: Vec<_> = amounts
            .flat_map(entries)
            .filter(|(_, amount)| *amount != 0 && *amount != "0")
            .map(|(name, _)| name.as_str())
            .chain(items(&spec["resourceClaims"]).map(|_| CLAIMED_DEVICES))
            .collect();
        let is_placed_by_others = job.spec.scheduler() != Scheduler::Default
            || !schedulers::is_default(&spec["schedulerName"])
            || !spec["nodeName"].is_null()
            || !template["metadata"]["labels"][kueue::QUEUE_LABEL].is_null();
        if resources.is_empty() || is_placed_by_others {
            return None;
        }
        let texts = |values: &mut dyn Iterator<Item = &Value>| {
            values.filter_map(Value::as_str).map(String::from).collect()
        };
        let mut labels = BTreeMap::new();
        let terms = &spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"];
        // A node needs to match only one term, so several say nothing certain.
        if let Some([term]) = terms.as_array().map(Vec::as_slice) {
            let required = items(&term["matchExpressions"]).filter(|each| each["operator"] == "In");
            labels.extend(
                required.filter_map(|each| {
                    Some((each["key"].as_str()?.into(), texts(&mut items(&each["values"]))))
                }),
            );
        }
        labels.extend(
            entries(&spec["nodeSelector"]).map(|(key, value)| (key.clone(), texts(&mut [value].into_iter()))),
        );
        Some(Self {
            labels,
            devices: resources.into_iter().filter(|name| name.contains('/')).map(String::from).collect(),
        })
    }

    fn overlaps(&self, other: &Self) -> bool {
        let same_kind = self.devices == other.devices || !self.devices.is_disjoint(&other.devices);
        same_kind
            && self
                .labels
                .iter()
                .all(|(key, values)| other.labels.get(key).is_none_or(|theirs| !values.is_disjoint(theirs)))
    }
}

/// A gang that waits to be admitted, or has been and is not placed yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueueEntry {
    /// Whose gang it is.
    pub job: JobKey,
    /// `None` until the gang is admitted.
    placement: Option<Placement>,
    priority: i32,
    /// A gang that gave way starts again at the back, or two that never fit would alternate for ever.
    queued_at: Timestamp,
    pool: NodePool,
    /// A lone pod cannot be partly placed, so its admission blocks no other.
    is_lone: bool,
}

impl QueueEntry {
    /// The entry of `job` in `state`, if it has one.
    pub fn of(job: &HorovodJob, state: &State) -> Option<Self> {
        Self::new(job, state.gang.as_ref()?)
    }

    pub(crate) fn new(job: &HorovodJob, gang: &Gang) -> Option<Self> {
        let placement = match gang.stage {
            GangStage::Waiting => None,
            GangStage::Placing { placement, .. } => Some(placement),
            GangStage::Forming { .. } | GangStage::Placed | GangStage::BackingOff { .. } => return None,
        };
        let created_at = job.creation_timestamp().map(|time| clock::from_kubernetes(time.0));
        Some(Self {
            job: JobKey::of(job),
            placement,
            priority: gang.priority,
            queued_at: gang.requeue.as_ref().map(|requeue| requeue.at).or(created_at).unwrap_or_default(),
            pool: NodePool::of(job)?,
            is_lone: job.spec.min_workers() <= 1,
        })
    }

    /// Whether the scheduler may see the gang's pods.
    pub fn is_admitted(&self) -> bool {
        self.placement.is_some()
    }

    /// The last of `others` that this gang must wait for. The first would change for all at every admission.
    pub fn just_ahead<'a>(&self, others: &'a [Self]) -> Option<&'a Self> {
        others.iter().filter(|other| other.blocks(self)).max_by_key(|other| other.order())
    }

    /// Lower goes first. An admission is never taken back before its time.
    fn order(&self) -> impl Ord {
        (!self.is_admitted(), Reverse(self.priority), self.queued_at, &self.job.namespace, &self.job.name)
    }

    /// Whether `other` must wait for this gang.
    pub(crate) fn blocks(&self, other: &Self) -> bool {
        let lets_others_pass = match self.placement {
            None => false,
            Some(Placement::OnTime) => self.is_lone,
            Some(Placement::Overdue | Placement::OverdueWithNodes) => true,
        };
        !other.is_admitted() && !lets_others_pass && self.order() < other.order() && self.competes_with(other)
    }

    /// Whether `other` wants the same nodes.
    pub(crate) fn competes_with(&self, other: &Self) -> bool {
        self.pool.overlaps(&other.pool)
    }

    /// Of two overdue gangs that each hold some nodes, the later must give way, or both could wait for ever.
    pub(crate) fn must_yield_to(&self, other: &Self) -> bool {
        let holds_nodes = |entry: &Self| entry.placement == Some(Placement::OverdueWithNodes);
        holds_nodes(self) && holds_nodes(other) && other.order() < self.order() && self.competes_with(other)
    }
}
