//! Creates a job's objects. It remembers what is on its way to the cache, so that nothing is sent
//! on every pass, and what was refused, so that the status can say why.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use kube::api::PostParams;
use kube::core::Request;
use kube::{Client, Resource};
use parking_lot::Mutex;
use serde_json::Value;

use crate::cluster::JobKey;

/// An object that was refused, or that never reached the cache, is sent again after this long.
pub const RETRY_AFTER: Duration = Duration::from_secs(5);
const AT_ONCE: usize = 16;

#[derive(Default)]
struct Memory {
    sent: HashMap<String, Instant>,
    /// Why the API server last turned a pod down, and when.
    refusal: Option<(String, Instant)>,
}

#[derive(Default)]
pub struct Creations(Mutex<HashMap<JobKey, Memory>>);

impl Creations {
    pub fn refusal(&self, job: &JobKey) -> Option<String> {
        Some(self.0.lock().get(job)?.refusal.as_ref()?.0.clone())
    }

    pub fn retain(&self, exists: impl Fn(&JobKey) -> bool) {
        self.0.lock().retain(|job, _| exists(job));
    }

    /// Whether `name` has not been sent lately. If so, the caller must send it.
    pub fn claim(&self, job: &JobKey, name: &str) -> bool {
        let mut memories = self.0.lock();
        let sent = &mut memories.entry(job.clone()).or_default().sent;
        let due = sent.get(name).is_none_or(|at| at.elapsed() >= RETRY_AFTER);
        if due {
            sent.insert(name.into(), Instant::now());
        }
        due
    }

    /// Makes the pods called `names`. One goes first, so a bad template costs one request.
    pub async fn create_pods(
        &self,
        client: &Client,
        job: &JobKey,
        names: &[&str],
        build: impl Fn(usize) -> Value,
    ) {
        {
            let mut memories = self.0.lock();
            let memory = memories.entry(job.clone()).or_default();
            memory.sent.retain(|_, at| at.elapsed() < RETRY_AFTER);
            if !names.is_empty() && memory.refusal.as_ref().is_some_and(|(_, at)| at.elapsed() < RETRY_AFTER)
            {
                return;
            }
        }
        let send = async |index: usize| {
            if !self.claim(job, names[index]) {
                return None;
            }
            match create::<k8s_openapi::api::core::v1::Pod>(client, job, &build(index)).await {
                Ok(()) => None,
                Err(kube::Error::Api(status)) if status.is_already_exists() => None,
                Err(error) => Some(describe(&error)),
            }
        };
        let mut refusal = None;
        for batch in [0..names.len().min(1), 1..names.len()] {
            if refusal.is_none() {
                let refusals: Vec<_> = stream::iter(batch).map(&send).buffered(AT_ONCE).collect().await;
                refusal = refusals.into_iter().flatten().next();
            }
        }
        self.0.lock().entry(job.clone()).or_default().refusal =
            refusal.map(|refusal| (refusal, Instant::now()));
    }
}

/// Strictly, so that a misspelt field in a template is reported instead of dropped.
pub async fn create<K>(client: &Client, job: &JobKey, object: &Value) -> kube::Result<()>
where
    K: Resource<DynamicType = ()>,
{
    let path = K::url_path(&(), Some(&job.namespace));
    let parameters = PostParams { field_manager: Some("roundel-operator".into()), dry_run: false };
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
