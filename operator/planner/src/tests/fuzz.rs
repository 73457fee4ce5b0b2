//! A job's owner controls what its agents report. Nothing that decodes may harm the operator.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;

fn full_report() -> Value {
    let exit = json!({"code": 1, "reason": "x", "cause": "Own", "at": 5, "last_lines": "x"});
    let checkpoints = json!({"saved": [5, 4], "resumed": 3, "damage": "x", "problem": "y", "tried_at": 2});
    let throughput =
        json!({"epoch": 1, "step": 9, "training_milliseconds": 8, "steps_per_hour": 7, "rolled_back": 6});
    let progress = json!({"epoch": 1, "activity": "Training", "synced": true});
    let stall =
        json!({"seconds": 5, "ranks": 1, "missing": [{"rank": 1, "tensors": ["x"], "silent": false}]});
    let diagnosis = json!({"epoch": 1, "stall": stall, "slow": [1], "figures": [[1, 2, 3, 4]]});
    json!({
        "host": {"address": "192.0.2.1", "ports": [1]}, "attempt": 1, "life": 0, "leaving": false,
        "silent": [{"peer": "192.0.2.1:1", "overdue": false}],
        "processes": [{"rank": 0, "trouble": {"Absent": "y"}, "exit": exit, "progress": progress, "pace": throughput, "saves": checkpoints, "diagnosis": diagnosis}],
    })
}

fn pointers(value: &Value, path: String) -> Vec<String> {
    let children: Vec<_> = match value {
        Value::Object(fields) => fields.iter().map(|(key, child)| (key.clone(), child)).collect(),
        Value::Array(items) => {
            items.iter().enumerate().map(|(index, child)| (index.to_string(), child)).collect()
        }
        _ => Vec::new(),
    };
    children
        .into_iter()
        .flat_map(|(key, child)| pointers(child, format!("{path}/{key}")))
        .chain([path.clone()])
        .collect()
}

fn extremes() -> Vec<Value> {
    let numbers = [0, 1, 2, u32::MAX.into(), i64::MAX as u64, u64::MAX, 253_402_200_000_000]
        .map(|number| json!(number));
    let texts =
        ["", "Waiting", "Left", "Connecting", "Stopped", &"é\n".repeat(50_000)].map(|text| json!(text));
    numbers.into_iter().chain(texts).chain([json!(null), json!(true), json!(i32::MIN), json!([])]).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

    #[test]
    fn no_report_panics_the_planner_or_makes_a_status_that_cannot_be_stored(
        elastic: bool,
        reports in prop::collection::vec((0..2_usize, any::<bool>(), prop::collection::vec((any::<Index>(), select(extremes())), 0..12)), 1..6),
    ) {
        let mut world = World::new(2, 3);
        world.job.spec.min_replicas = elastic.then_some(1);
        world.job.spec.checkpoint = serde_json::from_value(json!({"url": "s3://bucket"})).unwrap();
        world.job.spec.runtime.stall_timeout_seconds = Some(9);
        world.settle();
        for (index, has_exited, edits) in reports {
            let mut report = full_report();
            report["processes"][0]["exit"] = if has_exited { report["processes"][0]["exit"].take() } else { Value::Null };
            for (place, value) in edits {
                let mut edited = report.clone();
                *edited.pointer_mut(place.get::<String>(&pointers(&report, String::new()))).unwrap() = value;
                if serde_json::from_value::<Report>(edited.clone()).is_ok_and(|report| !report.host.ports.is_empty()) {
                    report = edited;
                }
            }
            *world.report(&world.name(index)) = serde_json::from_value(report).unwrap();
            for _ in 0..3 {
                world.observed.now = world.observed.now + Duration::from_secs(3);
                world.turn();
            }
            let status = json!(world.status());
            prop_assert!(status.to_string().len() < 64 << 10);
            for number in pointers(&status, String::new()).iter().filter_map(|at| status.pointer(at)?.as_u64()) {
                prop_assert!(i64::try_from(number).is_ok());
            }
        }
    }
}
