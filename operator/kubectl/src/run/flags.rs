//! The flags of `run`.

use std::path::PathBuf;

use clap::{Args, value_parser};
use roundel_api::MAX_SLOTS;

use crate::logs::Reach;

pub const SCHEDULERS: [&str; 5] = ["Default", "Volcano", "KAI", "Coscheduling", "Kueue"];

#[derive(Args)]
pub struct Run {
    /// The script that each rank runs
    pub(super) script: PathBuf,
    /// Arguments for the script
    #[arg(last = true)]
    pub(super) arguments: Vec<String>,
    /// The workers' image, such as pytorch/pytorch
    #[arg(long)]
    pub(super) image: String,
    /// The job's name [default: the script's]
    #[arg(long)]
    pub(super) name: Option<String>,
    /// How many workers [default: --min-replicas, or 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(super) replicas: Option<u32>,
    /// The fewest workers to train on. This makes the job elastic
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(super) min_replicas: Option<u32>,
    /// The most workers to train on
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(super) max_replicas: Option<u32>,
    /// Processes in each worker [default: --gpus, or 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_SLOTS)))]
    pub(super) slots_per_worker: Option<u32>,
    /// NVIDIA GPUs for each worker
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=i64::from(MAX_SLOTS)))]
    pub(super) gpus: Option<u32>,
    /// The CPU request of each worker, such as 4 or 500m
    #[arg(long, value_name = "QUANTITY", value_parser = quantity)]
    pub(super) cpu: Option<String>,
    /// The memory request and limit of each worker, such as 16Gi
    #[arg(long, value_name = "QUANTITY", value_parser = quantity)]
    pub(super) memory: Option<String>,
    /// Set a variable. A name alone takes its value from here. Repeatable
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    pub(super) env: Vec<(String, String)>,
    /// Send a file or a folder along with the script. Repeatable
    #[arg(long, value_name = "PATH")]
    pub(super) include: Vec<PathBuf>,
    /// Mount a PersistentVolumeClaim. Repeatable
    #[arg(long, value_name = "CLAIM:PATH", value_parser = claim)]
    pub(super) volume: Vec<(String, String)>,
    /// What runs the script, such as "python3 -O" [default: python, or the #! line of other scripts]
    #[arg(long, value_name = "COMMAND")]
    pub(super) interpreter: Option<String>,
    /// How many failures are retried [default: 6]
    #[arg(long, value_name = "N")]
    pub(super) backoff_limit: Option<u32>,
    /// What places the job as a gang
    #[arg(long, value_parser = SCHEDULERS, ignore_case = true)]
    pub(super) scheduler: Option<String>,
    /// That scheduler's queue
    #[arg(long, value_name = "NAME", requires = "scheduler")]
    pub(super) queue: Option<String>,
    /// Print the manifests, and create nothing
    #[arg(long, value_name = "MODE", value_parser = ["client"], conflicts_with = "follow")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "client")]
    pub(super) dry_run: Option<String>,
    /// Print the logs until the job ends, and exit 0 only if it completes
    #[arg(short, long)]
    pub(super) follow: bool,
    #[command(flatten)]
    pub(super) reach: Reach,
}

fn variable(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some(("", _)) => Err("the name is missing".into()),
        Some((name, value)) => Ok((name.into(), value.into())),
        None => std::env::var(text).map(|value| (text.into(), value)).map_err(|error| error.to_string()),
    }
}

fn claim(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once(':').filter(|(claim, path)| {
        !claim.is_empty() && !claim.contains('/') && path.starts_with('/') && !path.contains(':')
    });
    parts
        .map(|(claim, path)| (claim.into(), path.into()))
        .ok_or("give a claim's name and an absolute path, such as datasets:/data")
}

/// The API server would take the job, and refuse only its pods.
fn quantity(text: &str) -> Result<String, &'static str> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let units = ["", "m", "k", "M", "G", "T", "P", "Ki", "Mi", "Gi", "Ti", "Pi"];
    let is_sound =
        number.parse::<f64>().is_ok_and(|number| number > 0.0) && units.contains(&&text[number.len()..]);
    is_sound.then(|| text.into()).ok_or("give a Kubernetes quantity, such as 4, 500m or 16Gi")
}
