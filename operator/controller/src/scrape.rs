//! Answers Prometheus with the metrics of jobs, of their ranks and of the operator. Their names and
//! labels are public.

use prometheus::core::Collector;
use prometheus::{CounterVec, GaugeVec, IntGauge, IntGaugeVec, Opts, Registry, Result, TextEncoder};
use roundel_api::{HoldupReason, HorovodJob, HorovodJobStatus, Phase};
use roundel_membership::{Counters, Diagnosis, WorkerId};
use roundel_planner::JobKey;

use crate::cluster::Cluster;
use crate::leadership::Leader;
use crate::metrics::Metrics;

/// A job's metric: its name, its help and how to read it. A name in `_total` is a counter.
type JobMetric = (&'static str, &'static str, fn(&HorovodJob, &HorovodJobStatus) -> Option<f64>);

const JOB_METRICS: [JobMetric; 15] = [
    ("workers_wanted", "Workers that the job wants.", |job, _| Some(job.spec.desired_workers().into())),
    ("workers_ready", "Workers that train, or are ready to.", |_, status| Some(status.ready_replicas.into())),
    ("restarts_total", "Restarts of the job's processes.", |_, status| Some(status.restarts.into())),
    ("failures_total", "Failures of the job's program.", |_, status| {
        Some(f64::from(status.failures) + f64::from(status.expired_failures.unwrap_or(0)))
    }),
    ("stalled", "1 while ranks have not submitted a collective that is overdue.", |_, status| {
        Some(is_held_up(status, HoldupReason::RanksMissing))
    }),
    ("straggling", "1 while ranks keep the others waiting over many steps.", |_, status| {
        Some(is_held_up(status, HoldupReason::RanksSlow))
    }),
    ("step", "Training steps that led to the present state.", |_, status| {
        Some(status.progress.as_ref()?.step as f64)
    }),
    ("steps_per_second", "The recent rate of steps.", |_, status| {
        Some(status.progress.as_ref()?.steps_per_second)
    }),
    ("steps_lost_total", "Steps undone by faults.", |_, status| {
        Some(status.progress.as_ref()?.steps_lost as f64)
    }),
    ("resizes_total", "Changes of the number of ranks.", |_, status| {
        Some(status.progress.as_ref()?.resizes.into())
    }),
    ("last_recovery_seconds", "From the last fault to the next step.", |_, status| {
        status.progress.as_ref()?.last_recovery_seconds
    }),
    ("goodput_ratio", "The share of time spent on steps that were kept.", |_, status| {
        Some(status.progress.as_ref()?.goodput)
    }),
    ("checkpoint_failing", "1 while the last use of the checkpoints' store has failed.", |_, status| {
        Some(u8::from(status.checkpoint.as_ref()?.problem.is_some()).into())
    }),
    ("checkpoint_step", "The step of the last checkpoint.", |_, status| {
        Some(status.checkpoint.as_ref()?.step? as f64)
    }),
    ("checkpoint_timestamp_seconds", "When the last checkpoint was complete.", |_, status| {
        Some(status.checkpoint.as_ref()?.time.as_ref()?.0.as_second() as f64)
    }),
];

fn is_held_up(status: &HorovodJobStatus, reason: HoldupReason) -> f64 {
    u8::from(status.holdup.as_ref().is_some_and(|holdup| holdup.reason == reason)).into()
}

type RankMetric = (&'static str, &'static str, fn(&Counters) -> f64);

const RANK_METRICS: [RankMetric; 4] = [
    ("collectives_total", "Collectives that the rank has finished.", |rank| rank.collectives as f64),
    ("collective_bytes_total", "The size of the rank's inputs to them.", |rank| rank.bytes as f64),
    ("collective_seconds_total", "The sum of their times from submission to end.", |rank| {
        rank.latency_nanoseconds as f64 / 1e9
    }),
    ("wait_seconds_total", "Time in which the rank waited for others to submit.", |rank| {
        rank.wait_nanoseconds as f64 / 1e9
    }),
];

