use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use crate::{CheckpointStatus, Gang, Holdup, Incident, Membership, PodGroup, Progress};

/// How the job is doing. Only the operator writes this.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self", rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct HorovodJobStatus {
    /// The generation of the spec that this status is about. It is -1 until the operator has seen the job.
    #[serde(default = "unobserved")]
    pub observed_generation: i64,

    /// The job's state in one word.
    #[serde(default)]
    pub phase: Phase,

    /// What the job is doing, what it waits for, or why it failed.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,

    /// Ready is true while the job trains, unless its checkpoints fail, and once it is complete.
    /// Complete appears on success. Failed and Stalled appear on failure. Those three are final.
    /// With minReplicas, Elastic says whether the script can follow a change of membership. With a
    /// checkpoint, Checkpointed says whether the last one was saved. Suspended appears once suspend has
    /// been set. Under Kueue, FixedSize says how many workers the job keeps. GpuCollectives appears, as
    /// False, while GPU tensors go through host memory and not through NCCL. Protected says whether
    /// a trainer of Hugging Face or Lightning keeps its work through restarts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,

    /// Workers ready of workers wanted, such as 2/3.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub workers: String,

    /// How many worker pods exist and have not ended.
    #[serde(default)]
    pub replicas: u32,

    /// How many workers train, or are ready to.
    #[serde(default)]
    pub ready_replicas: u32,

    /// The label selector of the job's pods.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub selector: String,

    /// How often all the job's processes have been started again, for any reason.
    #[serde(default)]
    pub restarts: u32,

    /// The failures of the program that count against backoffLimit. Each expires once the job has kept
    /// 10 more minutes of training.
    #[serde(default)]
    pub failures: u32,

    /// The failures of the program that no longer count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expired_failures: Option<u32>,

    /// When the operator first saw the job, or when it was last resumed after being suspended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_time: Option<Time>,

    /// When the job became Complete or Failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_time: Option<Time>,

    /// What rank 0 of a finished job wrote to its termination message file, /dev/termination-log.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub termination_message: Option<String>,

    /// The job's place among the gangs that want the same nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gang: Option<Gang>,

    /// The group in which the site's scheduler knows the job's pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_group: Option<PodGroup>,

    /// The last ten failures and lost workers, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub incidents: Vec<Incident>,

    /// Names this run of the job, for its whole life. Scripts get it as ROUNDEL_RUN_ID.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub run_id: String,

    /// How far training has come, and what faults have cost.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,

    /// Ranks that the others wait for, as long as they do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holdup: Option<Holdup>,

    /// The job's checkpoints.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<CheckpointStatus>,

    /// The image that brings the runtime. A job keeps the one that it started with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime_image: Option<String>,

    /// The current pod of each index. A job with over 1024 lists only the first. A pod is named here before it is created.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<WorkerPod>,

    /// The ranks that train together, or last did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub membership: Option<Membership>,

    /// The operator's working state, from which a restarted operator carries on. It is no API: its form
    /// changes from release to release. The rest of the status is derived from it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub internal: Option<InternalState>,
}

/// The operator's working state.
#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InternalState {
    /// The version of the form of data.
    pub version: u32,
    /// Whether data is compressed, as that of a large job is.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub compressed: bool,
    /// The state.
    pub data: String,
}

impl InternalState {
    /// The first release kept its working state all over the status. Reading such a status puts the
    /// whole of it in `data`, under this version, for the operator to migrate.
    pub const WHOLE_STATUS: u32 = 0;
}

impl<'de> Deserialize<'de> for HorovodJobStatus {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let stored = Value::deserialize(deserializer)?;
        let mut status = Self::deserialize(&stored).map_err(Error::custom)?;
        // Every operator writes a start time when it first sees a job.
        if status.internal.is_none() && status.start_time.is_some() {
            status.internal = Some(InternalState {
                version: InternalState::WHOLE_STATUS,
                compressed: false,
                data: stored.to_string(),
            });
        }
        Ok(status)
    }
}

impl Serialize for HorovodJobStatus {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
}

fn unobserved() -> i64 {
    -1
}

/// A job's state in one word.
#[derive(JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// Its processes have not started yet.
    #[default]
    Pending,
    /// Its processes run.
    Running,
    /// Its processes have run, and will be started again.
    Restarting,
    /// It wants no workers.
    Paused,
    /// Its spec says suspend.
    Suspended,
    /// Final.
    Complete,
    /// Final.
    Failed,
}

impl Phase {
    /// Whether the job is over.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Complete | Self::Failed)
    }
}

/// One aspect of the job's state.
#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// Ready, Elastic, Checkpointed, FixedSize, GpuCollectives, Protected, Suspended, Complete, Failed or Stalled.
    #[serde(rename = "type")]
    pub type_: String,
    /// True or False.
    pub status: String,
    /// The cause, in one CamelCase word.
    pub reason: String,
    /// The cause, for people.
    pub message: String,
    /// When the status last changed.
    pub last_transition_time: Time,
}

/// The current pod of one index.
#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct WorkerPod {
    /// The number in the pod's hostname. It is not a rank.
    pub index: u32,
    /// The pod's name.
    pub name: String,
}
