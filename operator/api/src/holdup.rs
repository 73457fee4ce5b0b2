use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Ranks that the others wait for.
#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holdup {
    /// RanksMissing if they have not submitted a collective that others have, or RanksSlow if they
    /// have kept the others waiting over many steps.
    pub reason: HoldupReason,
    /// The first 16 of them.
    pub ranks: Vec<u32>,
    /// The ranks with their pods, and the tensors that they have not submitted.
    pub message: String,
}

/// How ranks keep the others waiting.
#[derive(JsonSchema, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HoldupReason {
    /// They have not submitted a collective that others have.
    RanksMissing,
    /// They have been late over many steps.
    RanksSlow,
}
