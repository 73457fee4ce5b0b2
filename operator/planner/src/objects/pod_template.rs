//! Turns a job's spec into its pods.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use roundel_api::{HorovodJob, INDEX_LABEL, JOB_LABEL, MAX_RANKS, Scheduler, WorkerPod};
use serde_json::{Value, json};

use super::agent::{inject_runtime, run_under_agent};
use super::edit::{append, default, mount, variable};
use super::names::{
    CA_ANNOTATION, CHECKPOINT_ANNOTATION, TEMPLATE_HASH_ANNOTATION, TRAINER_ANNOTATION, ca_hash, hash,
};
use super::owned::owner_references;
use super::{checkpoint, devices, placement};
use crate::installation::Installation;

/// An elastic worker trains on until its next commit. This is the longest notice that clouds give.
const ELASTIC_GRACE_SECONDS: u32 = 120;
const SHARED_MEMORY: &str = "/dev/shm";

/// All that a job's pods have in common.
#[derive(Debug)]
pub struct PodTemplate {
    pod: Value,
    job: String,
    /// Changes only when the user changes the spec, never with an upgrade of the operator.
    pub(crate) hash: String,
}

impl PodTemplate {
    /// The error tells the job's owner which field of the spec is wrong.
    pub(crate) fn new(
        job: &HorovodJob,
        runtime_image: &str,
        installation: &Installation,
    ) -> Result<Self, String> {
        let template = &job.spec.template;
        check_shape(template)?;
        let mut spec = template["spec"].clone();
        let slots = job.spec.slots_per_worker.map_or_else(|| devices::slots(&spec["containers"][0]), Ok)?;
        check_size(job.spec.desired_workers(), slots)?;
        let hash = spec_hash(job, slots);

        run_under_agent(&mut spec, job, slots, installation);
        if job.spec.runtime.inject {
            inject_runtime(&mut spec, job, runtime_image, installation);
        }
        enlarge_shared_memory(&mut spec);
        devices::tolerate_gpu_nodes(&mut spec);
        if let Some(key) = job.spec.topology_key() {
            placement::pack(&mut spec, job, key);
        }
        if let Some(checkpoint) = &job.spec.checkpoint {
            checkpoint::configure(&mut spec, job, checkpoint)?;
        }
        if job.spec.min_replicas.is_some() || job.spec.checkpoint.is_some() {
            default(&mut spec["terminationGracePeriodSeconds"], json!(ELASTIC_GRACE_SECONDS));
        }
        let grace = spec["terminationGracePeriodSeconds"].as_u64().filter(|_| job.spec.checkpoint.is_some());
        append(
            &mut spec["containers"][0]["env"],
            grace.map(|seconds| variable("ROUNDEL_GRACE_SECONDS", seconds)),
        );
        spec["restartPolicy"] = json!("Never");
        default(&mut spec["subdomain"], json!(job.name_any()));
        if spec["hostNetwork"] == true {
            // Otherwise the operator's name would not resolve.
            default(&mut spec["dnsPolicy"], json!("ClusterFirstWithHostNet"));
        }

        let mut metadata = template["metadata"].clone();
        placement::opt_out_of_meshes(&mut metadata);
        placement::guide_autoscalers(&mut metadata, job);
        let trainer = &spec["containers"][0]["name"];
        metadata["namespace"] = json!(job.namespace());
        metadata["ownerReferences"] = owner_references(job);
        metadata["labels"][JOB_LABEL] = json!(job.name_any());
        metadata["annotations"][TRAINER_ANNOTATION] = trainer.clone();
        metadata["annotations"][TEMPLATE_HASH_ANNOTATION] = json!(hash);
        metadata["annotations"][CHECKPOINT_ANNOTATION] =
            json!(checkpoint::checkpoint_folder(job).unwrap_or_default());
        metadata["annotations"][CA_ANNOTATION] = json!(ca_hash(installation));
        default(&mut metadata["annotations"]["kubectl.kubernetes.io/default-container"], trainer.clone());
        Ok(Self {
            pod: json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}),
            job: job.name_any(),
            hash,
        })
    }

    /// Whether `pod` was made from another spec.
    pub(crate) fn outdates(&self, pod: &Pod) -> bool {
        pod.annotations().get(TEMPLATE_HASH_ANNOTATION) != Some(&self.hash)
    }

    pub(crate) fn avoiding(mut self, nodes: &[String], affinity: placement::NodeAffinity) -> Self {
        placement::avoid_nodes(&mut self.pod, nodes, affinity);
        self
    }

    pub(crate) fn gated(mut self, is_gated: bool) -> Self {
        if is_gated {
            placement::gate(&mut self.pod);
        }
        self
    }

    pub(crate) fn edited(mut self, edit: impl FnOnce(&mut Value)) -> Self {
        edit(&mut self.pod);
        self
    }

    /// The manifest of one pod.
    pub fn pod(&self, worker: &WorkerPod) -> Value {
        let mut pod = self.pod.clone();
        pod["metadata"]["name"] = json!(worker.name);
        pod["metadata"]["labels"][INDEX_LABEL] = json!(worker.index.to_string());
        default(&mut pod["spec"]["hostname"], json!(format!("{}-{}", self.job, worker.index)));
        pod
    }
}

