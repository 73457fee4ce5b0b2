use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How far training has come, and what faults have cost. It is updated every 5 seconds.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct Progress {
    /// The steps of the DistributedOptimizer that have led to the present state.
    pub step: u64,
    /// The recent rate of steps, or 0 if the job does not train.
    pub steps_per_second: f64,
    /// The steps that were undone by faults.
    pub steps_lost: u64,
    /// How often the number of ranks has changed.
    pub resizes: u32,
    /// The time from the last fault's detection to the next finished step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_recovery_seconds: Option<f64>,
    /// The share of elapsedSeconds that went into steps that were kept, from 0 to 1.
    pub goodput: f64,
    /// The time from the first start of the processes to updateTime, pauses aside.
    pub elapsed_seconds: f64,
    /// When these figures were last updated. A paused job has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub update_time: Option<MicroTime>,
    /// The number of the membership that made the last step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub membership: Option<u32>,
}
