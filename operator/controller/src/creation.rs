//! Creates a job's objects. It remembers what is on its way to the cache, so that nothing is sent
//! on every pass, and what was refused, so that the status can say why.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::api::PostParams;
use kube::core::Request;
use kube::{Client, Resource};
use roundel_api::WorkerPod;
use serde_json::Value;

use roundel_planner::objects::Blueprint;
use roundel_planner::{JobKey, Refusal};

/// An object that was refused, or that never reached the cache, is sent again after this long.
pub const RETRY_AFTER: Duration = Duration::from_secs(5);
pub const FIELD_MANAGER: &str = "roundel-operator";
pub const REQUESTS_AT_ONCE: usize = 16;
/// A job that grows by thousands of pods still notices a failure in between.
const MOST_PODS_PER_PASS: usize = 256;

/// The API server has no reason or cause for a quota, only its own wording.
fn classify(error: &kube::Error) -> Refusal {
    let message = describe(error);
    Refusal { is_over_quota: message.contains("exceeded quota"), message }
}

#[derive(Default)]
pub struct Creations {
    sent: HashMap<String, Instant>,
    /// Why the API server last turned a pod down, and when.
    refusal: Option<(Refusal, Instant)>,
}

impl Creations {
    pub fn refusal(&self) -> Option<Refusal> {
        Some(self.refusal.as_ref()?.0.clone())
    }

    /// Whether `name` has not been sent lately. If so, the caller must send it.
    pub fn claim(&mut self, name: &str) -> bool {
        let due = self.sent.get(name).is_none_or(|at| at.elapsed() >= RETRY_AFTER);
        if due {
            self.sent.insert(name.into(), Instant::now());
        }
        due
    }

    /// One pod goes first, so a bad template costs one request.
    pub async fn create_pods(
        &mut self,
        client: &Client,
        job: &JobKey,
        workers: &[WorkerPod],
        blueprint: &Blueprint,
    ) {
        self.sent.retain(|_, at| at.elapsed() < RETRY_AFTER);
        if !workers.is_empty() && self.refusal.as_ref().is_some_and(|(_, at)| at.elapsed() < RETRY_AFTER) {
            return;
        }
        let unsent = workers.iter().filter(|worker| !self.sent.contains_key(&worker.name));
        let unsent: Vec<_> = unsent.take(MOST_PODS_PER_PASS).collect();
        let send = async |index: usize| match create::<Pod>(client, job, &blueprint.pod(unsent[index])).await
        {
            Err(kube::Error::Api(status)) if status.is_already_exists() => None,
            outcome => outcome.err().map(|error| classify(&error)),
        };
        let mut refusal = None;
        for batch in [0..unsent.len().min(1), unsent.len().min(1)..unsent.len()] {
            if refusal.is_none() {
                let refusals: Vec<_> =
                    stream::iter(batch.clone()).map(&send).buffered(REQUESTS_AT_ONCE).collect().await;
                refusal = refusals.into_iter().flatten().next();
                self.sent.extend(unsent[batch].iter().map(|worker| (worker.name.clone(), Instant::now())));
            }
        }
        self.refusal = refusal.map(|refusal| (refusal, Instant::now()));
    }
}

/// Strictly, so that a misspelt field in a template is reported instead of dropped.
pub async fn create<K>(client: &Client, job: &JobKey, object: &Value) -> kube::Result<()>
where
    K: Resource<DynamicType = ()>,
{
    let path = K::url_path(&(), Some(&job.namespace));
    let parameters = PostParams { field_manager: Some(FIELD_MANAGER.into()), dry_run: false };
    let mut request = Request::new(path)
        .create(&parameters, object.to_string().into())
        .map_err(kube::Error::BuildRequest)?;
    let strict = format!("{}&fieldValidation=Strict", request.uri());
    *request.uri_mut() = strict.parse().map_err(|error| kube::Error::Service(Box::new(error)))?;
    client.request_text(request).await.map(drop)
}

pub fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        _ => error.to_string(),
    }
}
