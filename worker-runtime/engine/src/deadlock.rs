//! Finds a rank that waits for peers who wait for it in another collective.
//!
//! A backward pass blocks until its gradients are reduced. A rank that made no such pass may block
//! in another collective meanwhile. The framework names the collectives that can be left waiting
//! like this, and its handler then takes part in them from within the other wait.

use std::sync::Arc;

use crate::operation::SetId;

/// A collective that lacks this rank, and holds a rank that this one waits for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Deadlock {
    /// The process set of that collective.
    pub set: SetId,
    /// Its name.
    pub name: Arc<str>,
}

/// What a waiting caller does about a [`Deadlock`].
#[derive(Clone)]
pub struct DeadlockHandler {
    /// The collectives to look out for. A rank that submits one must wait for it at once.
    pub names: Vec<Arc<str>>,
    /// Runs on the waiting thread, and may run collectives. If it returns `false`, the wait ends
    /// with [`Error::Interrupted`](crate::Error::Interrupted).
    pub resolve: Arc<dyn Fn(&Deadlock) -> bool + Send + Sync>,
}
