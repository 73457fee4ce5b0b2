//! Admits an agent to the rendezvous if its token is bound to a pod of the job that it asks for.

use std::sync::Arc;

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, UserInfo};
use kube::Api;
use kube::api::PostParams;
use kube::runtime::reflector::ObjectRef;
use roundel_membership::WorkerId;
use roundel_planner::{JobKey, TOKEN_AUDIENCE};
use roundel_rendezvous::{Authenticator, Hello, Identity, Refusal};
use tokio::sync::Semaphore;

use crate::api_error;
use crate::cluster::Cluster;
use crate::leadership::Leader;

/// Each review of a token takes a connection to the API server, so further callers wait.
const MAX_CONCURRENT_REVIEWS: usize = 16;

pub struct TokenAuthenticator {
    cluster: Arc<Cluster>,
    reviews: Semaphore,
}

impl Authenticator for TokenAuthenticator {
    type Job = JobKey;

    async fn admit(&self, hello: Hello) -> Result<Identity<JobKey>, Refusal> {
        let leader = self.cluster.leader.borrow().clone();
        match leader {
            Leader::ThisReplica => self.cluster.synced().await,
            Leader::At(address) => return Err(Refusal::Elsewhere(address)),
            Leader::Unknown => return Err(Refusal::Denied("no replica of the operator leads yet".into())),
        }
        self.identify(hello).await.map_err(|reason| {
            self.cluster.metrics.refusals.inc();
            tracing::debug!(reason, "refused an agent");
            Refusal::Denied(reason)
        })
    }

    fn on_shed(&self) {
        self.cluster.metrics.shed.inc();
    }
}

impl TokenAuthenticator {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self { cluster, reviews: Semaphore::new(MAX_CONCURRENT_REVIEWS) }
    }

    async fn identify(&self, hello: Hello) -> Result<Identity<JobKey>, String> {
        let user = self.review(hello.token).await?;
        let extra =
            |key: &str| user.extra.as_ref()?.get(&format!("authentication.kubernetes.io/{key}"))?.first();
        let account = user
            .username
            .as_deref()
            .and_then(|name| name.strip_prefix("system:serviceaccount:")?.split_once(':'));
        let (Some((namespace, _)), Some(name), Some(uid)) = (account, extra("pod-name"), extra("pod-uid"))
        else {
            return Err("the token is not bound to a pod".into());
        };
        let pod = self
            .cluster
            .pods
            .store
            .get(&ObjectRef::new(name).within(namespace))
            .filter(|pod| pod.metadata.uid.as_ref() == Some(uid));
        match pod.and_then(|pod| JobKey::owning(&*pod)) {
            Some(job) if job.uid == hello.job => {
                Ok(Identity { tenant: namespace.into(), job, worker: WorkerId(name.clone()) })
            }
            Some(_) => Err(format!("the token is that of pod {name}, which belongs to another job")),
            None => Err(format!("the token is that of pod {name}, which is not known as a worker")),
        }
    }

    async fn review(&self, token: String) -> Result<UserInfo, String> {
        let _permit = self.reviews.acquire().await;
        let spec = TokenReviewSpec { token: Some(token), audiences: Some(vec![TOKEN_AUDIENCE.into()]) };
        let review = Api::all(self.cluster.client.clone())
            .create(&PostParams::default(), &TokenReview { spec, ..TokenReview::default() })
            .await;
        let status = review
            .map_err(|error| format!("the token could not be checked: {}", api_error::describe(&error)))?
            .status
            .unwrap_or_default();
        let for_us = status
            .audiences
            .is_some_and(|audiences| audiences.iter().any(|audience| audience == TOKEN_AUDIENCE));
        status
            .user
            .filter(|_| status.authenticated == Some(true) && for_us)
            .ok_or_else(|| format!("the token is not valid for {TOKEN_AUDIENCE}"))
    }
}
