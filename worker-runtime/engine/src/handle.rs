//! How a caller learns of a request's end.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::deadlock::Deadlock;
use crate::error::{Error, Result};
use crate::request::Outcome;

#[derive(Default)]
enum State {
    #[default]
    Pending,
    /// Still pending, and the waiter has yet to hear of these.
    Deadlocked(Vec<Deadlock>),
    /// A back end's own thread will end it.
    OnGpu,
    Ended(Result<Outcome>),
    /// The outcome has been handed over.
    Taken,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    callback: Mutex<Option<Callback>>,
}

/// A submitted request. Dropping the handle does not cancel it.
#[derive(Clone, Default)]
pub struct Handle(Arc<Shared>);

/// Gets a request's outcome in place of a waiter. It runs on a thread of the engine, and must not block.
pub(crate) type Callback = Box<dyn FnOnce(Result<Outcome>) + Send>;

impl Handle {
    pub(crate) fn with_callback(callback: Callback) -> Self {
        Self(Arc::new(Shared { callback: Mutex::new(Some(callback)), ..Shared::default() }))
    }

    /// Whether waiting would return at once.
    pub fn is_done(&self) -> bool {
        matches!(*self.0.state.lock(), State::Ended(_) | State::Taken)
    }

    /// Whether running the progress engine can bring it further.
    pub(crate) fn needs_progress(&self) -> bool {
        matches!(*self.0.state.lock(), State::Pending)
    }

    pub(crate) fn is_on_gpu(&self) -> bool {
        matches!(*self.0.state.lock(), State::OnGpu)
    }

    pub(crate) fn mark_on_gpu(&self) {
        *self.0.state.lock() = State::OnGpu;
    }

    /// Replaces what a pending request's waiter has yet to hear.
    pub(crate) fn set_deadlocks(&self, deadlocks: Vec<Deadlock>) {
        let mut state = self.0.state.lock();
        match *state {
            State::Pending | State::Deadlocked(_) if deadlocks.is_empty() => *state = State::Pending,
            State::Pending | State::Deadlocked(_) => {
                *state = State::Deadlocked(deadlocks);
                self.0.changed.notify_all();
            }
            State::OnGpu | State::Ended(_) | State::Taken => {}
        }
    }

    /// Gives one at a time, because resolving it may end the others.
    pub(crate) fn take_deadlock(&self) -> Option<Deadlock> {
        let mut state = self.0.state.lock();
        let State::Deadlocked(deadlocks) = &mut *state else { return None };
        let deadlock = deadlocks.pop();
        if deadlocks.is_empty() {
            *state = State::Pending;
        }
        deadlock
    }

    pub(crate) fn resolve(&self, outcome: Result<Outcome>) {
        if let Some(callback) = self.0.callback.lock().take() {
            *self.0.state.lock() = State::Taken;
            return callback(outcome);
        }
        *self.0.state.lock() = State::Ended(outcome);
        self.0.changed.notify_all();
    }

    /// Gives `None` after the timeout, or as soon as there is a deadlock to take.
    pub(crate) fn take_within(&self, timeout: Duration) -> Option<Result<Outcome>> {
        let mut state = self.0.state.lock();
        if matches!(*state, State::Pending | State::OnGpu) {
            self.0.changed.wait_for(&mut state, timeout);
        }
        if matches!(*state, State::Pending | State::Deadlocked(_) | State::OnGpu) {
            return None;
        }
        match std::mem::replace(&mut *state, State::Taken) {
            State::Ended(outcome) => Some(outcome),
            _ => Some(Err(Error::Invalid("this handle has been waited for already".into()))),
        }
    }
}
