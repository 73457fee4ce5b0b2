use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a job remembers of its incidents, across attempts.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Retries {
    /// How many attempts in a row have ended, or could not begin, with no progress and no counted failure.
    pub setbacks: u32,
    /// The end of the back-off after the last of those.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub setback_time: Option<MicroTime>,
    /// The most training time that the job had kept at any of those.
    pub setback_training_seconds: u32,
    /// For each of the last failures that count, the most training time that the job had kept by then.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failure_training_seconds: Vec<u32>,
    /// How many failures no longer count.
    #[serde(default, skip_serializing_if = "crate::status::is_default")]
    pub expired_failures: u32,
}

/// A pod that has left the job on SIGTERM. Its final status will show whether that was its own fault.
#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Termination {
    /// The pod's name.
    pub pod: String,
    /// Its first rank. A worker that had not joined has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<u32>,
    /// When it left.
    pub time: MicroTime,
}

/// How a worker was lost.
#[derive(JsonSchema, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loss {
    /// Its pod was deleted.
    Deleted,
    /// Its pod was evicted or preempted, or its node shut down.
    Disrupted,
    /// Its node got one of the operator's notice taints.
    Notice,
    /// Its node would not start its pod.
    Refused,
    /// It got SIGTERM, for no known cause.
    Signalled,
    /// It stopped answering.
    Silent,
    /// Its node no longer knows how it ended.
    Vanished,
}
