//! This rank's record of its own operations: which are open, what they have cost, and their spans
//! while a timeline records.
//!
//! The engine writes to an [`OpTracker`], and `roundel-monitor` reads it from another thread. It is always
//! on, so each entry costs only a lock and a look at the clock. No other lock is taken while that one is held.

mod records;

use std::io;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use roundel_collectives::Waker;
use roundel_membership::Counters;
use rustc_hash::FxHashMap;

pub use self::records::{Batch, Executor, OpKey, Overdue, RankStatus, Span, Time, now};
use crate::request::Signature;
use crate::{Layout, Operation, SetId};

/// Spans that wait to be collected. More are counted and dropped.
const MAX_SPANS: usize = 16 << 10;
const MAX_NAME_BYTES: usize = 256;
/// A span of a group of tensors describes only the first of them.
const MAX_LAYOUTS: usize = 8;
/// A rank's status lists no more overdue operations than this, which is as many as a warning names.
pub const MAX_OVERDUE: usize = 6;

/// How much a tracker keeps for a timeline. Each level includes the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Recording {
    /// Nothing.
    Off,
    /// A [`Span`] for each operation.
    Spans,
    /// The start of each negotiation round too.
    SpansAndRounds,
}

/// Finds an operation in the tracker. One that was never opened has the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct OpId(u64);

struct OpenOp {
    set: SetId,
    name: Option<String>,
    verb: &'static str,
    /// A rank that has joined waits by choice, so a join is never overdue and costs nothing.
    is_join: bool,
    submitted: Time,
    matched: Option<Time>,
    started: Option<(Time, Executor)>,
}

impl OpenOp {
    fn key(&self) -> OpKey {
        let name = match &self.name {
            Some(name) => name[..name.floor_char_boundary(MAX_NAME_BYTES)].into(),
            None => format!("{}.noname", self.verb),
        };
        OpKey { set: self.set, name }
    }
}

/// What the reader knows of recent operations. It lets the reader of an idle rank sleep with no deadline.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Reader {
    /// It has seen them all, and will look again by itself.
    #[default]
    UpToDate,
    /// An operation has opened or closed since it looked.
    Behind,
    /// It has seen them all, and looks again only when it is woken.
    Asleep,
}

#[derive(Default)]
struct State {
    open: FxHashMap<OpId, OpenOp>,
    last_id: u64,
    /// Open operations that wait for other ranks to submit them.
    unmatched: usize,
    /// Since when `unmatched` has been above zero.
    waiting_since: Time,
    counters: Counters,
    batch: Batch,
    gpu_fallback: Option<String>,
    reader: Reader,
}

impl State {
    fn stop_waiting(&mut self, at: Time) {
        self.unmatched -= 1;
        if self.unmatched == 0 {
            self.counters.wait_nanoseconds += at.saturating_sub(self.waiting_since);
        }
    }

    fn count(&mut self, bytes: u64, latency: u64) {
        let counters = &mut self.counters;
        counters.collectives += 1;
        counters.bytes = counters.bytes.wrapping_add(bytes);
        counters.latency_nanoseconds = counters.latency_nanoseconds.wrapping_add(latency);
    }
}

/// The record of one engine's operations. Its public methods are for its one reader.
pub struct OpTracker {
    state: Mutex<State>,
    /// A [`Recording`], outside the lock so that asking for it costs nothing.
    recording: AtomicU8,
    waker: Waker,
}

impl OpTracker {
    /// Wakes the reader at the first operation after [`is_busy`](Self::is_busy) has said no.
    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    /// Whether an operation is open, or has been since this was last asked.
    pub fn is_busy(&self) -> bool {
        let mut state = self.state.lock();
        let is_busy = state.reader == Reader::Behind || !state.open.is_empty();
        state.reader = if is_busy { Reader::UpToDate } else { Reader::Asleep };
        is_busy
    }

    /// Sets what [`take_batch`](Self::take_batch) will hold.
    pub fn set_recording(&self, recording: Recording) {
        self.recording.store(recording as u8, Ordering::Relaxed);
    }

    /// Whether spans are kept.
    pub fn is_recording(&self) -> bool {
        self.records(Recording::Spans)
    }

    /// Hands over what has been recorded.
    pub fn take_batch(&self) -> Batch {
        std::mem::take(&mut self.state.lock().batch)
    }

    /// This rank's status, with the open operations of each of `keys` counted. Operations are overdue
    /// from the age of `overdue_after`, and with `None` never.
    pub fn status(&self, overdue_after: Option<Duration>, keys: &[OpKey]) -> RankStatus {
        let state = self.state.lock();
        let at = now();
        let age = |op: &OpenOp| Duration::from_nanos(at.saturating_sub(op.submitted));
        let is_overdue = |op: &OpenOp| !op.is_join && overdue_after.is_some_and(|limit| age(op) >= limit);
        let mut overdue: Vec<_> = state.open.iter().filter(|(_, op)| is_overdue(op)).collect();
        overdue.sort_unstable_by_key(|(op_id, _)| **op_id);
        let overdue = overdue.into_iter().take(MAX_OVERDUE).map(|(_, op)| Overdue {
            key: op.key(),
            waited: age(op),
            matched: op.matched.is_some(),
        });
        let mut open_counts = vec![0; keys.len()];
        if !keys.is_empty() {
            for key in state.open.values().map(OpenOp::key) {
                if let Some(index) = keys.iter().position(|each| *each == key) {
                    open_counts[index] += 1;
                }
            }
        }
        let mut counters = state.counters;
        if state.unmatched > 0 {
            counters.wait_nanoseconds += at.saturating_sub(state.waiting_since);
        }
        RankStatus {
            counters,
            overdue: overdue.collect(),
            open_counts,
            joined: state.open.values().any(|op| op.is_join),
            gpu_fallback: state.gpu_fallback.clone(),
        }
    }
}

