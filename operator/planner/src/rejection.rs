#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Problem {
    /// The cluster lacks this CRD.
    NotInstalled(String),
    Rejected(String),
}

/// Why the API server turned a pod down.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub message: String,
    pub is_over_quota: bool,
}
