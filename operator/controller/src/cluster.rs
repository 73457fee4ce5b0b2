//! The operator's view of the cluster: caches that watches keep current, and its agents' reports.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use futures::future::join_all;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{Container, Node, NodeSpec, Pod, PodSpec, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::core::DeserializeGuard;
use kube::runtime::events::Recorder;
use kube::runtime::reflector::ObjectRef;
use kube::{Api, Client, Resource, ResourceExt};
use parking_lot::Mutex;
use roundel_api::{HorovodJob, JOB_LABEL};
use roundel_membership::Timestamp;
use roundel_rendezvous::ConnectionRegistry;
use tokio::sync::{Notify, watch};

use crate::cache::{Cache, Cached, Change};
use crate::leadership::Leader;
use crate::line::Line;
use crate::metrics::Metrics;
use crate::reconcile::{self, Memory};
use kube::api::Patch;
use roundel_planner::objects::Installation;
use roundel_planner::schedulers::kueue;
use roundel_planner::{JobKey, Observed, deletion_event};

const SWEEP_INTERVAL: Duration = Duration::from_secs(30);

/// One job that cannot be parsed must not end the watch of all.
pub type GuardedJob = DeserializeGuard<HorovodJob>;

fn reference(job: &JobKey) -> ObjectRef<GuardedJob> {
    ObjectRef::new(&job.name).within(&job.namespace)
}

/// The jobs that should be reconciled.
pub type Triggers = UnboundedReceiver<ObjectRef<GuardedJob>>;

pub struct Cluster {
    pub client: Client,
    pub installation: Installation,
    pub epoch_secret: String,
    pub leader: watch::Sender<Leader>,
    pub jobs: Cache<GuardedJob>,
    pub pods: Cache<Pod>,
    services: Cache<Service>,
    network_policies: Cache<NetworkPolicy>,
    nodes: Cache<Node>,
    pub registry: Arc<ConnectionRegistry<JobKey>>,
    memories: Mutex<HashMap<JobKey, Arc<tokio::sync::Mutex<Memory>>>>,
    pub line: Line,
    /// When a job was last seen for the first time.
    pub last_arrival: Mutex<Option<Instant>>,
    /// For Events that recur unchanged, which it folds into one.
    pub repeats: Recorder,
    pub metrics: Metrics,
    listening_since: OnceLock<Timestamp>,
    trigger: UnboundedSender<ObjectRef<GuardedJob>>,
    sweep_due: Notify,
}

impl Cluster {
    pub fn new(
        client: Client,
        installation: Installation,
        epoch_secret: String,
    ) -> prometheus::Result<(Arc<Self>, Triggers)> {
        let (trigger, triggers) = mpsc::unbounded();
        let (on_report, watches) = (trigger.clone(), installation.namespaces.len().max(1));
        let cluster = Arc::new(Self {
            repeats: recorder(&client),
            registry: Arc::new(ConnectionRegistry::new(move |job: &JobKey| {
                drop(on_report.unbounded_send(reference(job)))
            })),
            leader: watch::Sender::default(),
            jobs: Cache::new(watches),
            pods: Cache::new(watches),
            services: Cache::new(watches),
            network_policies: Cache::new(watches),
            nodes: Cache::new(1),
            memories: Mutex::default(),
            line: Line::default(),
            last_arrival: Mutex::default(),
            metrics: Metrics::new()?,
            listening_since: OnceLock::new(),
            sweep_due: Notify::new(),
            client,
            installation,
            epoch_secret,
            trigger,
        });
        Ok((cluster, triggers))
    }

