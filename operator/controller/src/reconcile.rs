//! Observe, plan, apply. Every step is safe to repeat and safe on a stale cache.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::runtime::controller::{Action, Config, Controller};
use kube::runtime::events::{self, Recorder};
use kube::{Api, Resource};
use roundel_api::{HorovodJob, JOB_LABEL};
use roundel_membership::MembershipKey;
use serde_json::{Value, json};

use crate::cluster::{Cluster, GuardedJob, Triggers, recorder};
use crate::companions::{self, Applied, RENEW_AFTER};
use crate::creation::{self, Creations, REQUESTS_AT_ONCE, RETRY_AFTER};
use crate::pacing::{self, Pacing, Write};
use roundel_planner::JobKey;
use roundel_planner::objects::{self, Companion};
use roundel_planner::schedulers::kueue;
use roundel_planner::{Event, EventType, Observed, Plan, Problem, event, plan};

/// A job whose requests are slow, say for a webhook, holds up only one of these.
const JOBS_AT_ONCE: u16 = 32;
const AFTER_ERROR: Duration = Duration::from_secs(2);

/// What one pass over a job leaves for the next. To lose it costs only some repeated requests.
#[derive(Default)]
pub struct Memory {
    creations: Creations,
    pod_group: Applied,
    network_policy: Applied,
    deleted_workloads: Vec<Companion>,
    pacing: Pacing,
    /// The version of the job that the last write replaced.
    superseded: Option<String>,
}

pub async fn run(cluster: Arc<Cluster>, triggers: Triggers) {
    let on_error = |_, _: &kube::Error, _| Action::requeue(AFTER_ERROR);
    Controller::for_stream(stream::pending(), cluster.jobs.store.clone())
        .reconcile_on(triggers)
        .with_config(Config::default().concurrency(JOBS_AT_ONCE))
        .run(guarded_reconcile, on_error, cluster)
        .for_each(async |_| {})
        .await;
}

