//! Which of the script's threads made a request that has no name.
//!
//! Such requests are matched in the order in which they are made. Threads have no order that all ranks
//! share, so a match of requests from different threads is refused instead of giving a wrong result.

use std::cell::Cell;
use std::thread::ThreadId;

use serde::{Deserialize, Serialize};

use crate::operation::{Operation, SetId};

thread_local! {
    static ROLE: Cell<Option<ThreadRole>> = const { Cell::new(None) };
    static THREAD: ThreadId = std::thread::current().id();
}

/// Stands for a thread's job in the script. Threads that do the same job on each rank have the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ThreadRole(pub u32);

impl ThreadRole {
    /// That of the current thread, if it has been given one. Otherwise it counts as the default.
    pub fn current() -> Option<Self> {
        ROLE.get()
    }

    /// Gives the current thread this role.
    pub fn assume(self) {
        ROLE.set(Some(self));
    }
}

/// What the other ranks hear of a request's thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Caller {
    /// The request is matched by its name, so its thread does not matter.
    Any,
    Thread(ThreadRole),
    /// Another thread of the same role has an unnamed request in flight, so their order is chance.
    Racing,
}

impl Caller {
    pub(crate) fn current(name: Option<&str>, operation: &Operation) -> Self {
        if name.is_some() || *operation == Operation::Join {
            return Self::Any;
        }
        Self::Thread(ThreadRole::current().unwrap_or_default())
    }
}

/// The unnamed requests that one thread has in flight in one process set.
struct InFlight {
    set: SetId,
    role: ThreadRole,
    thread: ThreadId,
    requests: usize,
}

/// Which thread of each role has unnamed requests in flight.
#[derive(Default)]
pub(crate) struct UnnamedRequests(Vec<InFlight>);

impl UnnamedRequests {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Counts a request of the current thread, and returns the caller to announce for it.
    pub(crate) fn enter(&mut self, set: SetId, caller: Caller) -> Caller {
        let Caller::Thread(role) = caller else { return caller };
        let thread = THREAD.with(|thread| *thread);
        match self.0.iter_mut().find(|entry| (entry.set, entry.role) == (set, role)) {
            Some(entry) if entry.thread != thread => return Caller::Racing,
            Some(entry) => entry.requests += 1,
            None => self.0.push(InFlight { set, role, thread, requests: 1 }),
        }
        caller
    }

    pub(crate) fn leave(&mut self, set: SetId, caller: Caller) {
        self.0.retain_mut(|entry| {
            if entry.set == set && Caller::Thread(entry.role) == caller {
                entry.requests -= 1;
            }
            entry.requests > 0
        });
    }
}
