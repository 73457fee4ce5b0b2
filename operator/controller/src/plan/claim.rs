//! Which gangs compete for the same nodes, and whose turn it is. Capacity is left to the scheduler.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use kube::ResourceExt;
use roundel_api::{Gang, GangState, HorovodJob};
use roundel_rendezvous::Moment;
use serde_json::Value;

use super::clock;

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
            .flat_map(|each| ["requests", "limits"].map(|bound| &each["resources"][bound]));
        let resources: Vec<_> = amounts
            .flat_map(entries)
            .filter(|(_, amount)| *amount != 0 && *amount != "0")
            .map(|(name, _)| name)
            .collect();
        let is_placed_by_others =
            spec["schedulerName"].as_str().is_some_and(|name| !["", "default-scheduler"].contains(&name))
                || !spec["nodeName"].is_null()
                || !template["metadata"]["labels"]["kueue.x-k8s.io/queue-name"].is_null();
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
            devices: resources.into_iter().filter(|name| name.contains('/')).cloned().collect(),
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
    pub namespace: String,
    pub name: String,
    pub has_turn: bool,
    priority: i32,
    created: Moment,
    pool: Pool,
    /// A lone pod cannot be partly placed, so it takes its turn without holding up the next.
    is_lone: bool,
}

impl Claim {
    pub fn of(job: &HorovodJob, gang: &Gang) -> Option<Self> {
        if !matches!(gang.state, GangState::Waiting | GangState::Placing) {
            return None;
        }
        Some(Self {
            namespace: job.namespace().unwrap_or_default(),
            name: job.name_any(),
            has_turn: gang.state == GangState::Placing,
            priority: gang.priority,
            created: job.creation_timestamp().map_or(Moment(0), |time| clock::moment(time.0)),
            pool: Pool::of(job)?,
            is_lone: job.spec.least_workers() <= 1,
        })
    }

    /// Lower goes first. A turn is never taken away before its time.
    fn order(&self) -> impl Ord {
        (!self.has_turn, Reverse(self.priority), self.created, &self.namespace, &self.name)
    }

    pub fn holds_up(&self, other: &Self) -> bool {
        let is_moot = other.has_turn || (self.is_lone && self.has_turn);
        !is_moot && self.order() < other.order() && self.pool.overlaps(&other.pool)
    }

    /// The first of `others` that this one must wait for.
    pub fn behind<'a>(&self, others: &'a [Self]) -> Option<&'a Self> {
        others.iter().filter(|other| other.holds_up(self)).min_by_key(|other| other.order())
    }
}
