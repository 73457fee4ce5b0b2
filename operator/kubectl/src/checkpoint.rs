//! `kubectl horovod checkpoint`: has rank 0 save its next commit, and waits until the status shows that.

use std::process::Stdio;
use std::time::{Duration, Instant};

use clap::Args;
use kube::ResourceExt;
use roundel_api::{CheckpointStatus, HorovodJob, Phase};

use crate::cluster::{Cluster, Connection};
use crate::error::{Result, refuse};
use crate::{rank_zero, status, terminal};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Between requests to a new rank 0, which takes none until its script has entered `elastic.run`.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Checkpoint {
    /// The job's name
    job: String,
    /// How long to wait for the checkpoint
    #[arg(long, default_value_t = 600, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..=86_400))]
    timeout: u64,
}

impl Checkpoint {
    pub async fn execute(self, connection: &Connection) -> Result<()> {
        let cluster = connection.open().await?;
        let job = cluster.job(&self.job).await?;
        let name = job.name_any();
        if job.spec.checkpoint.is_none() {
            refuse!("{name} has no spec.checkpoint, which says where to save.");
        }
        let mut request = Request::send(connection, &cluster, &job).await?;

        let deadline = Instant::now() + Duration::from_secs(self.timeout);
        while Instant::now() < deadline {
            tokio::time::sleep(POLL_INTERVAL).await;
            let job = cluster.job(&self.job).await?;
            let Some(status) = &job.status else { continue };
            match &status.checkpoint {
                Some(CheckpointStatus { step: Some(step), location, .. }) if *step >= request.step => {
                    return terminal::print(&terminal::inert(&format!("Saved step {step} in {location}.\n")));
                }
                Some(CheckpointStatus { problem: Some(problem), .. }) => {
                    refuse!("{name} has not saved: {problem}")
                }
                _ if matches!(status.phase, Phase::Complete | Phase::Failed) => {
                    let (phase, message) = status::headline(&job);
                    refuse!("{name} has not saved step {}, and is {phase}: {message}", request.step);
                }
                // Only the process that took the request knows of it, and that may be rank 0 no more.
                _ if membership_number(&job) != request.membership_number => {
                    match Request::send(connection, &cluster, &job).await {
                        Ok(repeated) => request = repeated,
                        Err(_) => tokio::time::sleep(RETRY_INTERVAL).await,
                    }
                }
                _ => {}
            }
        }
        refuse!(
            "{name} has not saved step {} in {} s. It may commit rarely, or hang: see `kubectl horovod status`.",
            request.step,
            self.timeout
        )
    }
}

/// A request that rank 0 has taken.
struct Request {
    /// The step that it had reached.
    step: u64,
    membership_number: Option<u32>,
}

impl Request {
    async fn send(connection: &Connection, cluster: &Cluster, job: &HorovodJob) -> Result<Self> {
        let mut agent = rank_zero::agent_command(connection, cluster, job, "checkpoint", "can save").await?;
        let ending = match agent.stdin(Stdio::null()).output() {
            Ok(ending) => ending,
            Err(error) => refuse!("cannot run kubectl: {error}"),
        };
        let step = match String::from_utf8_lossy(&ending.stdout).trim().parse() {
            Ok(step) if ending.status.success() => step,
            _ => refuse!("cannot ask for a checkpoint: {}", String::from_utf8_lossy(&ending.stderr).trim()),
        };
        terminal::say(&format!("{} is at step {step}, and saves its next commit.", job.name_any()));
        Ok(Self { step, membership_number: membership_number(job) })
    }
}

fn membership_number(job: &HorovodJob) -> Option<u32> {
    Some(job.status.as_ref()?.membership.as_ref()?.number)
}
