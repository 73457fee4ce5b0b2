//! Which gangs compete for the same nodes, and whose turn it is. Capacity is left to the scheduler.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use kube::ResourceExt;
use roundel_api::{Gang, GangState, HorovodJob, Scheduler};
use roundel_membership::Timestamp;
use serde_json::Value;

use super::clock;
use crate::JobKey;
use crate::schedulers::{self, kueue};

/// Stands for all that pods claim through Dynamic Resource Allocation, whose kinds the template does not show.
const CLAIMED_DEVICES: &str = "resource.k8s.io/claims";

/// The nodes that a job's pods may go to, as far as their template tells.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pool {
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

impl Pool {
    /// `None` for a job that takes no turns: it asks for no resources, or others decide where it goes.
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

/// A gang that waits for its turn, or has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub job: JobKey,
    pub has_turn: bool,
    priority: i32,
    /// A gang that gave way starts again at the back, or two that never fit would take turns for ever.
    in_line_since: Timestamp,
    pool: Pool,
    /// A lone pod cannot be partly placed, so it takes its turn without holding up the next.
    is_lone: bool,
    /// It goes on waiting for nodes, but others may pass it.
    is_overdue: bool,
    holds_nodes: bool,
}

impl Claim {
    pub fn of(job: &HorovodJob, gang: &Gang) -> Option<Self> {
        if !matches!(gang.state, GangState::Waiting | GangState::Placing) {
            return None;
        }
        let released = gang.release_time.as_ref().map(|time| time.0);
        Some(Self {
            job: JobKey::of(job),
            has_turn: gang.state == GangState::Placing,
            priority: gang.priority,
            in_line_since: released
                .or(job.creation_timestamp().map(|time| time.0))
                .map_or(Timestamp(0), clock::moment),
            pool: Pool::of(job)?,
            is_lone: job.spec.least_workers() <= 1,
            is_overdue: gang.overdue,
            holds_nodes: gang.holds_nodes,
        })
    }

    /// Lower goes first. A turn is never taken away before its time.
    fn order(&self) -> impl Ord {
        (!self.has_turn, Reverse(self.priority), self.in_line_since, &self.job.namespace, &self.job.name)
    }

    pub fn holds_up(&self, other: &Self) -> bool {
        let is_moot = other.has_turn || self.is_overdue || (self.is_lone && self.has_turn);
        !is_moot && self.order() < other.order() && self.competes_with(other)
    }

    /// Whether `other` wants the same nodes.
    pub fn competes_with(&self, other: &Self) -> bool {
        self.pool.overlaps(&other.pool)
    }

    /// Of two overdue gangs that each hold some nodes, the later must give way, or both could wait for ever.
    pub fn must_yield_to(&self, other: &Self) -> bool {
        self.holds_nodes && other.holds_nodes && other.order() < self.order() && self.competes_with(other)
    }

    /// The last of `others` that this one must wait for. The first would change for all at every turn.
    pub fn behind<'a>(&self, others: &'a [Self]) -> Option<&'a Self> {
        others.iter().filter(|other| other.holds_up(self)).max_by_key(|other| other.order())
    }
}
