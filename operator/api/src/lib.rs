//! The `HorovodJob` resource: its types, defaults and validation rules. Doc comments on fields
//! become the text of `kubectl explain`. Stored jobs must parse in every later release, so fields
//! are only ever added. This crate knows nothing of how jobs are run.

mod checkpoint;
mod failure_policy;
mod holdup;
mod manifest;
mod progress;
mod retries;
mod rollout;
mod scheduling;
mod spec;
mod status;
mod template;

pub use checkpoint::{Checkpoint, CheckpointStatus};
pub use failure_policy::{ExitCodeOperator, ExitCodes, FailureAction, FailureRule, PodFailurePolicy};
pub use holdup::Holdup;
pub use manifest::{crd, generated_files};
pub use progress::Progress;
pub use retries::{Loss, Retries, Termination};
pub use rollout::Rollout;
pub use scheduling::{Gang, GangState, PodGroup, Scheduler, Scheduling};
pub use spec::{HorovodJob, HorovodJobSpec, MOST_SLOTS, Runtime};
pub use status::{
    Condition, Elasticity, HorovodJobStatus, Incident, Member, Phase, Rendezvous, Stage, WorkerPod,
};

/// Holds the job's name on each of its pods and on its Service.
pub const JOB_LABEL: &str = "roundel.dev/job";
/// Holds a pod's index, which is in its hostname too. It is not a rank.
pub const INDEX_LABEL: &str = "roundel.dev/index";
