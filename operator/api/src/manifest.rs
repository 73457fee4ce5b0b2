use kube::CustomResourceExt;
use serde_json::{Value, json};

use crate::HorovodJob;

const NOTICE: &str = "# Generated from operator/api by `make crds`. Do not edit.\n";

/// The CustomResourceDefinition.
pub fn crd() -> Value {
    let mut crd = json!(HorovodJob::crd());
    let schema = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    tidy(schema);
    // Flux and `helm --wait` would take a job with no status for a healthy one.
    schema["properties"]["status"]["default"] = json!({"observedGeneration": -1});
    // To prune the CRD would delete every job.
    crd["metadata"]["annotations"] = json!({
        "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
        "kustomize.toolkit.fluxcd.io/prune": "disabled",
    });
    crd
}

/// Unwraps doc comments, and drops the unsigned formats, which Kubernetes warns about.
fn tidy(schema: &mut Value) {
    let Value::Object(fields) = schema else { return };
    if let Some(Value::String(description)) = fields.get_mut("description") {
        *description = description.replace('\n', " ");
    }
    if fields.get("format").and_then(Value::as_str).is_some_and(|format| format.starts_with("uint")) {
        fields.remove("format");
    }
    fields.values_mut().for_each(tidy);
}

/// Each generated file's path from the repository's root, and its content.
pub fn generated_files() -> Result<[(&'static str, String); 2], serde_saphyr::ser::Error> {
    let plain = crd();
    // Helm never upgrades a chart's crds/ folder, so this is a template. Deleting it would delete every job.
    let mut kept = plain.clone();
    kept["metadata"]["annotations"]["helm.sh/resource-policy"] = json!("keep");
    let (plain, kept) = (serde_saphyr::to_string(&plain)?, serde_saphyr::to_string(&kept)?);
    Ok([
        ("crds/roundel.dev_horovodjobs.yaml", format!("{NOTICE}{plain}")),
        (
            "charts/roundel/templates/crd.yaml",
            format!("{{{{- if .Values.crds.install }}}}\n{NOTICE}{kept}{{{{- end }}}}\n"),
        ),
    ])
}