    /// Keeps the caches current, for ever. A new leader lists afresh, because in a cache that is older
    /// than its predecessor's last write, a new pod would look deleted.
    pub async fn watch(self: Arc<Self>) {
        let on_job = |change: Change<'_, GuardedJob>| match change {
            Change::Present(job) => self.wake(&JobKey::of(job)),
            Change::Gone(job) => {
                self.abandon(&JobKey::of(job));
                self.tell_cost_of_deletion(job);
            }
        };
        tokio::join!(
            self.follow(&self.jobs, "", on_job),
            self.follow(&self.pods, JOB_LABEL, |change| self.wake_owner(change)),
            self.follow(&self.services, JOB_LABEL, |change| self.wake_owner(change)),
            self.nodes.follow(Api::all(self.client.clone()), "", |change| self.warn_tenants(change)),
            self.follow_network_policies(),
            self.sweep(),
        );
    }

    async fn follow<K: Cached<Scope = NamespaceResourceScope>>(
        &self,
        cache: &Cache<K>,
        selector: &str,
        on_change: impl Fn(Change<'_, K>),
    ) {
        let apis = match &self.installation.namespaces[..] {
            [] => vec![Api::all(self.client.clone())],
            some => some.iter().map(|namespace| Api::namespaced(self.client.clone(), namespace)).collect(),
        };
        join_all(apis.into_iter().map(|api| cache.follow(api, selector, &on_change))).await;
    }

    async fn follow_network_policies(&self) {
        let on_change = |change: Change<'_, NetworkPolicy>| {
            let (Change::Present(policy) | Change::Gone(policy)) = change;
            if let Some(job) = JobKey::owning(policy) {
                return self.wake(&job);
            }
            for job in self.jobs.store.state_filter(|job| job.meta().namespace == policy.metadata.namespace) {
                self.wake(&JobKey::of(&*job));
            }
        };
        if self.installation.isolates_jobs {
            self.follow(&self.network_policies, "", on_change).await;
        }
    }

    /// A pod that is missing from a cache that was never filled must not be taken for deleted.
    pub async fn synced(&self) {
        tokio::join!(self.jobs.listed(), self.pods.listed(), self.services.listed());
        if self.installation.isolates_jobs {
            self.network_policies.listed().await;
        }
    }

    pub fn is_synced(&self) -> bool {
        self.synced().now_or_never().is_some()
    }

    pub fn memory(&self, job: &JobKey) -> Arc<tokio::sync::Mutex<Memory>> {
        self.memories.lock().entry(job.clone()).or_default().clone()
    }

    pub fn observe(&self, job: &JobKey) -> Observed {
        let pods = self.pods.owned_by(job);
        let tainted = |keys: &[String]| {
            let names = pods.values().filter_map(|pod| pod.spec.as_ref()?.node_name.as_ref());
            let nodes = names.filter_map(|name| self.nodes.store.get(&ObjectRef::new(name)));
            nodes.filter_map(|node| Some((node.name_any(), taint_among(&node, keys)?))).collect()
        };
        let concerns_job = |policy: &NetworkPolicy| {
            policy.metadata.namespace.as_ref() == Some(&job.namespace)
                && policy
                    .owner_references()
                    .iter()
                    .all(|owner| owner.kind != HorovodJob::kind(&()) || owner.uid == job.uid)
        };
        Observed {
            network_policies: self.network_policies.store.state_filter(concerns_job),
            doomed_nodes: tainted(&self.installation.notice_taints),
            draining_nodes: tainted(&self.installation.drain_taints),
            last_report: self.registry.last_report(job, |worker| pods.contains_key(&worker.0)),
            pods,
            has_service: self.services.owned_by(job).contains_key(&job.name),
            listening_since: *self.listening_since.get_or_init(roundel_rendezvous::now),
            now: roundel_rendezvous::now(),
            ..Observed::default()
        }
    }

    fn wake_owner<K: Cached>(&self, change: Change<'_, K>) {
        let (Change::Present(object) | Change::Gone(object)) = change;
        JobKey::owning(object).iter().for_each(|job| self.wake(job));
    }

    fn warn_tenants(&self, change: Change<'_, Node>) {
        let Installation { notice_taints, drain_taints, .. } = &self.installation;
        if let Change::Present(node) = change
            && taint_among(node, notice_taints).or_else(|| taint_among(node, drain_taints)).is_some()
        {
            let is_there =
                |pod: &Pod| pod.spec.as_ref().is_some_and(|spec| spec.node_name == node.metadata.name);
            self.pods
                .store
                .state_filter(is_there)
                .iter()
                .for_each(|pod| self.wake_owner(Change::Present(&**pod)));
        }
    }

    /// Tells the agents of a deleted job that no further order will come.
    pub fn abandon(&self, job: &JobKey) {
        self.registry.remove(job);
        self.line.retain(self, |other| other != job);
        if self.pods.owned_by(job).values().any(|pod| kueue::is_open(pod)) {
            self.sweep_due.notify_one();
        }
    }

    fn tell_cost_of_deletion(&self, job: &GuardedJob) {
        let Ok(job) = &job.0 else { return };
        if let Some(event) = job.status.as_ref().and_then(deletion_event) {
            let (recorder, job) = (recorder(&self.client), job.clone());
            tokio::spawn(async move { reconcile::publish(&recorder, &job, &event).await });
        }
    }

    pub fn wake(&self, job: &JobKey) {
        let _ = self.trigger.unbounded_send(reference(job));
    }

    /// Deleted jobs are never reconciled, so what is left of them is seen to here.
    async fn sweep(&self) {
        self.synced().await;
        loop {
            let _ = tokio::time::timeout(SWEEP_INTERVAL, self.sweep_due.notified()).await;
            let living = self.jobs.store.state_filter(|job| job.meta().deletion_timestamp.is_none());
            let living: HashSet<_> = living.iter().map(|job| JobKey::of(&**job)).collect();
            self.registry.retain(|job| living.contains(job));
            self.memories.lock().retain(|job, _| living.contains(job));
            self.line.retain(self, |job| living.contains(job));
            for pod in self.pods.store.state_filter(kueue::is_open) {
                if let Some(job) = JobKey::owning(&*pod).filter(|job| !living.contains(job)) {
                    // The next sweep tries again.
                    let _ =
                        reconcile::patch_pods(self, &job, &[pod.name_any()], &Patch::Merge(kueue::closing()))
                            .await;
                }
            }
        }
    }
}

