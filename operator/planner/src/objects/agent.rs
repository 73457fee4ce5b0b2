//! Puts Roundel into a worker's pod: the agent that starts the trainer, and the runtime that it imports.

use kube::ResourceExt;
use roundel_api::{HorovodJob, Scheduler};
use serde_json::{Value, json};

use super::edit::{append, default, mount, take_list, variable};
use super::{checkpoint, devices};
use crate::installation::Installation;

/// The audience of an agent's token. Such a token is of no use against the API server.
pub const TOKEN_AUDIENCE: &str = "roundel.dev/rendezvous";

const RUNTIME_FOLDER: &str = "/.roundel/runtime";
const TOKEN_FOLDER: &str = "/.roundel/identity";

pub(super) fn run_under_agent(spec: &mut Value, job: &HorovodJob, slots: u32, installation: &Installation) {
    let trainer = &mut spec["containers"][0];
    let agent = if job.spec.runtime.inject {
        format!("{RUNTIME_FOLDER}/roundel-agent")
    } else {
        "roundel-agent".into()
    };
    trainer["args"] = [take_list(&mut trainer["command"]), take_list(&mut trainer["args"])].concat().into();
    trainer["command"] = json!([agent, "run", "--"]);
    // If the agent dies with its processes, this is the only source of their last lines.
    default(&mut trainer["terminationMessagePolicy"], json!("FallbackToLogsOnError"));
    let environment = [
        variable("ROUNDEL_RENDEZVOUS", &installation.rendezvous_address),
        variable("ROUNDEL_CA", &installation.ca_pem),
        variable("ROUNDEL_JOB_UID", job.uid().unwrap_or_default()),
        variable("ROUNDEL_TOKEN_FILE", format!("{TOKEN_FOLDER}/token")),
        variable("ROUNDEL_SLOTS", slots),
        json!({"name": "ROUNDEL_POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}),
    ];
    append(&mut trainer["env"], environment);
    // First, so that the template's own variables can refer to it.
    let own = take_list(&mut trainer["env"]);
    trainer["env"] = [variable("ROUNDEL_RUN_ID", checkpoint::run_id(job))].into_iter().chain(own).collect();
    let token = json!({"serviceAccountToken": {"audience": TOKEN_AUDIENCE, "path": "token"}});
    mount(spec, json!({"name": "roundel-identity", "projected": {"sources": [token]}}), TOKEN_FOLDER, true);
}

pub(super) fn inject_runtime(spec: &mut Value, job: &HorovodJob, image: &str, installation: &Installation) {
    let volume = "roundel-runtime";
    // A quota may demand these of every container. Init containers run alone, so it costs nothing.
    let mut resources = json!({});
    for bound in ["requests", "limits"] {
        for resource in ["cpu", "memory", "ephemeral-storage"] {
            if let Some(amount) = spec["containers"][0]["resources"][bound].get(resource) {
                resources[bound][resource] = amount.clone();
            }
        }
    }
    // Whole cores would be pinned before any device is chosen, and tie the trainer to their NUMA node.
    // Kueue is left out, because it takes a pod with other requests for no replacement of a running one.
    if let Some(millicores) = devices::pinned_millicores(&spec["containers"][0])
        && job.spec.scheduler() != Scheduler::Kueue
    {
        for bound in ["requests", "limits"] {
            resources[bound]["cpu"] = json!(format!("{}m", millicores - 1));
        }
    }
    let mut installer = json!({
        "name": volume,
        "image": image,
        "imagePullPolicy": installation.runtime_pull_policy,
        "command": ["/runtime/roundel-agent", "install", RUNTIME_FOLDER],
        "volumeMounts": [{"name": volume, "mountPath": RUNTIME_FOLDER}],
        "resources": resources,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "runAsNonRoot": spec["securityContext"]["runAsUser"] != 0,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
        },
    });
    // OpenShift's older SCCs, such as anyuid, refuse any profile. One for the whole pod is inherited.
    if !spec["containers"][0]["securityContext"]["seccompProfile"].is_null() {
        installer["securityContext"]["seccompProfile"] = json!({"type": "RuntimeDefault"});
    }
    append(&mut spec["initContainers"], [installer]);
    for secret in installation.runtime_pull_secrets.iter().map(|name| json!({"name": name})) {
        if spec["imagePullSecrets"].as_array().is_none_or(|own| !own.contains(&secret)) {
            append(&mut spec["imagePullSecrets"], [secret]);
        }
    }
    append(
        &mut spec["containers"][0]["env"],
        [variable("ROUNDEL_PYTHON_PATH", format!("{RUNTIME_FOLDER}/python"))],
    );
    mount(spec, json!({"name": volume, "emptyDir": {}}), RUNTIME_FOLDER, true);
}
