//! Prometheus metrics. Their names and labels are public.

use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, Result,
    TextEncoder,
};

use crate::cluster::{Cluster, JobKey};

pub struct Metrics {
    pub reconcile_seconds: Histogram,
    pub reconcile_errors: IntCounter,
    pub refusals: IntCounter,
}

impl Metrics {
    pub fn new() -> Result<Self> {
        Ok(Self {
            reconcile_seconds: Histogram::with_opts(HistogramOpts::new(
                "roundel_reconcile_duration_seconds",
                "Time taken to reconcile a job.",
            ))?,
            reconcile_errors: IntCounter::new(
                "roundel_reconcile_errors_total",
                "Reconciles that failed and were retried.",
            )?,
            refusals: IntCounter::new(
                "roundel_rendezvous_refusals_total",
                "Agents that the rendezvous turned away.",
            )?,
        })
    }
}

/// Jobs' figures are read from their statuses at each scrape, so they survive a restart of the
/// operator and vanish with the job.
pub fn render(cluster: &Cluster) -> Result<String> {
    // Prometheus keeps the label `job` for itself.
    let labels = ["namespace", "horovodjob"];
    let phase = IntGaugeVec::new(
        Opts::new("roundel_job_phase", "1 for the job's current phase."),
        &[labels[0], labels[1], "phase"],
    )?;
    let wanted =
        IntGaugeVec::new(Opts::new("roundel_job_workers_wanted", "Workers that the job wants."), &labels)?;
    let ready = IntGaugeVec::new(
        Opts::new("roundel_job_workers_ready", "Workers that train, or are ready to."),
        &labels,
    )?;
    let restarts = IntCounterVec::new(
        Opts::new("roundel_job_restarts_total", "Restarts of the job's processes."),
        &labels,
    )?;
    let failures = IntCounterVec::new(
        Opts::new("roundel_job_failures_total", "Failures of the job's program."),
        &labels,
    )?;
    let connections = IntGauge::new("roundel_rendezvous_connections", "Agents connected to the rendezvous.")?;

    connections.set(cluster.switchboard.connections() as i64);
    for job in cluster.jobs.state().iter().filter_map(|guarded| guarded.0.as_ref().ok()) {
        let (JobKey { namespace, name, .. }, Some(status)) = (JobKey::of(job), &job.status) else { continue };
        phase.with_label_values(&[&namespace, &name, &format!("{:?}", status.phase)]).set(1);
        let values = [&namespace, &name];
        wanted.with_label_values(&values).set(job.spec.wanted_workers().into());
        ready.with_label_values(&values).set(status.ready_replicas.into());
        restarts.with_label_values(&values).inc_by(status.restarts.into());
        failures.with_label_values(&values).inc_by(status.failures.into());
    }

    let Metrics { reconcile_seconds, reconcile_errors, refusals } = &cluster.metrics;
    let collectors: [Box<dyn Collector>; 9] = [
        Box::new(phase),
        Box::new(wanted),
        Box::new(ready),
        Box::new(restarts),
        Box::new(failures),
        Box::new(connections),
        Box::new(reconcile_seconds.clone()),
        Box::new(reconcile_errors.clone()),
        Box::new(refusals.clone()),
    ];
    let registry = Registry::new();
    collectors.into_iter().try_for_each(|collector| registry.register(collector))?;
    TextEncoder::new().encode_to_string(&registry.gather())
}
