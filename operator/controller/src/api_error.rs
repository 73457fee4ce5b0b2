//! What the API server's errors mean to the planner.

use roundel_planner::{ApplyError, PodRejection, ResourceKind};

pub fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        _ => error.to_string(),
    }
}

/// Whether the request rested on a cache that was behind. The change that it lacked is on its way.
pub fn is_stale(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.is_conflict() || status.is_not_found())
}

/// This is the one place where the operator reads a message, because the API server has no reason or
/// cause for a full quota, only its own wording.
pub fn pod_rejection(error: &kube::Error) -> PodRejection {
    let message = describe(error);
    PodRejection { is_over_quota: message.contains("exceeded quota"), message }
}

pub fn apply_error(error: &kube::Error, kind: ResourceKind) -> ApplyError {
    match error {
        kube::Error::Api(status) if status.code == 404 => {
            ApplyError::NotInstalled(format!("{}.{}", kind.plural, kind.group))
        }
        error => ApplyError::Rejected(describe(error)),
    }
}
