//! Changes to a pod's JSON that leave the user's own settings in place.

use serde_json::{Value, json};

pub(super) fn default(field: &mut Value, value: Value) {
    if field.is_null() {
        *field = value;
    }
}

pub(super) fn take_list(field: &mut Value) -> Vec<Value> {
    if let Value::Array(items) = field.take() { items } else { Vec::new() }
}

pub(super) fn append(field: &mut Value, items: impl IntoIterator<Item = Value>) {
    *field = take_list(field).into_iter().chain(items).collect();
}

/// Kubernetes would expand `$(NAME)` in the value.
pub(super) fn variable(name: &str, value: impl ToString) -> Value {
    json!({"name": name, "value": value.to_string().replace('$', "$$")})
}

pub(super) fn mount(spec: &mut Value, volume: Value, path: &str, read_only: bool) {
    append(
        &mut spec["containers"][0]["volumeMounts"],
        [json!({"name": volume["name"], "mountPath": path, "readOnly": read_only})],
    );
    append(&mut spec["volumes"], [volume]);
}
