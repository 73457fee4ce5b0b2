//! The generated CRD, and jobs that earlier releases stored.

use std::path::Path;

use roundel_api::{HorovodJob, HorovodJobSpec, InternalState, crd, generated_files};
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
        serde_json::from_value::<HorovodJobSpec>(spec).unwrap().desired_workers()
    };
    assert_eq!([0, 1, 3, 9].map(wanted), [0, 2, 3, 4]);
}

/// Never change a file under `stored/`. Add one when the stored form changes. The planner's tests
/// check that each is migrated whole.
fn stored_jobs() -> Vec<Value> {
    let files = std::fs::read_dir("tests/stored").expect("the folder exists");
    let read =
        |path| serde_json::from_str(&std::fs::read_to_string(path).expect("it is text")).expect("it is JSON");
    files.flatten().map(|file| read(file.path())).collect()
}

#[test]
fn stored_jobs_open_whole() {
    for stored in stored_jobs() {
        let job: HorovodJob = serde_json::from_value(stored.clone()).unwrap();
        let internal = job.status.as_ref().unwrap().internal.clone().unwrap();
        let mut opened = json!(job);
        if internal.version == InternalState::WHOLE_STATUS {
            opened["status"] = serde_json::from_str(&internal.data).unwrap();
        }
        assert_eq!(opened, stored);
    }
}

/// The fields of `value` that the API server would prune, and those that it would miss.
fn misfits(schema: &Value, value: &Value, path: &str) -> Vec<String> {
    let mut found = Vec::new();
    for item in value.as_array().into_iter().flatten() {
        found.extend(misfits(&schema["items"], item, path));
    }
    let Some(fields) = value.as_object() else { return found };
    for (name, field) in fields {
        match schema["properties"].get(name) {
            Some(known) => found.extend(misfits(known, field, &format!("{path}.{name}"))),
            None if schema["x-kubernetes-preserve-unknown-fields"] == true => {}
            None => found.push(format!("{path}.{name} is pruned")),
        }
    }
    let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    found.extend(
        required.filter(|name| !fields.contains_key(*name)).map(|name| format!("{path}.{name} is missing")),
    );
    found
}

#[test]
fn the_schema_accepts_and_keeps_all_that_an_older_operator_writes() {
    let schema = &crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"];
    for stored in stored_jobs() {
        assert_eq!(misfits(schema, &stored["status"], ""), [""; 0]);
    }
    let odd = json!({"holdup": {"reason": "RanksSlow", "ranks": [], "odd": 1}});
    assert_eq!(misfits(schema, &odd, ""), [".holdup.odd is pruned", ".holdup.message is missing"]);
}
