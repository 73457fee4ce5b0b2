//! One MPIJob into one HorovodJob.

use serde_json::{Value, json};

use super::environment::Environment;
use super::expansion::Budget;
use super::fields::Fields;
use super::launch::Launch;
use super::report::Report;
use super::template::Role;
use super::{scheduling, size};
use crate::error::{Result, refuse};
use crate::names;

pub const API_VERSION: &str = "roundel.dev/v1";
const V1: &str = "kubeflow.org/v1";
const VERSIONS: [&str; 3] = ["kubeflow.org/v2beta1", V1, "kubeflow.org/v1alpha2"];
/// The API server adds five characters, and a hyphen goes before them.
const MAX_NAME_PREFIX: usize = 39;

pub fn convert(object: Value, budget: &mut Budget, report: &mut Report) -> Result<Value> {
    let mut root = Fields { path: String::new(), rest: object.as_object().cloned().unwrap_or_default() };
    let version: String = root.take("apiVersion")?.unwrap_or_default();
    if !VERSIONS.contains(&version.as_str()) {
        refuse!("apiVersion is {version:?}, and must be one of {}", VERSIONS.join(", "));
    }
    let mut metadata = metadata(root.child("metadata")?, report)?;
    let mut old = root.child("spec")?;
    let mut roles = old.child("mpiReplicaSpecs")?;
    let main: Option<String> = old.take("mainContainer")?;
    let Some(mut launcher) = Role::take(&mut roles, "Launcher", main.as_deref(), report)? else {
        refuse!("spec.mpiReplicaSpecs has no Launcher, which is where the command is");
    };
    if let Some(replicas) = launcher.replicas.filter(|replicas| *replicas != 1) {
        report.obstacle(format!(
            "The Launcher has {replicas} replicas, and a HorovodJob is one launch. Make it 1."
        ));
    }
    let worker = Role::take(&mut roles, "Worker", main.as_deref(), report)?
        .filter(|worker| worker.replicas != Some(0));

    let environment = Environment::resolve(&launcher.environment, budget)?;
    let command = launcher.take_command(report)?;
    let command: Vec<_> =
        command.iter().map(|word| environment.expand(word, budget)).collect::<Result<_>>()?;
    let launch = Launch::parse(&command, has_hydra(&mut old)?, &environment, report)?;
    if launch.is_on_launcher_alone && worker.is_some() {
        report.obstacle(
            "All ranks run on localhost, and none in the workers. Remove the list of hosts, or the Worker.",
        );
    }

    let mut spec = Fields::default();
    let launcher_trains = old.take("runLauncherAsWorker")?.unwrap_or(false) && !launch.spares_launcher;
    let workers = match &worker {
        Some(worker) => worker.replicas.map(|replicas| replicas.saturating_add(launcher_trains.into())),
        None => Some(1),
    };
    size::convert(workers, old.take("slotsPerWorker")?, &launch, &mut spec, report)?;
    retries(launcher.restart_policy.as_deref(), &version, &mut spec);
    let mut role = match worker {
        Some(mut worker) => {
            environment.pass_on(&launch, launcher_trains, &mut worker.environment, report);
            worker.absorb(launcher, launcher_trains, &launch, report)?
        }
        None => launcher,
    };
    role.run(&launch, report)?;

    let mut policy = old.child("runPolicy")?;
    scheduling::convert(policy.child("schedulingPolicy")?, &mut metadata, &mut role, &mut spec, report)?;
    // v1 and v1alpha2 have some of these beside runPolicy, which wins.
    lifetime(&mut old, &mut spec, report)?;
    lifetime(&mut policy, &mut spec, report)?;
    spec.put("template", role.into_template());

    root.ignore(&["kind", "status"]);
    old.ignore(&["sshAuthMountPath", "launcherCreationPolicy"]);
    if policy.get("managedBy").as_str().is_some_and(|manager| manager.starts_with("kubeflow.org/")) {
        policy.ignore(&["managedBy"]);
    }
    for fields in [root, old, roles, policy] {
        fields.finish(&[], report);
    }
    Ok(json!({"apiVersion": API_VERSION, "kind": "HorovodJob", "metadata": metadata.rest, "spec": spec.rest}))
}

/// Whether `mpirun` is MPICH's or Intel MPI's. v1alpha2 has its own name for the field.
fn has_hydra(old: &mut Fields) -> Result<bool> {
    let kind = old.take::<String>("mpiImplementation")?.or(old.take("mpiDistribution")?);
    Ok(kind.is_some_and(|kind| !["", "OpenMPI", "open_mpi"].contains(&kind.as_str())))
}

/// Under any other policy of the launcher, a failure is retried as often as backoffLimit allows.
fn retries(restart_policy: Option<&str>, version: &str, spec: &mut Fields) {
    match restart_policy {
        Some("ExitCode") => {
            let permanent = json!({"operator": "In", "values": (1..=127).collect::<Vec<_>>()});
            spec.put("podFailurePolicy", json!({"rules": [{"action": "FailJob", "onExitCodes": permanent}]}));
        }
        // v1's launcher is a bare pod, which nothing starts again. An elastic one outlives its ranks' failures.
        Some("Never") if version == V1 && spec.get("minReplicas").is_null() => spec.put("backoffLimit", 0),
        _ => {}
    }
}

fn metadata(mut old: Fields, report: &mut Report) -> Result<Fields> {
    let mut new = Fields { path: old.path.clone(), ..Fields::default() };
    let (field, given, fitting) = match (old.take::<String>("name")?, old.take::<String>("generateName")?) {
        (Some(name), _) => ("name", name.clone(), names::for_job(&name)),
        (None, Some(prefix)) => {
            let stem: String = names::for_job(&prefix).chars().take(MAX_NAME_PREFIX).collect();
            ("generateName", prefix, stem + "-")
        }
        (None, None) => refuse!("metadata.name is missing"),
    };
    if given != fitting {
        report.note(format!("Changed metadata.{field} to {fitting}. {}", names::RULE));
    }
    new.put(field, fitting);
    new.put("namespace", old.take::<String>("namespace")?);
    new.put("labels", old.child("labels")?);
    let mut annotations = old.child("annotations")?;
    annotations.ignore(&["kubectl.kubernetes.io/last-applied-configuration"]);
    new.put("annotations", annotations);
    old.ignore(&["uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink"]);
    old.finish(&["ownerReferences", "finalizers", "deletionTimestamp", "deletionGracePeriodSeconds"], report);
    Ok(new)
}

fn lifetime(old: &mut Fields, spec: &mut Fields, report: &mut Report) -> Result<()> {
    for name in ["backoffLimit", "activeDeadlineSeconds"] {
        spec.put(name, old.take::<u32>(name)?);
    }
    spec.put("suspend", old.take::<bool>("suspend")?.filter(|suspend| *suspend));
    if let Some(seconds) = old.take::<u32>("ttlSecondsAfterFinished")? {
        spec.put("podTtlSecondsAfterFinished", seconds);
        report.note("ttlSecondsAfterFinished became podTtlSecondsAfterFinished, which deletes the pods and keeps the job.");
    }
    // A finished job's pods end by themselves, which is all that Running is for.
    if old.take::<String>("cleanPodPolicy")?.is_some_and(|policy| policy == "All") {
        report.note(
            "Dropped cleanPodPolicy: All, because the workers hold the logs. See podTtlSecondsAfterFinished.",
        );
    }
    Ok(())
}
