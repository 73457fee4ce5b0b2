//! The parts of an engine that all its threads use.

use std::sync::{Arc, OnceLock};

use crate::deadlock::DeadlockHandler;
use crate::failure::FailureLatch;
use crate::gpu_work::GpuWork;
use crate::queue::SubmissionQueue;
use crate::tracker::OpTracker;

/// Each part guards itself, and a clone refers to the same parts.
#[derive(Clone)]
pub(crate) struct Shared {
    pub(crate) queue: Arc<SubmissionQueue>,
    pub(crate) failure: Arc<FailureLatch>,
    pub(crate) gpu_work: Arc<GpuWork>,
    pub(crate) tracker: Arc<OpTracker>,
    pub(crate) deadlock_handler: Arc<OnceLock<DeadlockHandler>>,
}
