//! What rank 0 has found out about all ranks. One report carries it, however large the job is.

use serde::{Deserialize, Serialize};

use crate::{MembershipId, Rank, bounded_list};

/// A job's stalls and stragglers, and what its collectives cost.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Diagnosis {
    /// The membership whose ranks are meant.
    #[serde(rename = "epoch")]
    pub membership_id: MembershipId,
    /// Set while a collective is overdue.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stall: Option<Stall>,
    /// Ranks that have kept the others waiting over many steps.
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "bounded_list::deserialize")]
    pub slow: Vec<Rank>,
    /// Each rank's totals since the membership began, in rank order.
    #[serde(rename = "figures", default, skip_serializing_if = "Vec::is_empty")]
    pub counters: Vec<Counters>,
    /// Why GPU tensors go through host memory and not through NCCL, if they do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu_fallback: Option<String>,
}

impl Diagnosis {
    /// No more missing or slow ranks than this are named.
    pub const MAX_NAMED_RANKS: usize = 16;
    /// No more ranks than this have their counters reported.
    pub const MAX_COUNTERS: usize = 4096;
}

/// Collectives that some ranks have submitted long ago, and others have not.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stall {
    /// How long the oldest has waited.
    pub seconds: u64,
    /// How many ranks are missing.
    pub ranks: u32,
    /// The first of the missing ranks, up to [`Diagnosis::MAX_NAMED_RANKS`].
    #[serde(deserialize_with = "bounded_list::deserialize")]
    pub missing: Vec<MissingRank>,
}

/// A rank that others wait for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MissingRank {
    /// The rank.
    pub rank: Rank,
    /// What it has not submitted, the oldest first.
    #[serde(deserialize_with = "bounded_list::deserialize")]
    pub tensors: Vec<String>,
    /// It does not answer when asked what it has submitted, so it is frozen or cut off.
    pub silent: bool,
}

/// One rank's totals. They travel as a list, since names would be most of a large job's report.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "[u64; 4]", into = "[u64; 4]")]
pub struct Counters {
    /// Collectives that have ended.
    pub collectives: u64,
    /// The size of their inputs.
    pub bytes: u64,
    /// The sum of their times from submission to end.
    pub latency_nanoseconds: u64,
    /// The time in which at least one was submitted and not yet matched.
    pub wait_nanoseconds: u64,
}

impl From<[u64; 4]> for Counters {
    fn from([collectives, bytes, latency_nanoseconds, wait_nanoseconds]: [u64; 4]) -> Self {
        Self { collectives, bytes, latency_nanoseconds, wait_nanoseconds }
    }
}

impl From<Counters> for [u64; 4] {
    fn from(counters: Counters) -> Self {
        [counters.collectives, counters.bytes, counters.latency_nanoseconds, counters.wait_nanoseconds]
    }
}

/// The Unix socket on which rank 0 serves timelines within its pod. `port` is where rank 0 accepts its peers.
/// A client writes a number of seconds as four little-endian bytes, and reads a trace.
pub fn timeline_socket(port: u16) -> std::path::PathBuf {
    format!("/dev/shm/.roundel-timeline-{port}").into()
}
