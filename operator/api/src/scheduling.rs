use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How the job's pods are placed as a gang.
#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Scheduling {
    /// How long the job may hold nodes without having enough of them, before it gives way to others.
    /// Make it longer than a new node takes to start. Defaults to 900.
    #[schemars(range(min = 1, max = i32::MAX))]
    pub placement_timeout_seconds: u32,

    /// A node label, such as topology.kubernetes.io/zone. All workers go to nodes with one value of it.
    /// Changing this replaces the workers.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 317))]
    pub topology_key: Option<String>,
}

impl Default for Scheduling {
    fn default() -> Self {
        Self { placement_timeout_seconds: 900, topology_key: None }
    }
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
    /// The priority of its pods.
    pub priority: i32,
    /// How often in a row it has given up its pods.
    pub releases: u32,
    /// Why it last did so.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release_cause: Option<String>,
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
