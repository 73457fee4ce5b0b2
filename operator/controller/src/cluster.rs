//! The operator's view of the cluster: caches that watches keep current, and its agents' reports.

use std::collections::HashSet;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt};
use k8s_openapi::api::core::v1::{Node, NodeSpec, Pod, PodSpec, Service};
use kube::core::DeserializeGuard;
use kube::runtime::WatchStreamExt;
use kube::runtime::events::Recorder;
use kube::runtime::reflector::{self, ObjectRef, Store, store::Writer};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use roundel_api::{HorovodJob, JOB_LABEL};
use roundel_rendezvous::{Moment, Switchboard};
use serde::de::DeserializeOwned;

use crate::creation::Creations;
use crate::line::Line;
use crate::metrics::Metrics;
use crate::objects::Installation;
use crate::plan::Observed;

const SWEEP_INTERVAL: Duration = Duration::from_secs(30);

/// One job that cannot be parsed must not end the watch of all.
pub type GuardedJob = DeserializeGuard<HorovodJob>;

/// A job that is made again under an old name is another job.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct JobKey {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl JobKey {
    pub fn of(job: &impl Resource) -> Self {
        Self {
            namespace: job.namespace().unwrap_or_default(),
            name: job.name_any(),
            uid: job.uid().unwrap_or_default(),
        }
    }

    pub fn owning(object: &impl Resource) -> Option<Self> {
        let owner = object
            .owner_references()
            .iter()
            .find(|owner| owner.controller == Some(true) && owner.kind == HorovodJob::kind(&()))?;
        Some(Self { namespace: object.namespace()?, name: owner.name.clone(), uid: owner.uid.clone() })
    }

    fn reference<K: Resource<DynamicType = ()>>(&self) -> ObjectRef<K> {
        ObjectRef::new(&self.name).within(&self.namespace)
    }

    fn owns(&self, object: &impl Resource) -> bool {
        object.owner_references().iter().any(|owner| owner.uid == self.uid)
            && object.meta().namespace.as_ref() == Some(&self.namespace)
    }
}

/// What tells the controller to reconcile. The job cache moves only while `jobs` is polled.
pub struct Watches {
    pub jobs: BoxStream<'static, GuardedJob>,
    pub triggers: UnboundedReceiver<ObjectRef<GuardedJob>>,
}

pub struct Cluster {
    pub client: Client,
    pub installation: Installation,
    pub epoch_secret: String,
    pub jobs: Store<GuardedJob>,
    pub pods: Store<Pod>,
    services: Store<Service>,
    nodes: Store<Node>,
    pub switchboard: Arc<Switchboard<JobKey>>,
    pub creations: Creations,
    pub line: Line,
    /// For Events that recur unchanged, which it folds into one.
    pub repeats: Recorder,
    pub metrics: Metrics,
    started: Moment,
    trigger: UnboundedSender<ObjectRef<GuardedJob>>,
}

impl Cluster {
    pub fn watch(
        client: Client,
        installation: Installation,
        epoch_secret: String,
    ) -> prometheus::Result<(Arc<Self>, Watches)> {
        let (trigger, triggers) = mpsc::unbounded();
        let ((jobs, job_writer), (pods, pod_writer), (services, service_writer)) =
            (reflector::store(), reflector::store(), reflector::store());
        let (nodes, node_writer) = reflector::store();
        let on_report = trigger.clone();
        let cluster = Arc::new(Self {
            repeats: recorder(&client),
            switchboard: Arc::new(Switchboard::new(move |job: &JobKey| {
                drop(on_report.unbounded_send(job.reference()))
            })),
            creations: Creations::default(),
            line: Line::default(),
            metrics: Metrics::new()?,
            started: Moment::now(),
            client,
            installation,
            epoch_secret,
            jobs,
            pods,
            services,
            nodes,
            trigger,
        });
        tokio::spawn(cluster.clone().follow_owned(pod_writer, trim_pod));
        tokio::spawn(cluster.clone().follow_owned(service_writer, |_| {}));
        tokio::spawn(cluster.clone().follow_nodes(node_writer));
        tokio::spawn(cluster.clone().sweep());
        let jobs = cluster.clone().changes(job_writer, watcher::Config::default(), |_| {}).boxed();
        Ok((cluster, Watches { jobs, triggers }))
    }

    /// A pod that is missing from a cache that was never filled must not be taken for deleted.
    pub async fn synced(&self) {
        let _ = tokio::join!(
            self.jobs.wait_until_ready(),
            self.pods.wait_until_ready(),
            self.services.wait_until_ready()
        );
    }

    pub fn is_synced(&self) -> bool {
        self.synced().now_or_never().is_some()
    }