/// What rank 0 last reported. A job gets no more series than it has ranks, whatever it says.
fn counters_by_rank(cluster: &Cluster, key: &JobKey, status: &HorovodJobStatus) -> Option<Vec<Counters>> {
    let membership = status.membership.as_ref().filter(|_| status.phase == Phase::Running)?;
    let last_report = cluster.registry.last_report(key, |_| true);
    let rank_0 =
        last_report.get(&WorkerId(membership.members.first()?.pod.clone()))?.report.processes.first()?;
    let diagnosis =
        rank_0.diagnosis.as_ref().filter(|diagnosis| diagnosis.membership_id.0 == membership.number)?;
    let ranks = membership.ranks as usize;
    Some(diagnosis.counters.iter().take(Diagnosis::MAX_COUNTERS.min(ranks)).copied().collect())
}

/// Jobs' metrics are read from their statuses at each scrape, so they survive a restart of the
/// operator and vanish with the job.
pub fn render(cluster: &Cluster) -> Result<String> {
    let registry = Registry::new();
    let cached = cluster.jobs.store.state();
    let jobs = cached.iter().filter_map(|guarded| guarded.0.as_ref().ok());
    let jobs: Vec<_> = jobs.filter_map(|job| Some((JobKey::of(job), job, job.status.as_ref()?))).collect();
    // Prometheus keeps the label `job` for itself.
    let labels = ["namespace", "horovodjob"];
    for (name, help, read) in JOB_METRICS {
        let options = Opts::new(format!("roundel_job_{name}"), help);
        let values = jobs
            .iter()
            .filter_map(|(key, job, status)| Some(([&key.namespace, &key.name], read(job, status)?)));
        if name.ends_with("_total") {
            let counter = CounterVec::new(options, &labels)?;
            for (job, value) in values {
                counter.with_label_values(&job).inc_by(value);
            }
            registry.register(Box::new(counter))?;
        } else {
            let gauge = GaugeVec::new(options, &labels)?;
            for (job, value) in values {
                gauge.with_label_values(&job).set(value);
            }
            registry.register(Box::new(gauge))?;
        }
    }
    let ranked: Vec<_> = jobs
        .iter()
        .filter_map(|(key, _, status)| Some((key, counters_by_rank(cluster, key, status)?)))
        .collect();
    for (name, help, read) in RANK_METRICS {
        let counter = CounterVec::new(
            Opts::new(format!("roundel_rank_{name}"), help),
            &[labels[0], labels[1], "rank"],
        )?;
        for (key, ranks) in &ranked {
            for (rank, counters) in ranks.iter().enumerate() {
                counter
                    .with_label_values(&[&key.namespace, &key.name, &rank.to_string()])
                    .inc_by(read(counters));
            }
        }
        registry.register(Box::new(counter))?;
    }
    let phase = IntGaugeVec::new(
        Opts::new("roundel_job_phase", "1 for the job's current phase."),
        &[labels[0], labels[1], "phase"],
    )?;
    for (key, _, status) in &jobs {
        phase.with_label_values(&[&key.namespace, &key.name, &format!("{:?}", status.phase)]).set(1);
    }
    let connections = IntGauge::new("roundel_rendezvous_connections", "Agents connected to the rendezvous.")?;
    connections.set(cluster.registry.connections() as i64);
    let leader = IntGauge::new("roundel_leader", "1 on the replica that leads, and 0 on the others.")?;
    leader.set((*cluster.leader.borrow() == Leader::ThisReplica).into());

    let Metrics { reconcile_seconds, reconcile_errors, refusals, shed } = &cluster.metrics;
    let collectors: [Box<dyn Collector>; 7] = [
        Box::new(leader),
        Box::new(shed.clone()),
        Box::new(phase),
        Box::new(connections),
        Box::new(reconcile_seconds.clone()),
        Box::new(reconcile_errors.clone()),
        Box::new(refusals.clone()),
    ];
    collectors.into_iter().try_for_each(|collector| registry.register(collector))?;
    TextEncoder::new().encode_to_string(&registry.gather())
}
