//! The accelerators that a worker asks for, and so how many processes it runs.

use roundel_api::MAX_SLOTS;
use serde_json::{Value, json};

use super::edit::append;
use super::quantities::thousandths;

const NVIDIA_GPU: &str = "nvidia.com/gpu";
const AMD_GPU: &str = "amd.com/gpu";
const MIG_PREFIX: &str = "nvidia.com/mig-";
/// Several of these may be shares of one device, or parts that one process drives together.
const UNCOUNTED_PREFIXES: [&str; 5] =
    ["nvidia.com/gpu.", "gpu.intel.com/", "habana.ai/", "google.com/tpu", "aws.amazon.com/neuron"];

fn limits(trainer: &Value) -> impl Iterator<Item = (&String, &Value)> {
    let given = trainer["resources"]["limits"].as_object().into_iter().flatten();
    given.filter(|(_, amount)| !amount.is_null() && count(amount) != Some(0))
}

fn count(amount: &Value) -> Option<u64> {
    amount.as_u64().or_else(|| amount.as_str()?.parse().ok())
}

/// The CPU of a container that has a device, if the kubelet's static CPU manager may give it cores of its own.
pub(super) fn pinned_millicores(trainer: &Value) -> Option<u128> {
    let [request, limit] =
        ["requests", "limits"].map(|bound| thousandths(&trainer["resources"][bound]["cpu"]));
    let has_device = limits(trainer).any(|(name, _)| name.contains('/'));
    limit.filter(|&limit| {
        has_device && limit > 0 && limit % 1000 == 0 && request.is_none_or(|request| request == limit)
    })
}

/// If `resource` is a GPU, the key of the taint that keeps other pods off its nodes.
fn taint_of(resource: &str) -> Option<&'static str> {
    match resource {
        AMD_GPU => Some(AMD_GPU),
        _ => (resource == NVIDIA_GPU || resource.starts_with(MIG_PREFIX)).then_some(NVIDIA_GPU),
    }
}

/// One for each GPU. The error asks for `slotsPerWorker` if the devices cannot be counted.
pub(super) fn slots(trainer: &Value) -> Result<u32, String> {
    let mut gpus = 0_u64;
    for (name, amount) in limits(trainer).filter(|(name, _)| taint_of(name).is_some()) {
        gpus = count(amount).map(|more| gpus.saturating_add(more)).filter(|all| *all <= MAX_SLOTS.into()).ok_or_else(|| {
            format!("spec.template.spec.containers[0].resources.limits: {name} must be a whole number up to {MAX_SLOTS}, not {amount}.")
        })?;
    }
    let has_claims = trainer["resources"]["claims"].as_array().is_some_and(|claims| !claims.is_empty());
    let mut several =
        limits(trainer).filter(|(_, amount)| count(amount) != Some(1)).map(|(name, _)| name.as_str());
    let uncounted = several.find(|name| UNCOUNTED_PREFIXES.iter().any(|prefix| name.starts_with(prefix)));
    match uncounted.or(has_claims.then_some("resources.claims")) {
        Some(what) if gpus == 0 => Err(format!(
            "Set spec.slotsPerWorker. Roundel cannot tell how many processes suit the training container's {what}."
        )),
        _ => Ok(gpus.max(1) as u32),
    }
}

pub(super) fn tolerate_gpu_nodes(spec: &mut Value) {
    let keys: Vec<_> = limits(&spec["containers"][0]).filter_map(|(name, _)| taint_of(name)).collect();
    for key in keys {
        if spec["tolerations"].as_array().into_iter().flatten().all(|own| own["key"] != key) {
            append(
                &mut spec["tolerations"],
                [json!({"key": key, "operator": "Exists", "effect": "NoSchedule"})],
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_of_any_make_are_counted_and_other_devices_need_a_number() {
        let claims = json!([{"name": "gpus"}]);
        for (resources, expected) in [
            (json!({"limits": {"amd.com/gpu": 2}}), Some(2)),
            (json!({"limits": {"nvidia.com/mig-1g.5gb": "2", "nvidia.com/mig-2g.10gb": 1}}), Some(3)),
            (json!({"limits": {"rdma/hca": 4, "cpu": "500m"}}), Some(1)),
            (json!({"limits": {"habana.ai/gaudi": 1}}), Some(1)),
            (json!({"limits": {"nvidia.com/gpu": 4}, "claims": claims}), Some(4)),
            (json!({"limits": {"habana.ai/gaudi": 8}}), None),
            (json!({"claims": claims}), None),
        ] {
            let slots = slots(&json!({"resources": resources}));
            assert_eq!(slots.as_ref().ok(), expected.as_ref(), "{resources}");
            assert!(slots.err().is_none_or(|error| error.starts_with("Set spec.slotsPerWorker")));
        }
    }
}