async fn guarded_reconcile(guarded: Arc<GuardedJob>, cluster: Arc<Cluster>) -> kube::Result<Action> {
    cluster.synced().await;
    let _timer = cluster.metrics.reconcile_seconds.start_timer();
    let outcome = match &guarded.0 {
        Ok(job) if job.metadata.deletion_timestamp.is_some() => {
            cluster.abandon(&JobKey::of(job));
            Ok(Action::await_change())
        }
        Ok(job) => reconcile(job, &cluster).await,
        Err(invalid) => {
            let note = format!("The operator cannot read this job: {invalid}");
            publish(&cluster.repeats, &*guarded, &event(EventType::Warning, "Unreadable", &note)).await;
            Ok(Action::await_change())
        }
    };
    match outcome {
        // The cache was behind. The change that it lacked brings the job back here.
        Err(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found() => {
            Ok(Action::requeue(AFTER_ERROR))
        }
        Err(error) => {
            cluster.metrics.reconcile_errors.inc();
            tracing::warn!(job = ?JobKey::of(&*guarded), error = creation::describe(&error), "a reconcile failed");
            Err(error)
        }
        done => done,
    }
}

async fn reconcile(job: &HorovodJob, cluster: &Cluster) -> kube::Result<Action> {
    let key = JobKey::of(job);
    let memory = &mut *cluster.memory(&key).lock_owned().await;
    let is_new = job.status.as_ref().is_none_or(|status| status.start_time.is_none());
    if memory.superseded == job.metadata.resource_version {
        return Ok(Action::requeue(AFTER_ERROR));
    }
    if let Some(wait) = memory.pacing.defers(is_new, &mut cluster.last_arrival.lock(), Instant::now()) {
        return Ok(Action::requeue(wait));
    }
    let problems = (memory.creations.refusal(), memory.pod_group.problem.clone());
    let (refusal, group_problem) = problems.clone();
    let mut observed = Observed { refusal, group_problem, ..cluster.observe(&key) };
    let plan =
        cluster.line.plan(cluster, job, &mut observed, |observed| plan(job, observed, &cluster.installation));
    drop(observed);
    if plan.delete_job {
        return delete(job, &key, cluster).await.map(|()| Action::await_change());
    }
    let mut write_in = None;
    match memory.pacing.decide(job.status.as_ref(), &plan.status, !plan.events.is_empty(), Instant::now()) {
        Write::Needless => {}
        Write::Now => store(job, &key, &plan, cluster, memory).await?,
        Write::NewsLater(wait) => write_in = Some(wait),
        Write::DecisionLater(wait) => return Ok(Action::requeue(wait)),
    }
    announce(job, &key, &plan, cluster).await;
    create(job, &key, &plan, cluster, memory).await;
    change_pods(&key, &plan, cluster).await?;
    for workload in plan.dead_workloads.iter().filter(|dead| !memory.deleted_workloads.contains(dead)) {
        companions::delete(&cluster.client, &key, workload).await?;
    }
    memory.deleted_workloads.clone_from(&plan.dead_workloads);
    tokio::time::sleep(pacing::rest(&plan.status)).await;

    let is_refused = memory.pod_group.problem.is_some() || memory.network_policy.problem.is_some();
    let waits = [
        write_in,
        plan.wake_at.map(|wake_at| roundel_rendezvous::now().until(wake_at)),
        (!plan.create.is_empty() || plan.create_service || is_refused).then_some(RETRY_AFTER),
        plan.renew_group.then_some(RENEW_AFTER),
        ((memory.creations.refusal(), memory.pod_group.problem.clone()) != problems)
            .then_some(Duration::ZERO),
    ];
    Ok(waits.into_iter().flatten().min().map_or_else(Action::await_change, Action::requeue))
}

/// The write is checked against the version that was planned on. Nothing takes effect before it,
/// so an epoch is announced once, a failure is counted once, and a pod's name is on record.
async fn store(
    job: &HorovodJob,
    key: &JobKey,
    plan: &Plan,
    cluster: &Cluster,
    memory: &mut Memory,
) -> kube::Result<()> {
    // The exception, since the write forgets its name. Should the write fail, the group is made again.
    if let Some(group) = &plan.spent_group {
        memory.pod_group = Applied::default();
        companions::delete(&cluster.client, key, group).await?;
    }
    let updated = HorovodJob {
        metadata: job.metadata.clone(),
        spec: job.spec.clone(),
        status: Some(plan.status.clone()),
    };
    let jobs = Api::<HorovodJob>::namespaced(cluster.client.clone(), &key.namespace);
    let stored = jobs.replace_status(&key.name, &PostParams::default(), &updated).await;
    // The status cannot say that it was refused, as for its size, and the job would seem to hang.
    if let Err(kube::Error::Api(refusal)) = &stored
        && !(refusal.is_conflict() || refusal.is_not_found())
    {
        let note = format!("The job cannot go on until its status is stored: {}", refusal.message);
        publish(&cluster.repeats, job, &event(EventType::Warning, "StatusRejected", &note)).await;
    }
    let stored = stored?;
    memory.superseded = updated
        .metadata
        .resource_version
        .filter(|old| stored.metadata.resource_version.as_ref() != Some(old));
    Ok(())
}

async fn announce(job: &HorovodJob, key: &JobKey, plan: &Plan, cluster: &Cluster) {
    cluster.line.record(cluster, job, &plan.status);
    let epoch_key =
        MembershipKey::derive(cluster.epoch_secret.as_bytes(), &key.uid, plan.ledger.membership_id());
    cluster.registry.announce(key, plan.ledger.clone(), epoch_key);
    for event in &plan.events {
        // A recorder folds Events of one reason into the first, and each of these has its own note.
        publish(&recorder(&cluster.client), job, event).await;
    }
}

async fn create(job: &HorovodJob, key: &JobKey, plan: &Plan, cluster: &Cluster, memory: &mut Memory) {
    let client = &cluster.client;
    let warn = async |reason, note: String| {
        publish(&cluster.repeats, job, &event(EventType::Warning, reason, &note)).await
    };
    // Peers dial each other by address, so a job trains even if it cannot have its Service.
    if plan.create_service
        && memory.creations.claim(&key.name)
        && let Err(error) = creation::create::<Service>(client, key, &objects::service(job)).await
    {
        warn(
            "ServiceRejected",
            format!("The workers' hostnames will not resolve: {}", creation::describe(&error)),
        )
        .await;
    }
    if memory.network_policy.ensure(client, key, plan.network_policy.as_ref(), false).await
        && let Some(Problem::Rejected(cause)) = &memory.network_policy.problem
    {
        warn(
            "NetworkPolicyRejected",
            format!("The workers may be open to other pods, or closed to each other: {cause}"),
        )
        .await;
    }
    memory.pod_group.ensure(client, key, plan.pod_group.as_ref(), plan.renew_group).await;
    // A pod that came before its group would be placed alone, or refused.
    if let (Ok(blueprint), None) = (&plan.blueprint, &memory.pod_group.problem) {
        memory.creations.create_pods(client, key, &plan.create, blueprint).await;
    }
}

async fn change_pods(key: &JobKey, plan: &Plan, cluster: &Cluster) -> kube::Result<()> {
    patch_pods(cluster, key, &plan.close, &Patch::Merge(kueue::closing())).await?;
    let pods = &Api::<Pod>::namespaced(cluster.client.clone(), &key.namespace);
    each(&plan.delete, async |name| pods.delete(&name, &DeleteParams::default()).await.map(drop)).await?;
    // A deadline that has passed makes the kubelet stop the containers, but keeps the pod and its logs.
    patch_pods(cluster, key, &plan.release, &Patch::Merge(json!({"spec": {"activeDeadlineSeconds": 1}})))
        .await?;
    let no_label = json!({"metadata": {"labels": {JOB_LABEL: null}}});
    patch_pods(cluster, key, &plan.unlabel, &Patch::Merge(no_label)).await?;
    let gates = json!([{"$patch": "delete", "name": objects::GANG_GATE}]);
    patch_pods(cluster, key, &plan.ungate, &Patch::Strategic(json!({"spec": {"schedulingGates": gates}})))
        .await
}

pub async fn patch_pods(
    cluster: &Cluster,
    job: &JobKey,
    names: &[String],
    patch: &Patch<Value>,
) -> kube::Result<()> {
    let pods = &Api::<Pod>::namespaced(cluster.client.clone(), &job.namespace);
    each(names, async |name| pods.patch(&name, &PatchParams::default(), patch).await.map(drop)).await
}

async fn each<Request: Future<Output = kube::Result<()>>>(
    names: &[String],
    request: impl Fn(String) -> Request,
) -> kube::Result<()> {
    stream::iter(names.to_vec()).map(Ok).try_for_each_concurrent(REQUESTS_AT_ONCE, request).await
}

/// Only the version that was planned on, in case its owner has just lengthened its life.
async fn delete(job: &HorovodJob, key: &JobKey, cluster: &Cluster) -> kube::Result<()> {
    let same =
        Preconditions { uid: Some(key.uid.clone()), resource_version: job.metadata.resource_version.clone() };
    let jobs = Api::<HorovodJob>::namespaced(cluster.client.clone(), &key.namespace);
    jobs.delete(&key.name, &DeleteParams::background().preconditions(same)).await.map(drop)
}

pub async fn publish(recorder: &Recorder, job: &(impl Resource<DynamicType = ()> + Sync), event: &Event) {
    let JobKey { namespace, name, .. } = JobKey::of(job);
    tracing::info!(namespace, job = name, reason = event.reason, note = event.note);
    let type_ = match event.type_ {
        EventType::Normal => events::EventType::Normal,
        EventType::Warning => events::EventType::Warning,
    };
    let event = events::Event {
        type_,
        reason: event.reason.clone(),
        note: event.note.clone(),
        action: "Reconcile".into(),
        secondary: None,
    };
    if let Err(error) = recorder.publish(&event, &job.object_ref(&())).await {
        tracing::warn!(namespace, job = name, error = creation::describe(&error), "cannot record an Event");
    }
}