/// The engine's side.
impl OpTracker {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            state: Mutex::default(),
            recording: AtomicU8::new(Recording::Off as u8),
            waker: Waker::new()?,
        })
    }

    /// An operation has been submitted.
    pub(crate) fn open(&self, signature: &Signature, submitted: Time) -> OpId {
        let op = OpenOp {
            set: signature.set,
            name: signature.name.clone(),
            verb: signature.operation.verb(),
            is_join: signature.operation == Operation::Join,
            submitted,
            matched: None,
            started: None,
        };
        let mut state = self.state.lock();
        if !op.is_join {
            state.unmatched += 1;
            if state.unmatched == 1 {
                state.waiting_since = submitted;
            }
        }
        state.last_id += 1;
        let op_id = OpId(state.last_id);
        state.open.insert(op_id, op);
        self.notify_reader(&mut state);
        op_id
    }

    /// GPU tensors go through host memory, for this `cause`.
    pub fn note_gpu_fallback(&self, cause: &str) {
        self.state.lock().gpu_fallback = Some(cause.into());
    }

    /// A negotiation round starts.
    pub(crate) fn round(&self) {
        if self.records(Recording::SpansAndRounds) {
            let rounds = &mut self.state.lock().batch.rounds;
            if rounds.len() < MAX_SPANS {
                rounds.push(now());
            }
        }
    }

    /// All ranks have submitted these operations.
    pub(crate) fn matched(&self, op_ids: impl Iterator<Item = OpId>) {
        let at = now();
        let mut state = self.state.lock();
        for op_id in op_ids {
            let Some(op) = state.open.get_mut(&op_id) else { continue };
            if op.matched.replace(at).is_none() && !op.is_join {
                state.stop_waiting(at);
            }
        }
    }

    /// A back end starts to move these operations' data.
    pub(crate) fn started(&self, op_ids: impl Iterator<Item = OpId>, executor: Executor) {
        if self.is_recording() {
            let started = Some((now(), executor));
            let mut state = self.state.lock();
            for op_id in op_ids {
                if let Some(op) = state.open.get_mut(&op_id) {
                    op.started = started;
                }
            }
        }
    }

    /// An operation has completed or failed.
    pub(crate) fn close(&self, op_id: OpId, layouts: &[Layout], failed: bool) {
        let bytes = layouts.iter().map(|layout| layout.bytes() as u64).fold(0, u64::saturating_add);
        let ended = now();
        let mut state = self.state.lock();
        let Some(op) = state.open.remove(&op_id) else { return };
        if op.matched.is_none() && !op.is_join {
            state.stop_waiting(ended);
        }
        if !failed && !op.is_join {
            state.count(bytes, ended.saturating_sub(op.submitted));
        }
        self.notify_reader(&mut state);
        if !self.is_recording() {
            return;
        }
        if state.batch.spans.len() == MAX_SPANS {
            state.batch.dropped += 1;
            return;
        }
        state.batch.spans.push(Span {
            key: op.key(),
            verb: op.verb.into(),
            layouts: layouts.iter().take(MAX_LAYOUTS).cloned().collect(),
            bytes,
            submitted: op.submitted,
            matched: op.matched,
            started: op.started,
            ended,
            failed,
        });
    }

    /// An allreduce that was never opened has completed within its round. It spent all its time waiting
    /// for the other ranks.
    pub(crate) fn record_fast_path(&self, bytes: usize, took: Duration) {
        let took = took.as_nanos() as u64;
        let mut state = self.state.lock();
        state.count(bytes as u64, took);
        state.counters.wait_nanoseconds += took;
        self.notify_reader(&mut state);
    }

    fn records(&self, level: Recording) -> bool {
        self.recording.load(Ordering::Relaxed) >= level as u8
    }

    fn notify_reader(&self, state: &mut State) {
        if std::mem::replace(&mut state.reader, Reader::Behind) == Reader::Asleep {
            self.waker.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_reader_that_has_found_the_rank_idle_is_woken() {
        let tracker = OpTracker::new().unwrap();
        let wakes_reader = || {
            tracker.record_fast_path(4, Duration::ZERO);
            tracker.waker().take_wakeup()
        };
        assert!(!tracker.is_busy());
        assert!(wakes_reader());
        assert!(!wakes_reader());
        assert!(tracker.is_busy());
        assert!(!wakes_reader());
    }

    #[test]
    fn the_status_says_why_gpu_tensors_go_through_host_memory() {
        let tracker = OpTracker::new().unwrap();
        assert_eq!(tracker.status(None, &[]).gpu_fallback, None);
        tracker.note_gpu_fallback("no NCCL");
        assert_eq!(tracker.status(None, &[]).gpu_fallback.as_deref(), Some("no NCCL"));
    }
}
