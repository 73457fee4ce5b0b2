//! `kubectl horovod checkpoint`: has rank 0 save its next commit, and waits until the status shows that.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use clap::Args;
use kube::ResourceExt;
use roundel_api::{CheckpointStatus, Phase};

use crate::cluster::Connection;
use crate::error::{Result, refuse};
use crate::{rank_zero, status, terminal};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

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
        let reached =
            request(rank_zero::agent_command(connection, &cluster, &job, "checkpoint", "can save").await?)?;
        terminal::say(&format!("{name} is at step {reached}, and saves its next commit."));

        let deadline = Instant::now() + Duration::from_secs(self.timeout);
        while Instant::now() < deadline {
            tokio::time::sleep(POLL_INTERVAL).await;
            let job = cluster.job(&self.job).await?;
            let Some(status) = &job.status else { continue };
            match &status.checkpoint {
                Some(CheckpointStatus { step: Some(step), location, .. }) if *step >= reached => {
                    return terminal::print(&terminal::inert(&format!("Saved step {step} in {location}.\n")));
                }
                Some(CheckpointStatus { problem: Some(problem), .. }) => {
                    refuse!("{name} has not saved: {problem}")
                }
                _ if matches!(status.phase, Phase::Complete | Phase::Failed) => {
                    let (phase, message) = status::headline(&job);
                    refuse!("{name} has not saved step {reached}, and is {phase}: {message}");
                }
                _ => {}
            }
        }
        refuse!(
            "{name} has not saved step {reached} in {} s. It may commit rarely, or hang: see `kubectl horovod status`.",
            self.timeout
        )
    }
}

/// Returns the step that rank 0 has reached.
fn request(mut agent: Command) -> Result<u64> {
    let ending = match agent.stdin(Stdio::null()).output() {
        Ok(ending) => ending,
        Err(error) => refuse!("cannot run kubectl: {error}"),
    };
    match String::from_utf8_lossy(&ending.stdout).trim().parse() {
        Ok(step) if ending.status.success() => Ok(step),
        _ => refuse!("cannot ask for a checkpoint: {}", String::from_utf8_lossy(&ending.stderr).trim()),
    }
}
