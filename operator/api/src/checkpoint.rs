use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Where the state of a script that uses hvd.elastic.run is saved, and resumed from.
#[derive(KubeSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("has(self.volume) != has(self.url)").message("needs either volume or url"))]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    /// The name of a volume in the template. Every worker must see the same files in it, so an
    /// emptyDir or another volume that ends with its pod is refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 63))]
    pub volume: Option<String>,

    /// A folder in an object store, as s3://bucket/folder, gs://bucket/folder or az://container/folder.
    /// The pod's own credentials are used. A folder in a mounted volume is file:///path.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024), regex(pattern = r"^((s3|gs|az|abfss)://[^/]|file:///)"))]
    pub url: Option<String>,

    /// The time from one checkpoint to the next. Defaults to 300.
    #[serde(default = "default_interval")]
    #[schemars(range(min = 1, max = i32::MAX))]
    pub interval_seconds: u32,

    /// How many checkpoints are kept. Defaults to 3.
    #[serde(default = "default_keep")]
    #[schemars(range(min = 1, max = 10_000))]
    pub keep: u32,

    /// Names the run within the namespace. A job that is made again with the same name resumes it, so
    /// one manifest both starts and resumes. Without it, each job that is made is a new run.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), regex(pattern = r"^[A-Za-z0-9_][-A-Za-z0-9_]*$"))]
    pub run_name: Option<String>,

    /// Start from another job's checkpoint in the same place, until this job has one of its own. It is
    /// the name of a job of this namespace, which need not exist any more, or any job's status.runId.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = r"^[A-Za-z0-9_][-A-Za-z0-9_.]*$"))]
    pub resume_from: Option<String>,
}

fn default_interval() -> u32 {
    300
}

fn default_keep() -> u32 {
    3
}

/// The job's checkpoints.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct CheckpointStatus {
    /// Their folder, as the workers see it. hvd.elastic.load_checkpoint takes this.
    pub location: String,
    /// The step of the last one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<u64>,
    /// When the last one was complete.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<MicroTime>,
    /// The step from which the job last resumed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resumed_step: Option<u64>,
    /// Why the last use of the store failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}
