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
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct PodGroup {
    /// Whose group it is.
    pub scheduler: Scheduler,
    /// The name of the PodGroup, or of Kueue's Workload.
    pub name: String,
    /// How many workers were desired when it was formed.
    pub size: u32,
}

/// The job's place among the gangs that want the same nodes.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct Gang {
    /// Forming, Waiting, Placing, Placed or BackingOff.
    pub state: GangState,
    /// How often in a row the job has given up its pods, and gone to the back of the queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requeue_count: Option<u32>,
}

/// Where a gang stands.
#[derive(JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum GangState {
    /// It has too few pods to enter the queue.
    #[default]
    Forming,
    /// It is in the queue, and its pods are held back from the scheduler.
    Waiting,
    /// It has been admitted, so the scheduler sees its pods.
    Placing,
    /// Enough of its pods have nodes. Further ones do not queue.
    Placed,
    /// It has given up its pods, and will make new ones.
    BackingOff,
}
