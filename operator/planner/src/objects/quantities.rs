//! What pods ask for together, as the scheduler counts it.

use std::collections::BTreeMap;

use serde_json::{Value, json};

/// An amount of each resource, in thousandths.
type Amounts = BTreeMap<String, u128>;

/// The requests of `count` pods with this spec. What is no quantity is left out: the API server names it in the pod.
pub fn total_requests(spec: &Value, count: u32) -> Value {
    let containers = |field: &str| spec[field].as_array().into_iter().flatten();
    let (mut running, mut peak) = (Amounts::new(), Amounts::new());
    let mut start = |container: &Value, stays: bool| {
        for (name, amount) in requests(container) {
            let total = running.get(&name).unwrap_or(&0).saturating_add(amount);
            let highest = peak.entry(name.clone()).or_default();
            *highest = total.max(*highest);
            if stays {
                running.insert(name, total);
            }
        }
    };
    for init in containers("initContainers") {
        start(init, init["restartPolicy"] == "Always");
    }
    for container in containers("containers") {
        start(container, true);
    }
    peak.extend(requests(spec));
    let text = |amount: u128| match amount.saturating_mul(count.into()) {
        total if total % 1000 == 0 => (total / 1000).to_string(),
        total => format!("{total}m"),
    };
    peak.into_iter()
        .filter(|(_, amount)| *amount > 0)
        .map(|(name, amount)| (name, json!(text(amount))))
        .collect()
}

/// A request defaults to the limit.
fn requests(holder: &Value) -> Amounts {
    let given = ["limits", "requests"].into_iter().filter_map(|bound| holder["resources"][bound].as_object());
    given.flatten().filter_map(|(name, quantity)| Some((name.clone(), thousandths(quantity)?))).collect()
}

pub fn thousandths(quantity: &Value) -> Option<u128> {
    let text = quantity.as_str().map_or_else(|| quantity.to_string(), String::from);
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].into_iter().zip(-3..);
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].into_iter().zip(1..);
    let mut units = decimal
        .map(|(suffix, power)| (suffix, 1000_f64.powi(power + 1)))
        .chain(binary.map(|(suffix, power)| (suffix, 1000.0 * 1024_f64.powi(power))));
    units.find_map(|(suffix, unit)| {
        Some((text.strip_suffix(suffix)?.parse::<f64>().ok()? * unit).round() as u128)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sidecars_add_up_and_an_init_container_counts_only_if_it_is_the_largest() {
        let spec = json!({
            "initContainers": [
                {"restartPolicy": "Always", "resources": {"requests": {"cpu": "100m", "memory": "1.5Ki"}}},
                {"resources": {"requests": {"cpu": 1, "memory": "1Gi", "storage": "2e3"}}},
            ],
            "containers": [
                {"resources": {"requests": {"cpu": 1.5}, "limits": {"cpu": 8, "nvidia.com/gpu": "4", "memory": "1G"}}},
                {"resources": {"limits": {"cpu": "0.001", "odd": "many", "none": 0}}},
            ],
        });
        let memory = (3 * ((1 << 30) + 1536_u64)).to_string();
        assert_eq!(
            total_requests(&spec, 3),
            json!({"cpu": "4803m", "memory": memory, "nvidia.com/gpu": "12", "storage": "6000"})
        );
    }
}