    pub fn observe(&self, job: &JobKey) -> Observed {
        let pods: std::collections::BTreeMap<_, _> = self
            .pods
            .state_filter(|pod| job.owns(pod))
            .into_iter()
            .map(|pod| (pod.name_any(), pod))
            .collect();
        let nodes = pods
            .values()
            .filter_map(|pod| self.nodes.get(&ObjectRef::new(pod.spec.as_ref()?.node_name.as_ref()?)));
        Observed {
            doomed_nodes: nodes.filter_map(|node| Some((node.name_any(), self.notice(&node)?))).collect(),
            heard: self.switchboard.heard(job, |worker| pods.contains_key(&worker.0)),
            pods,
            has_service: self.services.get(&job.reference()).is_some_and(|service| job.owns(&*service)),
            refusal: self.creations.refusal(job),
            listening_since: self.started,
            now: Moment::now(),
            ..Observed::default()
        }
    }

    /// Keeps `cache` current, and yields each object once its change is in the cache.
    fn changes<K>(
        self: Arc<Self>,
        cache: Writer<K>,
        config: watcher::Config,
        trim: fn(&mut K),
    ) -> impl Stream<Item = K>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let events = watcher::watcher(Api::<K>::all(self.client.clone()), config).default_backoff().modify(
            move |object| {
                object.meta_mut().managed_fields = None;
                trim(object);
            },
        );
        events.reflect(cache).filter_map(move |event| {
            std::future::ready(match event {
                Ok(Event::Apply(object)) => Some(object),
                Ok(Event::Delete(object)) => {
                    if K::kind(&()) == HorovodJob::kind(&()) {
                        self.abandon(&JobKey::of(&object));
                    }
                    Some(object)
                }
                Ok(Event::Init | Event::InitApply(_)) => None,
                // A fresh list does not say what changed while the watch was down.
                Ok(Event::InitDone) => {
                    self.jobs.state().iter().for_each(|job| self.wake(&JobKey::of(&**job)));
                    None
                }
                Err(error) => {
                    tracing::warn!(kind = %K::kind(&()), %error, "a watch failed, and will be retried");
                    None
                }
            })
        })
    }

    async fn follow_owned<K>(self: Arc<Self>, cache: Writer<K>, trim: fn(&mut K))
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let mut changes =
            std::pin::pin!(self.clone().changes(cache, watcher::Config::default().labels(JOB_LABEL), trim));
        while let Some(object) = changes.next().await {
            if let Some(job) = JobKey::owning(&object) {
                self.wake(&job);
            }
        }
    }

    /// The taint which says that `node` is about to be taken away.
    fn notice(&self, node: &Node) -> Option<String> {
        let taints = node.spec.as_ref()?.taints.as_ref()?;
        taints
            .iter()
            .map(|taint| &taint.key)
            .find(|key| self.installation.notice_taints.contains(key))
            .cloned()
    }

    async fn follow_nodes(self: Arc<Self>, cache: Writer<Node>) {
        let mut changes = std::pin::pin!(self.clone().changes(cache, watcher::Config::default(), trim_node));
        while let Some(node) = changes.next().await {
            if self.notice(&node).is_some() {
                let pods = self.pods.state_filter(|pod| {
                    pod.spec.as_ref().is_some_and(|spec| spec.node_name == node.metadata.name)
                });
                pods.iter().filter_map(|pod| JobKey::owning(&**pod)).for_each(|job| self.wake(&job));
            }
        }
    }

    /// Tells the agents of a deleted job that no further order will come.
    pub fn abandon(&self, job: &JobKey) {
        self.switchboard.retain(|other| other != job);
        self.line.retain(self, |other| other != job);
    }

    pub fn wake(&self, job: &JobKey) {
        let _ = self.trigger.unbounded_send(job.reference());
    }

    /// Deleted jobs are never reconciled, so what is remembered of them is dropped here.
    async fn sweep(self: Arc<Self>) {
        self.synced().await;
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            let existing: HashSet<_> = self.jobs.state().iter().map(|job| JobKey::of(&**job)).collect();
            self.switchboard.retain(|job| existing.contains(job));
            self.creations.retain(|job| existing.contains(job));
            self.line.retain(&self, |job| existing.contains(job));
        }
    }
}

pub fn recorder(client: &Client) -> Recorder {
    Recorder::new(client.clone(), "roundel-operator".into())
}

/// Most of a pod's size is its spec, of which the planner reads a few fields.
fn trim_pod(pod: &mut Pod) {
    pod.spec = pod.spec.take().map(|spec| PodSpec {
        node_name: spec.node_name,
        priority: spec.priority,
        scheduling_gates: spec.scheduling_gates,
        active_deadline_seconds: spec.active_deadline_seconds,
        ..PodSpec::default()
    });
}

fn trim_node(node: &mut Node) {
    node.spec = node.spec.take().map(|spec| NodeSpec { taints: spec.taints, ..NodeSpec::default() });
    (node.status, node.metadata.labels, node.metadata.annotations) = (None, None, None);
}
