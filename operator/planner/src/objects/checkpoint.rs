//! Tells a job's processes where its checkpoints go.

use std::path::{Component, Path, PathBuf};

use kube::ResourceExt;
use roundel_api::{Checkpoint, HorovodJob};
use serde_json::{Value, json};

use super::edit::{append, variable};

/// For a volume that the training container does not mount itself.
const OWN_MOUNT: &str = "/.roundel/checkpoints";
/// The kinds of volume whose files end with their pod, or cannot be written.
const POD_LOCAL_VOLUMES: [&str; 8] =
    ["emptyDir", "ephemeral", "configMap", "secret", "downwardAPI", "projected", "image", "gitRepo"];
const ADVICE: &str = "Use a ReadWriteMany PersistentVolumeClaim or an object store.";

/// No namespace, job name or run name holds a dot, so no two kinds of id collide.
pub fn run_id(job: &HorovodJob) -> String {
    if let Some(name) = job.spec.checkpoint.as_ref().and_then(|checkpoint| checkpoint.run_name.as_ref()) {
        return format!("{}.{name}", job.namespace().unwrap_or_default());
    }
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
        check_volume(spec, name)?;
        if location == OWN_MOUNT {
            append(
                &mut spec["containers"][0]["volumeMounts"],
                [json!({"name": name, "mountPath": OWN_MOUNT})],
            );
        }
    } else if let Some(path) = location.strip_prefix("file://") {
        let name = volume_at(spec, path).ok_or_else(|| {
            format!(
                "spec.checkpoint.url is in no volume that the training container mounts, so {path} would be lost with the pod. {ADVICE}"
            )
        })?;
        check_volume(spec, name)?;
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
        variable("ROUNDEL_JOB_UID", job.uid().unwrap_or_default()),
    ];
    let resume_from = resume_from.map(|run| variable("ROUNDEL_RESUME_FROM", run));
    append(&mut spec["containers"][0]["env"], settings.into_iter().chain(resume_from));
    Ok(())
}

fn check_volume(spec: &Value, name: &str) -> Result<(), String> {
    let mut volumes = spec["volumes"].as_array().into_iter().flatten().filter_map(Value::as_object);
    let Some(volume) = volumes.find(|volume| volume.get("name").is_some_and(|own| own == name)) else {
        return Err(format!(
            "spec.checkpoint.volume is {name:?}, but spec.template.spec.volumes has none of that name."
        ));
    };
    let source = volume.iter().find(|(field, value)| *field != "name" && !value.is_null());
    // The API server makes an emptyDir of a volume with no source.
    let kind = source.map_or("emptyDir", |(kind, _)| kind);
    if POD_LOCAL_VOLUMES.contains(&kind) {
        return Err(format!(
            "The checkpoints' volume {name:?} is of the kind {kind}, so they would be lost with the pod. {ADVICE}"
        ));
    }
    Ok(())
}

/// The name of the training container's innermost mount that holds `path`.
fn volume_at<'a>(spec: &'a Value, path: &str) -> Option<&'a str> {
    let mut resolved = PathBuf::new();
    for component in Path::new(path).components() {
        if component == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(component);
        }
    }
    let mounts = spec["containers"][0]["volumeMounts"].as_array()?.iter();
    let mounts =
        mounts.filter_map(|mount| Some((Path::new(mount["mountPath"].as_str()?), mount["name"].as_str()?)));
    let around = mounts.filter(|(point, _)| resolved.starts_with(point));
    around.max_by_key(|(point, _)| point.components().count()).map(|(_, name)| name)
}