/// Covers the parts of the spec whose change replaces the workers. Running pods carry it, so what goes
/// into it for a given spec must never change.
fn spec_hash(job: &HorovodJob, slots: u32) -> String {
    let mut source = json!([job.spec.template, slots, job.spec.runtime.inject]);
    append(&mut source, job.spec.checkpoint.iter().map(|checkpoint| json!(checkpoint)));
    append(&mut source, job.spec.topology_key().map(|key| json!(key)));
    let scheduler = Some(job.spec.scheduler()).filter(|scheduler| *scheduler != Scheduler::Default);
    append(&mut source, scheduler.map(|scheduler| json!([scheduler, job.spec.queue()])));
    source.sort_all_objects();
    hash(&source.to_string(), 16)
}

/// The CRD cannot check this, since the number of slots may follow from the template's GPUs.
fn check_size(workers: u32, slots: u32) -> Result<(), String> {
    if workers.saturating_mul(slots) > MAX_RANKS {
        return Err(format!(
            "A job has {MAX_RANKS} processes at most, so it cannot have {workers} workers of {slots} slots. Lower spec.replicas."
        ));
    }
    Ok(())
}

/// Checks every part of the template that the operator writes to. The API server judges the rest.
fn check_shape(template: &Value) -> Result<(), String> {
    let wrong = |path: &str, kind| {
        Err(format!("spec.template{} must be {kind}.", path.replace("/0", "[0]").replace('/', ".")))
    };
    let given = |path: &str| template.pointer(path).filter(|value| !value.is_null());
    if !given("/spec/containers")
        .and_then(Value::as_array)
        .and_then(|all| all.first())
        .is_some_and(Value::is_object)
    {
        return wrong("/spec/containers", "a list of containers");
    }
    let affinities = [
        "/spec/affinity",
        "/spec/affinity/podAffinity",
        "/spec/affinity/nodeAffinity",
        "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution",
    ];
    for path in ["/metadata", "/metadata/labels", "/metadata/annotations"].into_iter().chain(affinities) {
        if given(path).is_some_and(|value| !value.is_object()) {
            return wrong(path, "a map");
        }
    }
    let trainers =
        ["command", "args", "env", "volumeMounts"].map(|field| format!("/spec/containers/0/{field}"));
    for path in [
        "/spec/volumes",
        "/spec/initContainers",
        "/spec/tolerations",
        "/spec/schedulingGates",
        "/spec/imagePullSecrets",
    ]
    .into_iter()
    .chain(trainers.iter().map(String::as_str))
    {
        if given(path).is_some_and(|value| !value.is_array()) {
            return wrong(path, "a list");
        }
    }
    Ok(())
}

