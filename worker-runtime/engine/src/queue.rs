//! Where callers put requests, and the progress engine takes them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use roundel_collectives::{Rank, Waker};
use roundel_gpu::Event;
use rustc_hash::FxHashSet;

use crate::caller::{Caller, UnnamedRequests};
use crate::error::{Error, Result};
use crate::failure::FailureLatch;
use crate::operation::SetId;
use crate::pending::PendingOp;
use crate::request::{Outcome, Output};
use crate::tensor::HostMemory;
use crate::tracker::{self, OpTracker};
use crate::validate;

#[derive(Default)]
struct State {
    /// Not yet taken by the progress engine.
    submitted: VecDeque<PendingOp>,
    named: FxHashSet<(SetId, String)>,
    unnamed: UnnamedRequests,
    /// How many requests in flight have GPU tensors.
    gpu_requests: usize,
    /// The members of each process set, against which requests are checked.
    sets: Vec<Arc<[Rank]>>,
    /// Whether the progress engine waits on its links, and needs the waker to notice a submission.
    needs_waker: bool,
}

/// Holds requests until the progress engine takes them, and knows which are *in flight*: submitted, and
/// not yet completed.
pub(crate) struct SubmissionQueue {
    state: Mutex<State>,
    /// Whether `submitted` holds any, for readers that should not take the lock.
    has_submissions: AtomicBool,
    pub(crate) waker: Waker,
    rank: Rank,
    failure: Arc<FailureLatch>,
    tracker: Arc<OpTracker>,
}

impl SubmissionQueue {
    pub(crate) fn new(
        rank: Rank,
        size: usize,
        failure: Arc<FailureLatch>,
        tracker: Arc<OpTracker>,
    ) -> Result<Self> {
        let state = Mutex::new(State { sets: vec![(0..size).map(Rank).collect()], ..State::default() });
        Ok(Self {
            state,
            has_submissions: AtomicBool::new(false),
            waker: Waker::new()?,
            rank,
            failure,
            tracker,
        })
    }

    pub(crate) fn submit(&self, mut op: PendingOp) -> Result<()> {
        let signature = &op.signature;
        let invalid = |problem: &str| Error::Invalid(format!("{signature}: {problem}"));
        let mut state = self.state.lock();
        // The latch is read under the lock. A stop sets it and then empties the queue, so it misses nothing.
        self.failure.check().map_err(|failure| failure.for_request(signature))?;
        validate::ranks(signature, self.rank, &state.sets).map_err(|problem| invalid(&problem))?;
        if let Some(name) = &signature.name
            && !state.named.insert((signature.set, name.clone()))
        {
            return Err(invalid(
                "it has the same name as another tensor that is still in flight. Give each its own name.",
            ));
        }
        if state.unnamed.enter(signature.set, signature.caller) == Caller::Racing {
            // It is still sent, so that every rank gets the error and later requests are matched in order.
            op.signature.caller = Caller::Racing;
            op.encoded = op.signature.encode()?;
        }
        op.op_id = self.tracker.open(&op.signature, tracker::now());
        state.gpu_requests += usize::from(op.signature.on_device);
        state.submitted.push_back(op);
        self.has_submissions.store(true, Ordering::Relaxed);
        if std::mem::take(&mut state.needs_waker) {
            self.waker.wake();
        }
        Ok(())
    }

    pub(crate) fn has_submissions(&self) -> bool {
        self.has_submissions.load(Ordering::Relaxed)
    }

    /// Moves all submissions to `taken`. If that is still empty and the caller `will_wait`, the next
    /// submission wakes the [`waker`](Self::waker).
    pub(crate) fn take(&self, taken: &mut VecDeque<PendingOp>, will_wait: bool) {
        let mut state = self.state.lock();
        taken.append(&mut state.submitted);
        self.has_submissions.store(false, Ordering::Relaxed);
        state.needs_waker = will_wait && taken.is_empty();
    }

    /// Ends a request. Its name is free again before its waiter hears of that.
    pub(crate) fn complete(&self, op: PendingOp, output: Result<Output>, pending: Option<Arc<Event>>) {
        let PendingOp { signature, mut tensors, handle, op_id, .. } = op;
        if output.is_ok() {
            tensors.iter_mut().filter_map(|tensor| tensor.buffer.host_memory()).for_each(HostMemory::flush);
        }
        self.tracker.close(op_id, &signature.layouts, output.is_err());
        let mut state = self.state.lock();
        state.gpu_requests -= usize::from(signature.on_device);
        if let Some(name) = signature.name {
            state.named.remove(&(signature.set, name));
        } else {
            state.unnamed.leave(signature.set, signature.caller);
        }
        drop(state);
        handle.resolve(output.map(|output| Outcome { tensors, output, pending }));
    }

    /// Lets a request pass by the queue, if no other is in flight. Unless this returns `false`, follow
    /// it with [`end_fast_path`](Self::end_fast_path) or [`adopt`](Self::adopt).
    pub(crate) fn begin_fast_path(&self, caller: Caller) -> bool {
        let mut state = self.state.lock();
        let is_idle = state.submitted.is_empty() && state.named.is_empty() && state.unnamed.is_empty();
        if is_idle {
            state.unnamed.enter(SetId::GLOBAL, caller);
        }
        is_idle
    }

    pub(crate) fn end_fast_path(&self, caller: Caller) {
        if caller != Caller::Any {
            self.state.lock().unnamed.leave(SetId::GLOBAL, caller);
        }
    }

    /// Counts a request that has left the fast path as in flight, until it is completed like any other.
    pub(crate) fn adopt(&self, op: &PendingOp) {
        if let Some(name) = &op.signature.name {
            self.state.lock().named.insert((op.signature.set, name.clone()));
        }
    }

    pub(crate) fn is_in_flight(&self, set: SetId, name: &str) -> bool {
        self.state.lock().named.contains(&(set, name.into()))
    }

    pub(crate) fn has_gpu_requests(&self) -> bool {
        self.state.lock().gpu_requests > 0
    }

    /// The members of each process set, by id.
    pub(crate) fn sets(&self) -> Vec<Arc<[Rank]>> {
        self.state.lock().sets.clone()
    }

    pub(crate) fn update_sets(&self, sets: Vec<Arc<[Rank]>>) {
        self.state.lock().sets = sets;
    }
}
