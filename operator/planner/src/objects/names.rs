//! The names of a job's objects, and the annotations of its pods. Running pods carry these through
//! upgrades of the operator, so none may change.

use kube::ResourceExt;
use ring::digest::{SHA256, digest};
use roundel_api::HorovodJob;

use crate::installation::Installation;
use crate::job_key::JobKey;

/// Names the container that trains. Admission may put others before it.
pub const TRAINER_ANNOTATION: &str = "roundel.dev/trainer";
/// Holds a hash of the spec that the pod was made from.
pub const TEMPLATE_HASH_ANNOTATION: &str = "roundel.dev/blueprint";
/// Holds a hash of the CA certificate that the pod's agent trusts.
pub const CA_ANNOTATION: &str = "roundel.dev/ca";
/// Holds the folder of the pod's checkpoints. It is empty if the pod keeps none.
pub const CHECKPOINT_ANNOTATION: &str = "roundel.dev/checkpoint";

pub(super) fn hash(text: &str, characters: usize) -> String {
    hex::encode(digest(&SHA256, text.as_bytes()))[..characters].to_owned()
}

pub fn ca_hash(installation: &Installation) -> String {
    hash(&installation.ca_pem, 16)
}

pub fn pod_name(job: &HorovodJob, index: u32, generation: u32) -> String {
    format!("{}-{index}-{}-{generation}", job.name_any(), hash(&job.uid().unwrap_or_default(), 5))
}

/// A name that no earlier job of the same name has used.
pub fn unique_name(job: &JobKey) -> String {
    format!("{}-{}", job.name, hash(&job.uid, 5))
}

pub fn pod_generation(name: &str) -> Option<u32> {
    name.rsplit('-').next()?.parse().ok()
}

pub fn pod_index(name: &str) -> Option<u32> {
    name.rsplit('-').nth(2)?.parse().ok()
}
