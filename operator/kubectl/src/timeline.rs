//! `kubectl horovod timeline`: has the agent in rank 0's pod record a trace, through `kubectl exec`.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use clap::Args;
use serde::Deserialize;

use crate::cluster::Connection;
use crate::error::{Result, refuse};
use crate::{rank_zero, terminal};

#[derive(Args)]
pub struct Timeline {
    /// The job's name
    job: String,
    /// How long to record
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=600))]
    seconds: u32,
    /// The file to write [default: JOB-timeline.json]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Event {
    ph: char,
}

impl Timeline {
    pub async fn execute(self, connection: &Connection) -> Result<()> {
        let cluster = connection.open().await?;
        let job = cluster.job(&self.job).await?;
        let mut recorder =
            rank_zero::agent_command(connection, &cluster, &job, "timeline", "has a timeline").await?;
        recorder.arg(format!("--seconds={}", self.seconds));
        let name = self.job.rsplit('/').next().unwrap_or_default();
        let output = self.output.unwrap_or_else(|| format!("{name}-timeline.json").into());
        if output.exists() && !output.is_file() {
            refuse!("cannot write {output:?}: it is not a plain file.");
        }
        // An older trace stays until the new one is whole.
        let partial = output.with_added_extension("partial");
        let outcome =
            record(&mut recorder, &partial).and_then(|is_empty| match fs::rename(&partial, &output) {
                Ok(()) => Ok(is_empty),
                Err(error) => refuse!("cannot write {output:?}: {error}"),
            });
        let _ = fs::remove_file(&partial);
        if outcome? {
            terminal::say(
                "No collective ended in that time. `kubectl horovod status` names ranks that hang.",
            );
        }
        terminal::say(&format!("Wrote {}. Open it at https://ui.perfetto.dev.", output.display()));
        Ok(())
    }
}

/// Returns whether the trace holds no collective.
fn record(recorder: &mut Command, path: &Path) -> Result<bool> {
    let file = match File::create(path) {
        Ok(file) => file,
        Err(error) => refuse!("cannot write {path:?}: {error}"),
    };
    let ending = match recorder.stdin(Stdio::null()).stdout(file).output() {
        Ok(ending) => ending,
        Err(error) => refuse!("cannot run kubectl: {error}"),
    };
    let complaint = String::from_utf8_lossy(&ending.stderr);
    if !ending.status.success() {
        refuse!("cannot record a timeline: {}", complaint.trim());
    }
    let events = File::open(path).map_err(serde_json::Error::io).map(BufReader::new);
    match events.and_then(serde_json::from_reader::<_, Vec<Event>>) {
        Ok(events) => Ok(events.iter().all(|event| event.ph != 'X')),
        Err(error) => refuse!("the timeline broke off, perhaps because rank 0 has ended: {error}"),
    }
}
