//! Runs Roundel's agent in rank 0's pod, through `kubectl exec`.

use std::process::Command;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use roundel_api::{HorovodJob, Member, Phase};

use crate::cluster::{Cluster, Connection, ask};
use crate::error::{Result, refuse};
use crate::{members, status};

const TRAINER_ANNOTATION: &str = "roundel.dev/trainer";

/// The agent's `subcommand`, with rank 0's port. `ability` follows "only a running job" in the error.
pub async fn agent_command(
    connection: &Connection,
    cluster: &Cluster,
    job: &HorovodJob,
    subcommand: &str,
    ability: &str,
) -> Result<Command> {
    let running = job.status.as_ref().filter(|status| status.phase == Phase::Running);
    let members = running.map(members::of).unwrap_or_default();
    let Some(Member { pod: name, port, .. }) = members.first() else {
        let (phase, message) = status::headline(job);
        refuse!("only a running job {ability}, and {} is {phase}: {message}", job.name_any());
    };
    let pod: Pod = ask(format!("read rank 0's pod {name}"), cluster.api().get(name)).await?;
    let mut containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let trainer = containers.find(|each| Some(&each.name) == pod.annotations().get(TRAINER_ANNOTATION));
    let Some((container, agent)) =
        trainer.and_then(|trainer| Some((&trainer.name, trainer.command.as_ref()?.first()?)))
    else {
        refuse!("the pod {name} has no container that runs Roundel's agent.");
    };
    let mut command = connection.kubectl();
    command.args(["exec", "--namespace", cluster.namespace(), name, "--container", container, "--"]);
    command.args([agent, subcommand, &format!("--port={port}")]);
    Ok(command)
}
