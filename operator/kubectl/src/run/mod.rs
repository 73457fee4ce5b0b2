//! `run`: a local script as a job.

mod code;
mod job;

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;

use clap::{Args, value_parser};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, PostParams};
use kube::{Resource, ResourceExt};
use roundel_api::{HorovodJob, MOST_SLOTS};
use serde_json::json;

use self::code::Code;
use crate::cluster::{Cluster, Connection, ask};
use crate::error::{Result, refuse};
use crate::logs::{Logs, Reach};
use crate::{schema, terminal, yaml};

#[derive(Args)]
pub struct Run {
    /// The script that each rank runs
    script: PathBuf,
    /// Arguments for the script
    #[arg(last = true)]
    arguments: Vec<String>,
    /// The workers' image, such as pytorch/pytorch
    #[arg(long)]
    image: String,
    /// The job's name [default: the script's]
    #[arg(long)]
    name: Option<String>,
    /// How many workers [default: --min-replicas, or 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    replicas: Option<u32>,
    /// The fewest workers to train on. This makes the job elastic
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    min_replicas: Option<u32>,
    /// The most workers to train on
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_replicas: Option<u32>,
    /// Processes in each worker [default: --gpus, or 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MOST_SLOTS)))]
    slots_per_worker: Option<u32>,
    /// NVIDIA GPUs for each worker
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=i64::from(MOST_SLOTS)))]
    gpus: Option<u32>,
    /// The CPU request of each worker, such as 4 or 500m
    #[arg(long, value_name = "QUANTITY", value_parser = job::quantity)]
    cpu: Option<String>,
    /// The memory request and limit of each worker, such as 16Gi
    #[arg(long, value_name = "QUANTITY", value_parser = job::quantity)]
    memory: Option<String>,
    /// Set a variable. A name alone takes its value from here. Repeatable
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = job::variable)]
    env: Vec<(String, String)>,
    /// Send a file or a folder along with the script. Repeatable
    #[arg(long, value_name = "PATH")]
    include: Vec<PathBuf>,
    /// Mount a PersistentVolumeClaim. Repeatable
    #[arg(long, value_name = "CLAIM:PATH", value_parser = job::claim)]
    volume: Vec<(String, String)>,
    /// What runs the script, such as "python3 -O" [default: python, or the #! line of other scripts]
    #[arg(long, value_name = "COMMAND")]
    interpreter: Option<String>,
    /// How many failures are retried [default: 6]
    #[arg(long, value_name = "N")]
    backoff_limit: Option<u32>,
    /// What places the job as a gang
    #[arg(long, value_parser = job::SCHEDULERS, ignore_case = true)]
    scheduler: Option<String>,
    /// That scheduler's queue
    #[arg(long, value_name = "NAME", requires = "scheduler")]
    queue: Option<String>,
    /// Print the manifests, and create nothing
    #[arg(long, value_name = "MODE", value_parser = ["client"], conflicts_with = "follow")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "client")]
    dry_run: Option<String>,
    /// Print the logs until the job ends, and exit 0 only if it completes
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    reach: Reach,
}

impl Run {
    pub async fn execute(&self, connection: &Connection) -> Result<()> {
        let code = Code::read(&self.script, &self.include)?;
        let name = self.job_name()?;
        let mut map_name = format!("{name}-code");
        if self.dry_run.is_none() {
            // The ConfigMap of a deleted job of this name may linger, and must not be mounted.
            map_name += &format!("-{:05x}", RandomState::new().hash_one(&name) >> 44);
        }
        let (mut job, mut map) = (self.job(&name, &code, &map_name)?, code.config_map(&name, map_name));
        job.metadata.namespace.clone_from(&connection.namespace);
        map.metadata.namespace.clone_from(&connection.namespace);
        let violations = schema::violations(&json!(job));
        if !violations.is_empty() {
            refuse!("the cluster would refuse this job: {}", violations.join(" "));
        }
        if self.dry_run.is_some() {
            return terminal::print(&yaml::write(&[json!(map), json!(job)])?);
        }
        if self.follow {
            self.reach.check(job.spec.wanted_workers() as usize)?;
        }
        let cluster = connection.open().await?;
        let job = submit(&cluster, &job, map).await?;
        let created = format!("horovodjob.roundel.dev/{name} created");
        if !self.follow {
            return terminal::print(&format!("{created}\n"));
        }
        terminal::say(&created);
        Logs::following(name, self.reach).show(&cluster, job).await
    }
}

/// The job comes first, so that the ConfigMap is never without its owner. The pods wait for it.
async fn submit(cluster: &Cluster, job: &HorovodJob, mut map: ConfigMap) -> Result<HorovodJob> {
    let (jobs, name, options) = (cluster.api(), job.name_any(), PostParams::default());
    let job: HorovodJob = match ask(format!("create the job {name}"), jobs.create(&options, job)).await {
        Err(error) if error.code() == Some(409) => {
            refuse!(
                "the job {name} exists already. Choose another --name, or run `kubectl delete hvd {name}`."
            )
        }
        Err(error) if error.code() == Some(404) => {
            refuse!("{error}. Check that the namespace exists, and that Roundel is installed.")
        }
        answer => answer?,
    };
    map.metadata.owner_references = job.owner_ref(&()).map(|owner| vec![owner]);
    if let Err(error) =
        ask("create the script's ConfigMap".into(), cluster.api().create(&options, &map)).await
    {
        let action = format!("delete the job {name}, which has no script");
        if let Err(error) = ask(action, jobs.delete(&name, &DeleteParams::default())).await {
            terminal::say(&format!("error: {error}"));
        }
        return Err(error);
    }
    Ok(job)
}
