//! `status`: a job's state on one screen.

use std::collections::BTreeMap;

use clap::Args;
use k8s_openapi::api::core::v1::{Event, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ListParams;
use roundel_api::{CheckpointStatus, HorovodJob, HorovodJobStatus, Phase, Progress};

use crate::cluster::{Cluster, ask};
use crate::error::Result;
use crate::{members, terminal};

#[derive(Args)]
pub struct Status {
    /// The job's name
    job: String,
}

impl Status {
    pub async fn execute(&self, cluster: &Cluster) -> Result<()> {
        let job = cluster.job(&self.job).await?;
        let pods = cluster.pods(&job).await?;
        let warning = pod_warning(cluster, &pods).await;
        terminal::print(&terminal::inert(&render(&job, &pods, warning, Timestamp::now())))
    }
}

/// Some delays, such as a volume that will not mount, show only in a pod's Events.
async fn pod_warning(cluster: &Cluster, pods: &[Pod]) -> Option<String> {
    let pod = pods.iter().find(|pod| phase(pod) == "Pending" && node(pod).is_some())?;
    let filter = ListParams::default().fields(&format!("type=Warning,involvedObject.uid={}", pod.uid()?));
    let events = ask("list Events".into(), cluster.api::<Event>().list(&filter)).await.ok()?;
    let warnings = events.into_iter().filter(|event| event.reason.as_deref() != Some("FailedScheduling"));
    let newest = warnings.max_by_key(|event| event.last_timestamp.as_ref().map(|time| time.0))?;
    Some(format!("{}: {}", pod.name_any(), newest.message?))
}

/// The phase, with the reason if the job waits or has failed, and the message.
pub fn headline(job: &HorovodJob) -> (String, &str) {
    let Some(status) = job.status.as_ref().filter(|status| status.observed_generation > 0) else {
        return (
            "Pending".into(),
            "The operator has not seen the job yet. If this lasts, check that it runs.",
        );
    };
    let problem = status.conditions.iter().find(|each| each.type_ == "Ready" && each.status != "True");
    let reason = problem.map(|ready| format!(" ({})", ready.reason)).unwrap_or_default();
    (format!("{:?}{reason}", status.phase), &status.message)
}

fn render(job: &HorovodJob, pods: &[Pod], warning: Option<String>, now: Timestamp) -> String {
    let status = job.status.clone().unwrap_or_default();
    let (phase, message) = headline(job);
    let end = status.completion_time.as_ref().map_or(now, |time| time.0);
    let restarts = format!(
        "{}, with {} of {} retries used",
        status.restarts,
        status.failures.min(job.spec.backoff_limit),
        job.spec.backoff_limit
    );
    let facts = [
        ("Job", Some(format!("{}/{}", job.namespace().unwrap_or_default(), job.name_any()))),
        ("Phase", Some(phase)),
        ("Message", Some(message.into())),
        ("Warning", warning),
        ("Workers", workers(job, &status)),
        ("Duration", status.start_time.as_ref().map(|start| span(start.0, end))),
        ("Restarts", Some(restarts)),
        ("Progress", status.progress.as_ref().and_then(|progress| describe_progress(progress, status.phase))),
        ("Checkpoint", status.checkpoint.as_ref().map(|last| checkpoint(last, now))),
        ("Result", status.termination_message.clone()),
    ];
    let facts = facts.into_iter().filter_map(|(name, value)| {
        Some(format!("{:12}{}\n", format!("{name}:"), value?.trim_end().replace('\n', "\n            ")))
    });
    let incidents = status.incidents.iter().map(|incident| {
        let last_line = incident.last_lines.lines().last().map(|line| format!(" Its last line: {line}"));
        let message = format!("{}{}", incident.message, last_line.unwrap_or_default());
        [span(incident.time.0, now), format!("{:?}", incident.reason), message]
    });
    facts.collect::<String>()
        + &table(["RANK", "POD", "NODE", "STATE"], worker_rows(&status, pods))
        + &table(["AGE", "INCIDENT", "MESSAGE"], incidents.collect())
}

fn workers(job: &HorovodJob, status: &HorovodJobStatus) -> Option<String> {
    let fixed = status.conditions.iter().find(|each| each.type_ == "Elastic" && each.status != "True");
    let elastic = match (job.spec.min_replicas, job.spec.max_replicas) {
        (None, _) => String::new(),
        (Some(min), None) => format!(", elastic from {min}"),
        (Some(min), Some(max)) => format!(", elastic from {min} to {max}"),
    };
    let caveat = fixed.map(|condition| format!("\n{}", condition.message)).unwrap_or_default();
    (!status.workers.is_empty() && !status.phase.is_final())
        .then(|| format!("{} ready{elastic}{caveat}", status.workers))
}

fn describe_progress(progress: &Progress, phase: Phase) -> Option<String> {
    let Progress { step, steps_per_second, steps_lost, resizes, goodput, .. } = progress;
    let rate =
        if phase == Phase::Running { format!(" at {steps_per_second:.2} steps/s") } else { String::new() };
    let goodput = goodput * 100.0;
    (*step > 0).then(|| {
        format!("step {step}{rate}, goodput {goodput:.0}%, steps lost {steps_lost}, resizes {resizes}")
    })
}

fn checkpoint(last: &CheckpointStatus, now: Timestamp) -> String {
    let saved = match (last.step, &last.time) {
        (Some(step), Some(time)) => format!("step {step}, {} ago,", span(time.0, now)),
        _ => "none yet".into(),
    };
    format!("{saved} in {}\n{}", last.location, last.problem.as_deref().unwrap_or_default())
}

/// The members by rank, and then the other pods.
fn worker_rows(status: &HorovodJobStatus, pods: &[Pod]) -> Vec<[String; 4]> {
    let mut others: BTreeMap<_, _> = pods.iter().map(|pod| (pod.name_any(), pod)).collect();
    let mut rows = Vec::new();
    let members = members::of(status);
    for member in members.iter() {
        let ranks = member.ranks();
        let ranks = if ranks.len() > 1 {
            format!("{}-{}", ranks.start, ranks.end - 1)
        } else {
            ranks.start.to_string()
        };
        let state = others.remove(&member.pod).map_or_else(|| "Deleted".into(), state);
        rows.push([ranks, member.pod.clone(), member.node.as_deref().unwrap_or("-").into(), state]);
    }
    for (name, pod) in others {
        let role = match &status.membership {
            Some(membership) if membership.joining.contains(&name) => "joining",
            Some(membership) if membership.leaving.contains(&name) => "leaving",
            _ => "-",
        };
        rows.push([role.into(), name, node(pod).unwrap_or("-").into(), state(pod)]);
    }
    rows
}

pub fn phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending")
}

