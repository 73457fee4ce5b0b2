//! `run`: a local script as a job.

mod code;
mod flags;
mod job;

use std::hash::{BuildHasher, RandomState};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, PostParams};
use kube::{Resource, ResourceExt};
use roundel_api::HorovodJob;
use serde_json::json;

use self::code::Code;
pub use self::flags::Run;
use crate::cluster::{Cluster, Connection, ask};
use crate::error::{Result, refuse};
use crate::logs::Logs;
use crate::{schema, terminal, yaml};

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
            self.reach.check(job.spec.desired_workers() as usize)?;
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
