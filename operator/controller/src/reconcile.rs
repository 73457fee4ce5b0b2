//! Observe, plan, apply. Every step is safe to repeat and safe on a stale cache.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::runtime::controller::{Action, Config, Controller};
use kube::runtime::events::{Event, EventType, Recorder};
use kube::{Api, Resource};
use roundel_api::HorovodJob;
use roundel_rendezvous::{EpochKey, Moment};

use crate::cluster::{Cluster, GuardedJob, JobKey, Watches, recorder};
use crate::creation::{self, RETRY_AFTER};
use crate::objects;
use crate::plan::{Plan, event, plan};

/// A job whose requests are slow, say for a webhook, holds up only one of these.
const JOBS_AT_ONCE: u16 = 32;
const REQUESTS_AT_ONCE: usize = 16;
const AFTER_ERROR: Duration = Duration::from_secs(2);

pub async fn run(cluster: Arc<Cluster>, watches: Watches) {
    let on_error = |_, _: &kube::Error, _| Action::requeue(AFTER_ERROR);
    Controller::for_stream(watches.jobs.map(Ok), cluster.jobs.clone())
        .reconcile_on(watches.triggers)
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
    let mut observed = cluster.observe(&key);
    let plan =
        cluster.line.plan(cluster, job, &mut observed, |observed| plan(job, observed, &cluster.installation));
    if plan.delete_job {
        return delete(job, &key, cluster).await.map(|()| Action::await_change());
    }
    store_and_announce(job, &key, &plan, cluster).await?;
    create(job, &key, &plan, cluster).await;
    end_pods(&key, &plan, cluster).await?;
    ungate(&key, &plan, cluster).await?;

    let creating = !plan.create.is_empty() || plan.create_service;
    let waits = [
        plan.wake_at.map(|wake_at| Moment::now().until(wake_at)),
        creating.then_some(RETRY_AFTER),
        (cluster.creations.refusal(&key) != observed.refusal).then_some(Duration::ZERO),
    ];
    Ok(waits.into_iter().flatten().min().map_or_else(Action::await_change, Action::requeue))
}

/// The write is checked against the version that was planned on. Nothing takes effect before it,
/// so an epoch is announced once, a failure is counted once, and a pod's name is on record.
async fn store_and_announce(
    job: &HorovodJob,
    key: &JobKey,
    plan: &Plan,
    cluster: &Cluster,
) -> kube::Result<()> {
    if job.status.as_ref() != Some(&plan.status) {
        let updated = HorovodJob { status: Some(plan.status.clone()), ..job.clone() };
        let jobs = Api::<HorovodJob>::namespaced(cluster.client.clone(), &key.namespace);
        jobs.replace_status(&key.name, &PostParams::default(), &updated).await?;
    }
    cluster.line.record(cluster, job, &plan.status);
    let epoch_key = EpochKey::derive(cluster.epoch_secret.as_bytes(), &key.uid, plan.ledger.epoch);
    cluster.switchboard.announce(key, plan.ledger.clone(), epoch_key);
    for event in &plan.events {
        // A recorder folds Events of one reason into the first, and each of these has its own note.
        publish(&recorder(&cluster.client), job, event).await;
    }
    Ok(())
}

async fn create(job: &HorovodJob, key: &JobKey, plan: &Plan, cluster: &Cluster) {
    // Peers dial each other by address, so a job trains even if it cannot have its Service.
    if plan.create_service
        && cluster.creations.claim(key, &key.name)
        && let Err(error) = creation::create::<Service>(&cluster.client, key, &objects::service(job)).await
    {
        let note = format!("The workers' hostnames will not resolve: {}", creation::describe(&error));
        publish(&cluster.repeats, job, &event(EventType::Warning, "ServiceRejected", &note)).await;
    }
    if let Ok(blueprint) = &plan.blueprint {
        let names: Vec<_> = plan.create.iter().map(|worker| worker.name.as_str()).collect();
        cluster
            .creations
            .create_pods(&cluster.client, key, &names, |index| blueprint.pod(&plan.create[index]))
            .await;
    }
}

async fn end_pods(key: &JobKey, plan: &Plan, cluster: &Cluster) -> kube::Result<()> {
    let pods = &Api::<Pod>::namespaced(cluster.client.clone(), &key.namespace);
    let delete = |name: String| async move { pods.delete(&name, &DeleteParams::default()).await.map(drop) };
    stream::iter(plan.delete.clone()).map(Ok).try_for_each_concurrent(REQUESTS_AT_ONCE, delete).await?;
    // A deadline that has passed makes the kubelet stop the containers, but keeps the pod and its logs.
    let expired = &Patch::Merge(serde_json::json!({"spec": {"activeDeadlineSeconds": 1}}));
    let release =
        |name: String| async move { pods.patch(&name, &PatchParams::default(), expired).await.map(drop) };
    stream::iter(plan.release.clone()).map(Ok).try_for_each_concurrent(REQUESTS_AT_ONCE, release).await
}

async fn ungate(key: &JobKey, plan: &Plan, cluster: &Cluster) -> kube::Result<()> {
    let pods = &Api::<Pod>::namespaced(cluster.client.clone(), &key.namespace);
    let gates = serde_json::json!([{"$patch": "delete", "name": objects::GANG_GATE}]);
    let opened = &Patch::Strategic(serde_json::json!({"spec": {"schedulingGates": gates}}));
    let open =
        |name: String| async move { pods.patch(&name, &PatchParams::default(), opened).await.map(drop) };
    stream::iter(plan.ungate.clone()).map(Ok).try_for_each_concurrent(REQUESTS_AT_ONCE, open).await
}

/// Only the version that was planned on, in case its owner has just lengthened its life.
async fn delete(job: &HorovodJob, key: &JobKey, cluster: &Cluster) -> kube::Result<()> {
    let same =
        Preconditions { uid: Some(key.uid.clone()), resource_version: job.metadata.resource_version.clone() };
    let jobs = Api::<HorovodJob>::namespaced(cluster.client.clone(), &key.namespace);
    jobs.delete(&key.name, &DeleteParams::background().preconditions(same)).await.map(drop)
}

async fn publish(recorder: &Recorder, job: &(impl Resource<DynamicType = ()> + Sync), event: &Event) {
    let JobKey { namespace, name, .. } = JobKey::of(job);
    tracing::info!(namespace, job = name, reason = event.reason, note = event.note);
    if let Err(error) = recorder.publish(event, &job.object_ref(&())).await {
        tracing::warn!(namespace, job = name, error = creation::describe(&error), "cannot record an Event");
    }
}
