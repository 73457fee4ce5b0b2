use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{CheckpointStatus, Gang, Holdup, Loss, PodGroup, Progress, Retries, Rollout, Termination};

/// How the job is doing. Only the operator writes this.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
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
    /// Complete appears on success.
    /// Failed and Stalled appear on failure. Those three are final. With minReplicas, Elastic says
    /// whether the script can follow a change of membership. With a checkpoint, Checkpointed says
    /// whether the last one was saved. Suspended appears once suspend has been set. Under Kueue,
    /// FixedSize says how many workers the job keeps.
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

    /// While an elastic job replaces its workers on a full pool, how far it has come.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollout: Option<Rollout>,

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

    /// The current pod of each index. A name is stored here before its pod is created.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<WorkerPod>,

    /// The number that ends the newest pod names. It only rises, so no name is used twice.
    #[serde(default)]
    pub pod_generation: u32,

    /// The job's membership, from which a restarted operator carries on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rendezvous: Option<Rendezvous>,
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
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

/// One aspect of the job's state.
#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// Ready, Elastic, Checkpointed, FixedSize, Suspended, Complete, Failed or Stalled.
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

/// A failure of the program, or the loss of a worker.
#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Incident {
    /// When the blame was decided.
    pub time: Time,
    /// WorkerFailed for a failure of the program, StallTimeout for a hang, or ResetLoop for ranks that
    /// keep starting over with no new step. WorkerLost, and JoinFailed
    /// for a new worker that the job trains on without, never count against backoffLimit.
    pub reason: String,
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
    pub loss: Option<Loss>,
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

/// The current pod of one index.
#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerPod {
    /// The number in the pod's hostname. It is not a rank.
    pub index: u32,
    /// The pod's name.
    pub name: String,
    /// Whether the operator has seen the pod, so that its absence means that it was deleted.
    #[serde(default)]
    pub observed: bool,
}

/// A job's membership.
#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rendezvous {
    /// Rises with every change. Workers ignore orders from an older revision.
    pub revision: u64,
    /// The number of the current or last membership.
    pub epoch: u32,
    /// How often the job's processes have been started.
    pub attempt: u32,
    /// Where the rendezvous stands.
    pub stage: Stage,
    /// In Gathering, when the back-off ends. In Stopping and Reshaping, when that stage began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<MicroTime>,
    /// In Stopping, whether that is because the ranks have stalled.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stalled: bool,
    /// The epoch's workers. Ranks count through their ports in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<Member>,
    /// What only a job with minReplicas keeps.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub elastic: Option<Elasticity>,
    /// What sets the length of the next back-off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retries: Option<Retries>,
    /// Pods that got SIGTERM, and whose blame is still to be decided.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub terminations: Vec<Termination>,
}

/// What an elastic job remembers on top of its members.
#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Elasticity {
    /// Whether the script has entered hvd.elastic.run.
    pub active: bool,
    /// How many workers were wanted when the attempt began.
    pub wanted_at_start: u32,
    /// Workers whose processes run, but which have not been admitted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub joiners: Vec<Member>,
    /// Workers that train on until the next commit, and then leave.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub leavers: Vec<Member>,
    /// Whether the members wait, because there are fewer than minReplicas.
    pub held: bool,
    /// Epochs before this one have lost a member.
    pub sound_since: u32,
    /// The last epoch with a counted failure.
    pub blamed: u32,
    /// When a worker last came or went.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub change_time: Option<MicroTime>,
    /// The end of the back-off, before which no worker's processes start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restart_time: Option<MicroTime>,
    /// How often in a row new workers have been started, and ended before they had the state.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failed_joins: u32,
    /// The revision at the last of those.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failed_join_revision: u64,
    /// How often in a row the members have given an epoch up, with no new step in between.
    #[serde(default, skip_serializing_if = "is_default")]
    pub resets: u32,
    /// The furthest step at any of those.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reset_step: u64,
}

/// Where a rendezvous stands.
#[derive(JsonSchema, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// Waiting for workers.
    Gathering,
    /// The members' processes run.
    Running,
    /// A rank has exited 0.
    Finishing,
    /// The members are being stopped after a fault.
    Stopping,
    /// The members are being stopped after a change of the spec.
    Reshaping,
    /// Final.
    Complete,
    /// Final.
    Failed,
}

/// A worker in an epoch.
#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Its pod's name.
    pub pod: String,
    /// Its pod's node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// Its pod's IP address.
    #[schemars(with = "String")]
    pub address: IpAddr,
    /// The port on which each of its processes accepts peers.
    pub ports: Vec<u16>,
    /// Tells apart the starts of its processes within an attempt. The first members have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub life: Option<u64>,
    /// Whether all its processes have exited 0.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub finished: bool,
}
