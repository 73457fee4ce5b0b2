//! Names one job for its whole life.

use kube::{Resource, ResourceExt};
use roundel_api::HorovodJob;

/// Identifies a job. One that is made again under an old name is another job.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct JobKey {
    /// The job's namespace.
    pub namespace: String,
    /// The job's name.
    pub name: String,
    /// The job's UID.
    pub uid: String,
}

impl JobKey {
    /// The key of `job`.
    pub fn of(job: &impl Resource) -> Self {
        Self {
            namespace: job.namespace().unwrap_or_default(),
            name: job.name_any(),
            uid: job.uid().unwrap_or_default(),
        }
    }

    /// The key of the job that controls `object`, if one does.
    pub fn owning(object: &impl Resource) -> Option<Self> {
        let mut owners = object.owner_references().iter();
        let owner =
            owners.find(|owner| owner.controller == Some(true) && owner.kind == HorovodJob::kind(&()))?;
        Some(Self { namespace: object.namespace()?, name: owner.name.clone(), uid: owner.uid.clone() })
    }
}
