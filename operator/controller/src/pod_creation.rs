//! Creates a job's pods. It remembers which are on their way to the cache, so that none is sent on
//! every pass, and why one was rejected, so that the status can say so.

use std::collections::HashMap;
use std::time::Instant;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use roundel_api::WorkerPod;
use roundel_planner::{JobKey, PodRejection, PodTemplate};

use crate::api_error;
use crate::requests::{self, MAX_CONCURRENT_REQUESTS, RETRY_INTERVAL};

/// A job that grows by thousands of pods still notices a failure in between.
const MAX_PODS_PER_PASS: usize = 256;

#[derive(Default)]
pub struct PodCreator {
    /// When each pod was sent, for those that were sent lately.
    sent: HashMap<String, Instant>,
    /// Why the API server last turned a pod down, and when.
    rejection: Option<(PodRejection, Instant)>,
}

impl PodCreator {
    pub fn rejection(&self) -> Option<PodRejection> {
        Some(self.rejection.as_ref()?.0.clone())
    }

    /// One pod goes first, so a bad template costs one request.
    pub async fn create(
        &mut self,
        client: &Client,
        job: &JobKey,
        pods: &[WorkerPod],
        template: &PodTemplate,
    ) {
        self.sent.retain(|_, at| at.elapsed() < RETRY_INTERVAL);
        if !pods.is_empty() && self.rejection.as_ref().is_some_and(|(_, at)| at.elapsed() < RETRY_INTERVAL) {
            return;
        }
        let unsent: Vec<_> =
            pods.iter().filter(|pod| !self.sent.contains_key(&pod.name)).take(MAX_PODS_PER_PASS).collect();
        let send =
            async |index: usize| match requests::create::<Pod>(client, job, &template.pod(unsent[index]))
                .await
            {
                Err(kube::Error::Api(status)) if status.is_already_exists() => None,
                outcome => outcome.err().map(|error| api_error::pod_rejection(&error)),
            };
        self.rejection = None;
        let first = unsent.len().min(1);
        for batch in [0..first, first..unsent.len()] {
            let rejections: Vec<_> =
                stream::iter(batch.clone()).map(&send).buffered(MAX_CONCURRENT_REQUESTS).collect().await;
            self.sent.extend(unsent[batch].iter().map(|pod| (pod.name.clone(), Instant::now())));
            if let Some(rejection) = rejections.into_iter().flatten().next() {
                self.rejection = Some((rejection, Instant::now()));
                break;
            }
        }
    }
}
