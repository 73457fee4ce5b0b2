//! What a tracker reports, as it travels to rank 0's monitor, and the clock of its times.

use std::borrow::Cow;
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use roundel_membership::Counters;
use serde::{Deserialize, Serialize};

use crate::{Layout, SetId};

/// Nanoseconds since 1970, on a clock that never steps.
pub type Time = u64;

/// Reads the clock of all spans.
pub fn now() -> Time {
    static ORIGIN: LazyLock<(Instant, Time)> = LazyLock::new(|| {
        (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as Time)
    });
    ORIGIN.1 + ORIGIN.0.elapsed().as_nanos() as Time
}

/// What identifies an operation across ranks.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OpKey {
    /// Its process set.
    pub set: SetId,
    /// The start of its name. An operation with no name goes by its kind, as in `barrier.noname`.
    pub name: String,
}

/// What moved an operation's data, as far as a timeline tells them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Executor {
    /// Any back end but NCCL.
    Host,
    /// NCCL.
    Nccl,
}

/// One operation, from its submission to its end.
#[derive(Debug, Serialize, Deserialize)]
pub struct Span {
    /// Which operation.
    pub key: OpKey,
    /// Its kind, such as `allreduce`.
    pub verb: Cow<'static, str>,
    /// The first few of its inputs.
    pub layouts: Vec<Layout>,
    /// The size of all its inputs.
    pub bytes: u64,
    /// When this rank submitted it.
    pub submitted: Time,
    /// When a round showed that all ranks had submitted it, if one did.
    pub matched: Option<Time>,
    /// When its transfer started, and by what, if it had one.
    pub started: Option<(Time, Executor)>,
    /// When it completed or failed.
    pub ended: Time,
    /// Whether it ended in an error.
    pub failed: bool,
}

/// What a tracker has recorded since it was last asked.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    /// In the order of their ends.
    pub spans: Vec<Span>,
    /// How many later spans found no room.
    pub dropped: u64,
    /// When each negotiation round started.
    pub rounds: Vec<Time>,
}

impl Batch {
    /// Whether there is nothing to write.
    pub fn is_empty(&self) -> bool {
        self.spans.is_empty() && self.rounds.is_empty()
    }
}

/// An operation that has been open for too long.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Overdue {
    /// Which.
    pub key: OpKey,
    /// The time since this rank submitted it.
    pub waited: Duration,
    /// All ranks have submitted it, though some may have finished it.
    pub matched: bool,
}

/// What one rank is waiting for, and what its operations have cost.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RankStatus {
    /// Its totals since the engine started.
    pub counters: Counters,
    /// The oldest first.
    pub overdue: Vec<Overdue>,
    /// For each key that it was asked about, how many open operations it has.
    pub open_counts: Vec<usize>,
    /// Whether it waits in `hvd.join()`.
    pub joined: bool,
    /// Why its GPU tensors go through host memory, if they do.
    pub gpu_fallback: Option<String>,
}
