use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// An elastic job has given up outdated workers, to make room for their successors.
#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    /// A hash of the spec that the successors are made from.
    pub template_hash: String,
    /// No more workers are given up until this many successors have the state.
    pub awaited_workers: u32,
}
