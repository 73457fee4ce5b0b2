//! What every back end implements, and how one is chosen.

use std::sync::{Arc, Weak};
use std::time::Duration;

use roundel_collectives::{Group, Mesh, Rank};

use super::collective::{Collective, Results};
use crate::error::{Error, Result};
use crate::failure::StopCause;
use crate::operation::SetId;

const CAPTURE_NEEDS_NCCL: &str = "only NCCL's collectives can be captured in a CUDA graph, and only once \
    it has connected the ranks. Run a few steps before the capture.";

/// One way to run collectives. Every rank of a process set calls its back ends with the same collectives
/// in the same order. An `Err` from any method stops the engine, since the ranks are then out of step.
///
/// A back end that blocks the calling thread is aborted by the mesh's abort signal. One whose work goes
/// on after [`execute`](Self::execute) is aborted through its [`AsyncWork`].
pub(crate) trait Backend: Send {
    /// Finds out what [`supports`](Self::supports) needs to know, which may take talking to the set's
    /// other ranks. It is called for each collective that no earlier back end has taken.
    fn prepare(&mut self, _context: &mut Context<'_>, _collective: &Collective<'_, '_>) -> Result<()> {
        Ok(())
    }

    /// Whether it takes the collective. The answer must be the same on all ranks of the set.
    fn supports(&self, collective: &Collective<'_, '_>) -> Support;

    /// Runs or starts a collective that it supports.
    fn execute(
        &mut self,
        context: &mut Context<'_>,
        collective: &mut Collective<'_, '_>,
    ) -> Result<Execution>;

    /// Frees what it holds for a process set. All ranks of the set call this at the same point.
    fn release(&mut self, _set: SetId) {}

    /// The handle on its work, if it gives [`Execution::Deferred`].
    fn async_work(&self) -> Option<Arc<dyn AsyncWork>> {
        None
    }
}

/// A back end's answer to a collective.
pub(crate) enum Support {
    Yes,
    /// The next back end is asked.
    No,
    /// The settings forbid the later back ends too, for this reason.
    Refused(String),
}

impl From<bool> for Support {
    fn from(is_supported: bool) -> Self {
        if is_supported { Self::Yes } else { Self::No }
    }
}

/// Gets the outcome of a deferred collective, exactly once and on any thread.
pub(crate) type Completion = Box<dyn FnOnce(Result<Results>) + Send>;

/// What became of a collective.
pub(crate) enum Execution {
    Finished(Results),
    /// It runs on the back end's own thread, as soon as this is called with its completion.
    Deferred(Box<dyn FnOnce(Completion)>),
    /// No rank runs it, for this reason. The engine goes on.
    Refused(String),
}

/// The collectives that a back end runs on a thread of its own. Any thread may use this.
pub(crate) trait AsyncWork: Send + Sync {
    /// Names whom to tell of trouble. It is called once, before any collective.
    fn set_listener(&self, listener: Weak<dyn BackendListener>);
    /// Whether some collective has yet to run. One that was aborted counts for ever.
    fn is_busy(&self) -> bool;
    /// How many collectives it has been given.
    fn submitted(&self) -> u64;
    /// Whether the first `count` have run. It fails if they never will.
    fn has_run(&self, count: u64) -> Result<bool>;
    /// Takes no more collectives. Those that it has may run for `grace`, and are then aborted.
    fn abort(&self, grace: Duration);
    /// Waits until the thread has ended or been given up.
    fn join(&self);
}

/// How a back end's own threads reach the engine.
pub(crate) trait BackendListener: Send + Sync {
    /// A collective has been waiting for a while. The back end may never notice a dead peer, so the
    /// engine should watch its links.
    fn watch_peers(&self);
    /// Stops the engine. It answers no round after this returns.
    fn stop(&self, error: Error, cause: StopCause);
}

/// What a back end works with.
pub(crate) struct Context<'a> {
    pub(crate) mesh: &'a mut Mesh,
    /// The ranks of the collective's process set.
    pub(crate) members: &'a [Rank],
    /// The same ranks, with this one's position among them.
    pub(crate) group: Group<'a>,
    /// The back ends that are left to ask, in order. A back end sees only those after itself.
    pub(crate) backends: &'a mut [Box<dyn Backend>],
}

impl Context<'_> {
    /// Gives the collective to the first back end that supports it.
    pub(crate) fn execute(&mut self, collective: &mut Collective<'_, '_>) -> Result<Execution> {
        let mut remaining = &mut *self.backends;
        while let Some((backend, later)) = remaining.split_first_mut() {
            let mut context =
                Context { mesh: self.mesh, members: self.members, group: self.group, backends: later };
            if !collective.is_captured() {
                backend.prepare(&mut context, collective)?;
            }
            match backend.supports(collective) {
                Support::Yes if collective.is_captured() && backend.async_work().is_none() => {
                    return Ok(Execution::Refused(CAPTURE_NEEDS_NCCL.into()));
                }
                Support::Yes => return backend.execute(&mut context, collective),
                Support::Refused(reason) => return Ok(Execution::Refused(reason)),
                Support::No => remaining = later,
            }
        }
        Ok(Execution::Refused("no back end supports it.".into()))
    }

    /// Has a later back end run a collective in host memory, as a step of the caller's own.
    pub(crate) fn delegate(&mut self, collective: &mut Collective<'_, '_>) -> Result<Results> {
        match self.execute(collective)? {
            Execution::Finished(results) => Ok(results),
            Execution::Deferred(_) | Execution::Refused(_) => {
                unreachable!("back ends for host memory block, and the last one supports everything")
            }
        }
    }
}