/// A container's own 64 MiB are too few for data loaders, and for NCCL.
fn enlarge_shared_memory(spec: &mut Value) {
    let mut paths = spec["containers"][0]["volumeMounts"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|mount| mount["mountPath"].as_str());
    if spec["hostIPC"] != true && !paths.any(|path| path.trim_end_matches('/') == SHARED_MEMORY) {
        mount(spec, json!({"name": "roundel-shm", "emptyDir": {"medium": "Memory"}}), SHARED_MEMORY, false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GPU: &str = "nvidia.com/gpu";

    fn pod_of(change: impl FnOnce(&mut Value)) -> Result<Value, String> {
        let trainer =
            json!({"name": "train", "image": "stock", "command": ["python"], "args": ["a b", "$(X)"]});
        let mut job = json!({"metadata": {"name": "net", "uid": "1"}, "spec": {"template": {"spec": {"containers": [trainer]}}}});
        change(&mut job["spec"]["template"]["spec"]);
        let worker = WorkerPod { index: 2, name: "net-2-abcde-1".into() };
        Ok(PodTemplate::new(&serde_json::from_value(job).unwrap(), "runtime", &Installation::default())?
            .avoiding(&["bad".into()], placement::NodeAffinity::Preferred)
            .pod(&worker)["spec"]
            .take())
    }

    #[test]
    fn the_command_runs_under_the_agent_and_unknown_fields_survive() {
        let spec = pod_of(|spec| spec["fieldOf2030"] = json!({"x": 1})).unwrap();
        assert_eq!(spec["containers"][0]["command"], json!(["/.roundel/runtime/roundel-agent", "run", "--"]));
        assert_eq!(spec["containers"][0]["args"], json!(["python", "a b", "$(X)"]));
        assert_eq!(
            (&spec["fieldOf2030"]["x"], &spec["hostname"], &spec["subdomain"]),
            (&json!(1), &json!("net-2"), &json!("net"))
        );
    }

    #[test]
    fn slots_follow_the_gpu_limit_and_the_installer_takes_no_gpu_and_pins_no_core() {
        for (limit, slots) in [(json!(4), 4), (json!("2"), 2), (json!(0), 1)] {
            let spec = pod_of(|spec| {
                spec["containers"][0]["resources"] = json!({"limits": {"nvidia.com/gpu": limit, "cpu": 3}})
            })
            .unwrap();
            assert!(
                spec["containers"][0]["env"].as_array().unwrap().contains(&variable("ROUNDEL_SLOTS", slots))
            );
            assert_eq!(spec["tolerations"][0]["key"] == GPU, limit != 0);
            let unpinned = json!({"requests": {"cpu": "2999m"}, "limits": {"cpu": "2999m"}});
            let expected = if limit == 0 { json!({"limits": {"cpu": 3}}) } else { unpinned };
            assert_eq!(spec["initContainers"][0]["resources"], expected);
        }
    }

    #[test]
    fn the_users_own_settings_win() {
        let spec = pod_of(|spec| {
            spec["containers"][0]["volumeMounts"] = json!([{"name": "mine", "mountPath": "/dev/shm/"}]);
            spec["containers"][0]["resources"] = json!({"limits": {GPU: 1}});
            spec["tolerations"] = json!([{"key": GPU, "value": "mine"}]);
            (spec["hostNetwork"], spec["dnsPolicy"]) = (json!(true), json!("None"));
        });
        let spec = spec.unwrap();
        assert_eq!(spec["tolerations"], json!([{"key": GPU, "value": "mine"}]));
        assert!(spec["dnsPolicy"] == "None" && !spec.to_string().contains("roundel-shm"));
    }

    #[test]
    fn the_installer_has_a_seccomp_profile_only_if_the_trainer_has_one() {
        for profile in [Value::Null, json!({"type": "RuntimeDefault"})] {
            let spec =
                pod_of(|spec| spec["containers"][0]["securityContext"]["seccompProfile"] = profile.clone());
            assert_eq!(spec.unwrap()["initContainers"][0]["securityContext"]["seccompProfile"], profile);
        }
    }

    #[test]
    fn no_value_of_the_wrong_kind_panics() {
        assert_eq!(
            pod_of(|spec| spec["volumes"] = json!("data")),
            Err("spec.template.spec.volumes must be a list.".into())
        );
        for odd in [json!("x"), json!(1.5), json!([1]), json!({"0": {}}), json!({"limits": []}), json!(true)]
        {
            for field in ["env", "volumeMounts", "resources", "command", "args", "name"] {
                let outcome = pod_of(|spec| spec["containers"][0][field] = odd.clone());
                assert!(outcome.err().is_none_or(|error| error.contains(&format!("containers[0].{field}"))));
            }
            for field in ["containers", "initContainers", "securityContext", "hostNetwork", "affinity"] {
                assert!(
                    pod_of(|spec| spec[field] = odd.clone()).err().is_none_or(|error| error.contains(field))
                );
            }
        }
    }
}
