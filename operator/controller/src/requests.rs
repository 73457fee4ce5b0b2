//! The requests that change a job or its pods.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::core::Request;
use kube::{Api, Client, Resource};
use roundel_api::{HorovodJob, HorovodJobStatus};
use roundel_planner::{JobKey, PodPatch};
use serde_json::Value;

/// The operator's name as the author of fields and of Events.
pub const FIELD_MANAGER: &str = "roundel-operator";
/// For one job.
pub const MAX_CONCURRENT_REQUESTS: usize = 16;
/// An object that was refused, or that never reached the cache, is sent again after this long.
pub const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// Validates strictly, so that a misspelt field in a template is reported instead of dropped.
pub async fn create<K: Resource<DynamicType = ()>>(
    client: &Client,
    job: &JobKey,
    object: &Value,
) -> kube::Result<()> {
    let path = K::url_path(&(), Some(&job.namespace));
    let parameters = PostParams { field_manager: Some(FIELD_MANAGER.into()), dry_run: false };
    let mut request = Request::new(path)
        .create(&parameters, object.to_string().into())
        .map_err(kube::Error::BuildRequest)?;
    let strict = format!("{}&fieldValidation=Strict", request.uri());
    *request.uri_mut() = strict.parse().map_err(|error| kube::Error::Service(Box::new(error)))?;
    client.request_text(request).await.map(drop)
}

pub async fn patch_pods(
    client: &Client,
    job: &JobKey,
    names: &[String],
    patch: PodPatch,
) -> kube::Result<()> {
    let pods = &Api::<Pod>::namespaced(client.clone(), &job.namespace);
    let patch = &Patch::Strategic(patch.body());
    for_each(names, async |name| pods.patch(&name, &PatchParams::default(), patch).await.map(drop)).await
}

pub async fn delete_pods(client: &Client, job: &JobKey, names: &[String]) -> kube::Result<()> {
    let pods = &Api::<Pod>::namespaced(client.clone(), &job.namespace);
    for_each(names, async |name| pods.delete(&name, &DeleteParams::default()).await.map(drop)).await
}

async fn for_each<Request: Future<Output = kube::Result<()>>>(
    names: &[String],
    request: impl Fn(String) -> Request,
) -> kube::Result<()> {
    stream::iter(names.to_vec()).map(Ok).try_for_each_concurrent(MAX_CONCURRENT_REQUESTS, request).await
}

/// Replaces the whole status, so the fields of an older release go. It fails if the job has changed since
/// it was read. Returns the job's new resource version.
pub async fn replace_status(
    client: &Client,
    job: &HorovodJob,
    status: HorovodJobStatus,
) -> kube::Result<Option<String>> {
    let key = JobKey::of(job);
    let updated = HorovodJob { metadata: job.metadata.clone(), spec: job.spec.clone(), status: Some(status) };
    let jobs = Api::<HorovodJob>::namespaced(client.clone(), &key.namespace);
    Ok(jobs.replace_status(&key.name, &PostParams::default(), &updated).await?.metadata.resource_version)
}

/// Deletes only the version that was read, in case its owner has just lengthened its life.
pub async fn delete_job(client: &Client, job: &HorovodJob) -> kube::Result<()> {
    let JobKey { namespace, name, uid } = JobKey::of(job);
    let same = Preconditions { uid: Some(uid), resource_version: job.metadata.resource_version.clone() };
    let jobs = Api::<HorovodJob>::namespaced(client.clone(), &namespace);
    jobs.delete(&name, &DeleteParams::background().preconditions(same)).await.map(drop)
}
