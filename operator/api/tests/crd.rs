//! The generated CRD, and jobs that earlier releases stored.

use std::path::Path;

use roundel_api::{HorovodJob, HorovodJobSpec, crd, generated_files};
use serde_json::{Value, json};

#[test]
fn the_generated_files_are_current() {
    for (path, content) in generated_files().unwrap() {
        let stored = std::fs::read_to_string(Path::new("../..").join(path)).unwrap();
        assert!(stored == content, "{path} is stale: run `make crds`");
    }
}

#[test]
fn every_way_to_install_keeps_the_crd_from_being_pruned() {
    for path in
        ["crds/roundel.dev_horovodjobs.yaml", "charts/roundel/templates/crd.yaml", "manifests/install.yaml"]
    {
        let text = std::fs::read_to_string(Path::new("../..").join(path)).unwrap();
        assert!(
            text.contains("Prune=false,Delete=false") && text.contains("fluxcd.io/prune: disabled"),
            "{path}"
        );
    }
}

fn undescribed(schema: &Value, path: &str) -> Vec<String> {
    let properties = schema.get("items").unwrap_or(schema)["properties"].as_object().into_iter().flatten();
    let visit = |(name, field): (&String, &Value)| {
        let path = format!("{path}.{name}");
        let described = field["description"].as_str().is_some_and(|text| !text.is_empty());
        undescribed(field, &path).into_iter().chain((!described).then_some(path))
    };
    properties.flat_map(visit).collect()
}

#[test]
fn every_field_has_a_description() {
    let schema = &crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    // The API server describes metadata itself, and allows no description there.
    assert_eq!(
        undescribed(schema, "").into_iter().filter(|path| !path.starts_with(".metadata")).collect::<Vec<_>>(),
        [""; 0]
    );
    assert_eq!(undescribed(&json!({"properties": {"bare": {}}}), ""), [".bare"]);
}

#[test]
fn replicas_are_clamped_and_zero_pauses() {
    let wanted = |replicas: u32| {
        let spec = json!({"replicas": replicas, "minReplicas": 2, "maxReplicas": 4, "template": {}});
        serde_json::from_value::<HorovodJobSpec>(spec).unwrap().wanted_workers()
    };
    assert_eq!([0, 1, 3, 9].map(wanted), [0, 2, 3, 4]);
}

/// Never change a file under `stored/`. Add one when the stored form grows.
#[test]
fn stored_jobs_open_whole() {
    for text in [
        include_str!("stored/v1.json"),
        include_str!("stored/v1-elastic.json"),
        include_str!("stored/v1-checkpoint.json"),
        include_str!("stored/v1-gang.json"),
        include_str!("stored/v1-pod-group.json"),
        include_str!("stored/v1-holdup.json"),
        include_str!("stored/v1-failed-joins.json"),
        include_str!("stored/v1-terminations.json"),
        include_str!("stored/v1-expired-failures.json"),
        include_str!("stored/v1-rollout.json"),
        include_str!("stored/v1-overdue-gang.json"),
        include_str!("stored/v1-assigned-queue.json"),
    ] {
        let stored: Value = serde_json::from_str(text).unwrap();
        assert_eq!(json!(serde_json::from_value::<HorovodJob>(stored.clone()).unwrap()), stored);
    }
}