/// The first of `node`'s taints that has one of these `keys`.
fn taint_among(node: &Node, keys: &[String]) -> Option<String> {
    let taints = node.spec.as_ref()?.taints.as_ref()?;
    taints.iter().map(|taint| &taint.key).find(|key| keys.contains(key)).cloned()
}

pub fn recorder(client: &Client) -> Recorder {
    Recorder::new(client.clone(), "roundel-operator".into())
}

impl Cached for GuardedJob {}

impl Cached for Service {
    fn trim(&mut self) {
        (self.spec, self.status) = (None, None);
    }
}

impl Cached for NetworkPolicy {
    fn trim(&mut self) {
        if let Some(spec) = &mut self.spec {
            spec.ingress = None;
            spec.egress = None;
        }
    }
}

impl Cached for Pod {
    fn trim(&mut self) {
        self.spec = self.spec.take().map(|spec| PodSpec {
            // Of the containers, sidecars among them, only the declared ports matter.
            containers: (spec.containers.iter().chain(spec.init_containers.iter().flatten()))
                .filter(|container| container.ports.is_some())
                .map(|container| Container { ports: container.ports.clone(), ..Container::default() })
                .collect(),
            host_network: spec.host_network,
            node_name: spec.node_name,
            priority: spec.priority,
            scheduler_name: spec.scheduler_name,
            scheduling_gates: spec.scheduling_gates,
            active_deadline_seconds: spec.active_deadline_seconds,
            ..PodSpec::default()
        });
        // The parser leaves room for four items in each list, and these items are large.
        self.metadata.owner_references.iter_mut().for_each(Vec::shrink_to_fit);
        let Some(status) = &mut self.status else { return };
        status.conditions.iter_mut().for_each(Vec::shrink_to_fit);
        for containers in status.container_statuses.iter_mut().chain(&mut status.init_container_statuses) {
            containers.shrink_to_fit();
            for container in containers {
                (container.volume_mounts, container.resources, container.allocated_resources) =
                    (None, None, None);
            }
        }
    }
}

impl Cached for Node {
    fn trim(&mut self) {
        self.spec = self.spec.take().map(|spec| NodeSpec { taints: spec.taints, ..NodeSpec::default() });
        (self.status, self.metadata.labels, self.metadata.annotations) = (None, None, None);
    }
}
