//! One pass over a job: observe, decide, store, act. Every step is safe to repeat, and safe on a stale cache.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use kube::runtime::controller::{Action, Config, Controller};
use roundel_api::HorovodJob;
use roundel_planner::{Change, EventReason, JobKey, State};

use crate::api_error;
use crate::cluster::Cluster;
use crate::pass::Pass;
use crate::rate_limit::{self, Write};
use crate::requests;
use crate::triggers::{GuardedJob, Triggers};

/// A job whose requests are slow, say for a webhook, holds up only one of these.
const MAX_CONCURRENT_JOBS: u16 = 32;
const ERROR_RETRY_INTERVAL: Duration = Duration::from_secs(2);

pub async fn run(cluster: Arc<Cluster>, triggers: Triggers) {
    let on_error = |_, _: &kube::Error, _| Action::requeue(ERROR_RETRY_INTERVAL);
    Controller::for_stream(stream::pending(), cluster.jobs.store.clone())
        .reconcile_on(triggers)
        .with_config(Config::default().concurrency(MAX_CONCURRENT_JOBS))
        .run(on_trigger, on_error, cluster)
        .for_each(async |_| {})
        .await;
}

/// Nothing takes effect before the new state is stored, and that write is checked against the version
/// that was decided on. So a membership is announced once, a failure is counted once, and a pod's name
/// is on record before the pod exists.
async fn reconcile(job: &HorovodJob, stored: &State, cluster: &Cluster) -> kube::Result<Action> {
    let mut pass = Pass::begin(job, cluster).await;
    if pass.is_on_stale_job() {
        return Ok(Action::requeue(ERROR_RETRY_INTERVAL));
    }
    if let Some(delay) = pass.batch_delay() {
        return Ok(Action::requeue(delay));
    }

    let (state, actions) = cluster.gang_queue.decide(job, stored, pass.observe(), &cluster.installation);
    if actions.delete_job {
        requests::delete_job(&cluster.client, job).await?;
        return Ok(Action::await_change());
    }

    let change = match state.change_from(stored, job) {
        // An Event tells of a change, so that must be stored first or the Event would be repeated.
        Change::Observations if !actions.events.is_empty() => Change::Decisions,
        change => change,
    };
    let mut write_after = None;
    match pass.carried.rate_limit.schedule(change, state.pod_count(), Instant::now()) {
        Write::Needless => {}
        Write::Now => pass.store(&state, &actions).await?,
        Write::ObservationsAfter(delay) => write_after = Some(delay),
        Write::DecisionsAfter(delay) => return Ok(Action::requeue(delay)),
    }

    cluster.gang_queue.record(job, stored, &state);
    pass.announce(&state, &actions).await;
    pass.create_objects(&actions).await;
    pass.change_pods(&actions).await?;
    tokio::time::sleep(rate_limit::rest(state.pod_count())).await;

    let next_pass = pass.next_pass_after(&actions).into_iter().chain(write_after).min();
    Ok(next_pass.map_or_else(Action::await_change, Action::requeue))
}

async fn on_trigger(guarded: Arc<GuardedJob>, cluster: Arc<Cluster>) -> kube::Result<Action> {
    cluster.synced().await;
    let _timer = cluster.metrics.reconcile_seconds.start_timer();
    let job = match &guarded.0 {
        Ok(job) => job,
        Err(invalid) => return Ok(report_unreadable(&guarded, invalid.to_string(), &cluster).await),
    };
    if job.metadata.deletion_timestamp.is_some() {
        cluster.abandon(&JobKey::of(job));
        return Ok(Action::await_change());
    }
    let stored = match State::load(job) {
        Ok(stored) => stored,
        Err(error) => return Ok(report_unreadable(&guarded, error.to_string(), &cluster).await),
    };
    match reconcile(job, &stored, &cluster).await {
        Err(error) if api_error::is_stale(&error) => Ok(Action::requeue(ERROR_RETRY_INTERVAL)),
        Err(error) => {
            cluster.metrics.reconcile_errors.inc();
            tracing::warn!(job = ?JobKey::of(job), error = api_error::describe(&error), "a reconcile failed");
            Err(error)
        }
        done => done,
    }
}

/// Such a job is left as it is, and its workers train on.
async fn report_unreadable(job: &GuardedJob, cause: String, cluster: &Cluster) -> Action {
    let note = format!("The operator cannot read this job: {cause}");
    cluster.events.publish_recurring(job, EventReason::Unreadable, &note).await;
    Action::await_change()
}