fn node(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

/// One word, as in `kubectl get pods`.
fn state(pod: &Pod) -> String {
    if pod.metadata.deletion_timestamp.is_some() {
        return "Terminating".into();
    }
    let status = pod.status.clone().unwrap_or_default();
    let unplaced = status.conditions.into_iter().flatten().find(|each| each.type_ == "PodScheduled");
    let containers =
        [status.init_container_statuses, status.container_statuses].into_iter().flatten().flatten();
    let problem = containers.filter_map(|container| container.state).find_map(|state| {
        let failure = state.terminated.filter(|end| end.exit_code != 0).and_then(|end| end.reason);
        failure.or(state.waiting.and_then(|waiting| waiting.reason))
    });
    status.reason.or(problem).or(unplaced.and_then(|each| each.reason)).unwrap_or_else(|| phase(pod).into())
}

fn span(from: Timestamp, to: Timestamp) -> String {
    match (to.as_second() - from.as_second()).max(0) {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h{}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

fn table<const COLUMNS: usize>(heads: [&str; COLUMNS], mut rows: Vec<[String; COLUMNS]>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    rows.insert(0, heads.map(String::from));
    let widths: [_; COLUMNS] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; COLUMNS]| {
        let cells =
            row.iter().zip(widths).map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.len() + 3));
        format!("\n{}", cells.collect::<String>().trim_end())
    };
    rows.iter().map(line).collect::<String>() + "\n"
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn shown(status: Value, pods: Value) -> String {
        let spec = json!({"minReplicas": 1, "maxReplicas": 4, "template": {}});
        let job = json!({"metadata": {"name": "net", "namespace": "ml"}, "spec": spec, "status": status});
        let pods: Vec<Pod> = from_value(pods).unwrap();
        render(&from_value(job).unwrap(), &pods, None, "2030-01-01T13:05:00Z".parse().unwrap())
    }

    #[test]
    fn a_training_job_shows_its_ranks_in_the_order_of_its_members() {
        let member = |pod, node, rank| json!({"pod": pod, "node": node, "address": "192.0.2.1", "port": 1, "firstRank": rank, "slots": 2});
        let pod = |name, status| json!({"metadata": {"name": name}, "status": status});
        let unplaced = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
        let status = json!({
            "observedGeneration": 1, "phase": "Running", "message": "Training.", "workers": "2/3", "failures": 1,
            "startTime": "2030-01-01T12:00:00Z",
            "progress": {"step": 900, "stepsPerSecond": 2.5, "stepsLost": 7, "resizes": 1, "goodput": 0.971,
                "elapsedSeconds": 1},
            "checkpoint": {"location": "s3://runs/net", "step": 800, "time": "2030-01-01T13:04:20.000000Z"},
            "incidents": [{"time": "2030-01-01T13:02:30Z", "reason": "WorkerFailed", "pod": "net-0",
                "message": "Rank 0 exited with code 1.", "lastLines": "Traceback\nValueError"}],
            "membership": {"number": 2, "ranks": 4, "members": [member("net-2", "b", 0), member("net-1", "a", 2)]},
        });
        let pods = json!([
            pod("net-0", json!({"conditions": [unplaced]})),
            pod("net-2", json!({"phase": "Running"}))
        ]);
        let expected = "\
Job:        ml/net
Phase:      Running
Message:    Training.
Workers:    2/3 ready, elastic from 1 to 4
Duration:   1h5m
Restarts:   0, with 1 of 6 retries used
Progress:   step 900 at 2.50 steps/s, goodput 97%, steps lost 7, resizes 1
Checkpoint: step 800, 40s ago, in s3://runs/net

RANK   POD     NODE   STATE
0-1    net-2   b      Running
2-3    net-1   a      Deleted
-      net-0   -      Unschedulable

AGE     INCIDENT       MESSAGE
2m30s   WorkerFailed   Rank 0 exited with code 1. Its last line: ValueError
";
        assert_eq!(shown(status, pods), expected);
    }

    #[test]
    fn a_job_that_no_operator_has_seen_says_so() {
        assert!(
            shown(json!({"observedGeneration": -1}), json!([])).contains("The operator has not seen the job")
        );
    }
}
