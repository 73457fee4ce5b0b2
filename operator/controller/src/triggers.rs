//! Asks for jobs to be reconciled.

use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use kube::core::DeserializeGuard;
use kube::runtime::reflector::ObjectRef;
use roundel_api::HorovodJob;
use roundel_planner::JobKey;

/// A job, or why it cannot be parsed. One such job must not end the watch of all.
pub type GuardedJob = DeserializeGuard<HorovodJob>;

/// The jobs that should be reconciled.
pub type Triggers = UnboundedReceiver<ObjectRef<GuardedJob>>;

#[derive(Clone)]
pub struct Waker(UnboundedSender<ObjectRef<GuardedJob>>);

impl Waker {
    pub fn new() -> (Self, Triggers) {
        let (sender, triggers) = mpsc::unbounded();
        (Self(sender), triggers)
    }

    pub fn wake(&self, job: &JobKey) {
        // The receiver is gone only while the operator ends.
        let _ = self.0.unbounded_send(ObjectRef::new(&job.name).within(&job.namespace));
    }
}
