use kube::{Resource, ResourceExt};
use roundel_api::HorovodJob;

/// A job that is made again under an old name is another job.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct JobKey {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl JobKey {
    pub fn of(job: &impl Resource) -> Self {
        Self {
            namespace: job.namespace().unwrap_or_default(),
            name: job.name_any(),
            uid: job.uid().unwrap_or_default(),
        }
    }

    pub fn owning(object: &impl Resource) -> Option<Self> {
        let owner = object
            .owner_references()
            .iter()
            .find(|owner| owner.controller == Some(true) && owner.kind == HorovodJob::kind(&()))?;
        Some(Self { namespace: object.namespace()?, name: owner.name.clone(), uid: owner.uid.clone() })
    }
}
