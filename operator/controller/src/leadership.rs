//! Elects one replica to do the work. The others only tell agents where it is.
//!
//! Every write of the Lease is checked against the version that was read, and a replica measures the
//! holder's silence on its own clock. Even two leaders at once do no harm, because a job's status is
//! version-checked too.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::api_error;

const LEASE_DURATION: Duration = Duration::from_secs(15);
/// A leader that could not renew for this long gives up, before another takes over.
const RENEW_TIMEOUT: Duration = Duration::from_secs(12);
const RENEW_INTERVAL: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// Who leads, as far as this replica knows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Leader {
    #[default]
    Unknown,
    ThisReplica,
    /// Another replica leads, and its rendezvous has this address.
    At(String),
}

pub struct Election {
    leases: Api<Lease>,
    name: String,
    /// `<pod>@<address>`. A container that restarts finds its own name, and goes on at once.
    identity: String,
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

impl Election {
    pub fn new(client: &Client, name: String, pod: &str, address: std::net::SocketAddr) -> Self {
        Self { leases: Api::default_namespaced(client.clone()), name, identity: format!("{pod}@{address}") }
    }

    /// Returns once this replica leads. Until then it keeps `leader` current.
    pub async fn win(&self, leader: &watch::Sender<Leader>) {
        let mut unchanged: Option<(Option<String>, Instant)> = None;
        loop {
            let expired = |lease: &Lease| {
                let version = &lease.metadata.resource_version;
                unchanged.take_if(|(seen, _)| seen != version);
                unchanged.get_or_insert((version.clone(), Instant::now())).1.elapsed() > LEASE_DURATION
            };
            match self.acquire(expired).await {
                Some(Leader::ThisReplica) => return,
                Some(other) => _ = leader.send_replace(other),
                None => {}
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Returns once this replica no longer leads.
    pub async fn hold(&self) {
        let mut renewed = Instant::now();
        loop {
            sleep(RENEW_INTERVAL.saturating_sub(renewed.elapsed()).max(POLL_INTERVAL)).await;
            let asked = Instant::now();
            match timeout_at(renewed + RENEW_TIMEOUT, self.acquire(|_| false)).await {
                Ok(Some(Leader::ThisReplica)) => renewed = asked,
                Ok(None) if renewed.elapsed() < RENEW_TIMEOUT => {}
                _ => return,
            }
        }
    }

    /// Spares the next leader the wait for the Lease to expire.
    pub async fn resign(&self) {
        let vacate = async {
            let mut lease = self.leases.get(&self.name).await?;
            if holder(&lease) == Some(&self.identity) {
                lease.spec.get_or_insert_default().holder_identity = None;
                self.leases.replace(&self.name, &PostParams::default(), &lease).await?;
            }
            kube::Result::<()>::Ok(())
        };
        let _ = timeout(REQUEST_TIMEOUT, vacate).await;
    }

    /// Takes or renews the Lease, unless another holds it and has not `expired`. `None` if the outcome is unknown.
    async fn acquire(&self, expired: impl FnOnce(&Lease) -> bool) -> Option<Leader> {
        let error = match timeout(REQUEST_TIMEOUT, self.try_acquire(expired)).await {
            Ok(Ok(leader)) => return Some(leader),
            Ok(Err(kube::Error::Api(status))) if status.code == 409 => return None,
            Ok(Err(error)) => api_error::describe(&error),
            Err(late) => late.to_string(),
        };
        tracing::warn!(lease = self.name, error, "cannot use the Lease");
        None
    }

    async fn try_acquire(&self, expired: impl FnOnce(&Lease) -> bool) -> kube::Result<Leader> {
        let metadata = ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() };
        let mut lease = self.leases.get_opt(&self.name).await?.unwrap_or(Lease { metadata, spec: None });
        let is_own = holder(&lease) == Some(&self.identity);
        if let Some(other) = holder(&lease).filter(|_| !is_own && !expired(&lease)) {
            return Ok(other
                .split_once('@')
                .map_or(Leader::Unknown, |(_, address)| Leader::At(address.into())));
        }
        let (old, now) = (lease.spec.take().unwrap_or_default(), MicroTime(Timestamp::now()));
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(LEASE_DURATION.as_secs() as i32),
            lease_transitions: Some(
                old.lease_transitions.map_or(0, |count| count.saturating_add(i32::from(!is_own))),
            ),
            acquire_time: old.acquire_time.filter(|_| is_own).or(Some(now.clone())),
            renew_time: Some(now),
            ..LeaseSpec::default()
        });
        match lease.metadata.resource_version {
            Some(_) => self.leases.replace(&self.name, &PostParams::default(), &lease).await?,
            None => self.leases.create(&PostParams::default(), &lease).await?,
        };
        Ok(Leader::ThisReplica)
    }
}
