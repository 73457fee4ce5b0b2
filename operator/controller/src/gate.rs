//! Admits an agent to the rendezvous if its token is bound to a pod of the job that it asks for.

use std::sync::Arc;

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, UserInfo};
use kube::Api;
use kube::api::PostParams;
use kube::runtime::reflector::ObjectRef;
use roundel_rendezvous::{Gate, Hello, Identity, Refusal, WorkerId};

use crate::cluster::{Cluster, JobKey};
use crate::creation;
use crate::objects::TOKEN_AUDIENCE;

pub struct TokenGate(pub Arc<Cluster>);

impl Gate for TokenGate {
    type Job = JobKey;

    async fn admit(&self, hello: Hello) -> Result<Identity<JobKey>, Refusal> {
        self.0.synced().await;
        self.identify(hello).await.map_err(|reason| {
            self.0.metrics.refusals.inc();
            tracing::debug!(reason, "refused an agent");
            Refusal::Denied(reason)
        })
    }
}

impl TokenGate {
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
            .0
            .pods
            .get(&ObjectRef::new(name).within(namespace))
            .filter(|pod| pod.metadata.uid.as_ref() == Some(uid));
        match pod.and_then(|pod| JobKey::owning(&*pod)) {
            Some(job) if job.uid == hello.job => Ok(Identity { job, worker: WorkerId(name.clone()) }),
            Some(_) => Err(format!("the token is that of pod {name}, which belongs to another job")),
            None => Err(format!("the token is that of pod {name}, which is not known as a worker")),
        }
    }

    async fn review(&self, token: String) -> Result<UserInfo, String> {
        let spec = TokenReviewSpec { token: Some(token), audiences: Some(vec![TOKEN_AUDIENCE.into()]) };
        let review = Api::all(self.0.client.clone())
            .create(&PostParams::default(), &TokenReview { spec, ..TokenReview::default() })
            .await;
        let status = review
            .map_err(|error| format!("the token could not be checked: {}", creation::describe(&error)))?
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
