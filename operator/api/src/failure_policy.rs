use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a failure of the program means, by its exit code. As in a batch/v1 Job.
#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodFailurePolicy {
    /// The first rule that matches applies. If none does, the failure counts against backoffLimit.
    #[schemars(length(max = 20))]
    pub rules: Vec<FailureRule>,
}

/// One rule of a podFailurePolicy.
#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FailureRule {
    /// FailJob fails the job at once. Ignore retries without counting. Count counts against backoffLimit.
    pub action: FailureAction,
    /// Matched against the exit code of the rank that failed first.
    pub on_exit_codes: ExitCodes,
}

/// What to do about a failure.
#[derive(JsonSchema, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureAction {
    /// Fail the job at once.
    FailJob,
    /// Retry without counting.
    Ignore,
    /// Count it against backoffLimit.
    Count,
}

/// A set of exit codes.
#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExitCodes {
    /// In matches the codes in values. NotIn matches all others.
    pub operator: ExitCodeOperator,
    /// Exit codes. A process that a signal killed has 128 plus the signal's number.
    #[schemars(length(min = 1, max = 255), inner(range(min = 0, max = 255)))]
    pub values: Vec<i32>,
}

/// How exit codes are matched.
#[derive(JsonSchema, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExitCodeOperator {
    /// The code is listed.
    In,
    /// The code is not listed.
    NotIn,
}

impl PodFailurePolicy {
    pub(crate) fn action_on(&self, exit_code: i32) -> FailureAction {
        let matches = |rule: &&FailureRule| {
            let ExitCodes { operator, values } = &rule.on_exit_codes;
            values.contains(&exit_code) == (*operator == ExitCodeOperator::In)
        };
        self.rules.iter().find(matches).map_or(FailureAction::Count, |rule| rule.action)
    }
}
