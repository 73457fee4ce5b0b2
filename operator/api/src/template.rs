//! The schema of the pod template. It spells out only what the rules read and keeps every other
//! field, so it suits newer clusters and stays small enough for client-side `kubectl apply`.

use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

pub(crate) fn schema(_: &mut SchemaGenerator) -> Schema {
    let strings =
        |description| json!({"description": description, "type": "array", "items": {"type": "string"}});
    let map = |description| json!({"description": description, "type": "object", "additionalProperties": {"type": "string"}});
    let container = open_object(
        "A container. See `kubectl explain pod.spec.containers` for its other fields.",
        &["name", "image"],
        json!({
            "name": {"description": "The container's name.", "type": "string", "minLength": 1},
            "image": {"description": "The container's image.", "type": "string", "minLength": 1},
            "command": strings("The program to run. The first container must have one."),
            "args": strings("Arguments that follow the command."),
        }),
    );
    let containers = json!({
        "description": "The first container trains. Any others are sidecars, and do not keep the job from finishing.",
        "type": "array",
        "minItems": 1,
        "items": container,
        "x-kubernetes-validations": [{
            "rule": "size(self) == 0 || (has(self[0].command) && size(self[0].command) > 0)",
            "message": "containers[0].command is required, such as [python, train.py], because the image's entrypoint is not used",
        }],
    });
    json_schema!({
        "type": "object",
        "x-kubernetes-preserve-unknown-fields": true,
        "required": ["spec"],
        "properties": {
            "metadata": open_object(
                "Metadata for each worker pod.",
                &[],
                json!({"labels": map("Labels for each worker pod."), "annotations": map("Annotations for each worker pod.")}),
            ),
            "spec": open_object(
                "An ordinary pod spec; see `kubectl explain pod.spec`. Its restartPolicy is always Never.",
                &["containers"],
                json!({"containers": containers}),
            ),
        },
    })
}

fn open_object(description: &str, required: &[&str], properties: Value) -> Value {
    let mut object = json!({
        "description": description,
        "type": "object",
        "x-kubernetes-preserve-unknown-fields": true,
        "properties": properties,
    });
    if !required.is_empty() {
        object["required"] = json!(required);
    }
    object
}
