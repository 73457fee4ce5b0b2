use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A failure of the program, or the loss of a worker.
#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Incident {
    /// When the blame was decided.
    pub time: Time,
    /// WorkerFailed for a failure of the program, StallTimeout for a hang, or ResetLoop for ranks that
    /// keep starting over with no new step. WorkerLost, and JoinFailed for a new worker that the job
    /// trains on without, never count against backoffLimit.
    pub reason: IncidentReason,
    /// What happened, in a sentence.
    pub message: String,
    /// The rank that failed first. A worker that had not started training has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<u32>,
    /// The pod of that rank.
    pub pod: String,
    /// The node of that pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// For WorkerLost, how: Deleted, Disrupted, Notice, Refused, Signalled, Silent or Vanished.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss: Option<LossReason>,
    /// The process's exit code, or 128 plus the signal that killed it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// Whether it ended for lack of memory, on the host or on its GPU. That never counts against a node.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub out_of_memory: bool,
    /// The end of the process's output: 20 lines and 2 KiB at most.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_lines: String,
}

/// What kind of incident it was.
#[derive(JsonSchema, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum IncidentReason {
    /// The program failed.
    WorkerFailed,
    /// A new worker ended before it had the job's state.
    JoinFailed,
    /// The ranks hung for stallTimeoutSeconds.
    StallTimeout,
    /// The ranks kept starting over with no new step.
    ResetLoop,
    /// The worker was taken away.
    WorkerLost,
}

/// How a worker was lost.
#[derive(JsonSchema, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LossReason {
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
