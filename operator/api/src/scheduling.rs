use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How the job's pods are placed as a gang.
#[derive(KubeSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[x_kube(
    validation = Rule::new("has(self.queue) || !has(self.scheduler) || !(self.scheduler in ['KAI', 'Kueue'])")
        .message("KAI and Kueue need a queue")
        .field_path(".queue"),
    validation = Rule::new("!has(self.queue) || (has(self.scheduler) && self.scheduler in ['Volcano', 'KAI', 'Kueue'])")
        .message("only Volcano, KAI and Kueue have queues, so set scheduler to one of them")
        .field_path(".queue")
)]
#[serde(rename_all = "camelCase")]
pub struct Scheduling {
    /// Who keeps the gang together: Default, Volcano, KAI, Coscheduling or Kueue. With Default, Roundel
    /// does. Changing this replaces the workers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scheduler: Option<Scheduler>,

    /// The queue of Volcano or KAI, or Kueue's LocalQueue. Changing this replaces the workers.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 63))]
    pub queue: Option<String>,

    /// How long the job may hold nodes without having enough of them, before it gives way to others.
    /// Make it longer than a new node takes to start. Only for the Default scheduler. Defaults to 900.
    #[serde(default = "default_placement_timeout")]
    #[schemars(range(min = 1, max = i32::MAX))]
    pub placement_timeout_seconds: u32,

    /// A node label, such as topology.kubernetes.io/zone. All workers go to nodes with one value of it.
    /// Changing this replaces the workers.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 317))]
    pub topology_key: Option<String>,
}

pub(crate) fn default_placement_timeout() -> u32 {
    900
}

/// Who keeps a gang together.
#[derive(JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scheduler {
    /// Roundel, on Kubernetes' own scheduler.
    #[default]
    Default,
    /// The Volcano scheduler.
    Volcano,
    /// The KAI scheduler.
    #[serde(rename = "KAI")]
    Kai,
    /// The coscheduling plugin of scheduler-plugins.
    Coscheduling,
    /// Kueue, under which a job keeps one size.
    Kueue,
}

/// The group in which the site's scheduler knows the job's pods.
#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodGroup {
    /// Whose group it is.
    pub scheduler: Scheduler,
    /// The name of the PodGroup, or of Kueue's Workload.
    pub name: String,
    /// How many workers were wanted when it was formed.
    pub size: u32,
    /// A hash of the spec that its pods are made from.
    pub blueprint: String,
    /// The LocalQueue in which Kueue put the pods of a job that names none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub assigned_queue: Option<String>,
}

/// The job's place among the gangs that want the same nodes.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Gang {
    /// Where it stands.
    pub state: GangState,
    /// In Placing, when its turn began. In BackingOff, when that ends. In Forming, since when its
    /// quota has held it back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<MicroTime>,
    /// In Placing, whether it has waited for nodes for so long that other gangs may pass it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub overdue: bool,
    /// If it is overdue, whether some of its pods have nodes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub holds_nodes: bool,
    /// The priority of its pods.
    pub priority: i32,
    /// How often in a row it has given up its pods.
    pub releases: u32,
    /// Why it last did so.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release_cause: Option<String>,
    /// When it last did so, and went to the back of the line.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release_time: Option<MicroTime>,
}

/// Where a gang stands.
#[derive(JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum GangState {
    /// It has too few pods to ask for a turn.
    #[default]
    Forming,
    /// Its pods are held back from the scheduler.
    Waiting,
    /// It is its turn.
    Placing,
    /// Enough of its pods have nodes. Further ones need no turn.
    Placed,
    /// It has given up its pods, and will make new ones.
    BackingOff,
}
