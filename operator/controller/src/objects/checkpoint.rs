//! Tells a job's processes where its checkpoints go.

use kube::ResourceExt;
use roundel_api::{Checkpoint, HorovodJob};
use serde_json::{Value, json};

use super::edit::{append, variable};

/// For a volume that the training container does not mount itself.
const OWN_MOUNT: &str = "/.roundel/checkpoints";

/// Neither a namespace nor a job's name holds a dot.
pub fn run_id(job: &HorovodJob) -> String {
    let uid = job.uid().unwrap_or_default();
    format!("{}.{}.{}", job.namespace().unwrap_or_default(), job.name_any(), uid.get(..8).unwrap_or(&uid))
}

pub fn checkpoint_folder(job: &HorovodJob) -> Option<String> {
    let location = location(job.spec.checkpoint.as_ref()?, &job.spec.template["spec"]);
    Some(format!("{}/{}", location.trim_end_matches('/'), run_id(job)))
}

fn location<'a>(checkpoint: &'a Checkpoint, spec: &'a Value) -> &'a str {
    let mounts = spec["containers"][0]["volumeMounts"].as_array().into_iter().flatten();
    let mut writable =
        mounts.filter(|mount| mount["name"] == json!(checkpoint.volume) && mount["readOnly"] != true);
    checkpoint.url.as_deref().or_else(|| writable.next()?["mountPath"].as_str()).unwrap_or(OWN_MOUNT)
}

pub(super) fn configure(spec: &mut Value, job: &HorovodJob, checkpoint: &Checkpoint) -> Result<(), String> {
    let location = location(checkpoint, spec).to_owned();
    if let Some(name) = &checkpoint.volume {
        if !spec["volumes"].as_array().into_iter().flatten().any(|volume| volume["name"] == *name) {
            return Err(format!(
                "spec.checkpoint.volume is {name:?}, but spec.template.spec.volumes has none of that name."
            ));
        }
        if location == OWN_MOUNT {
            append(
                &mut spec["containers"][0]["volumeMounts"],
                [json!({"name": name, "mountPath": OWN_MOUNT})],
            );
        }
    }
    let resume_from = checkpoint.resume_from.as_ref().map(|name| {
        if name.contains('.') {
            name.clone()
        } else {
            format!("{}.{name}", job.namespace().unwrap_or_default())
        }
    });
    let settings = [
        variable("ROUNDEL_CHECKPOINT", location),
        variable("ROUNDEL_CHECKPOINT_INTERVAL", checkpoint.interval_seconds),
        variable("ROUNDEL_CHECKPOINT_KEEP", checkpoint.keep),
    ];
    let resume_from = resume_from.map(|run| variable("ROUNDEL_RESUME_FROM", run));
    append(&mut spec["containers"][0]["env"], settings.into_iter().chain(resume_from));
    Ok(())
}
