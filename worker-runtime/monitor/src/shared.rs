//! What the monitor's thread shares with the script's.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use roundel_collectives::Rank;
use roundel_engine::EngineControl;
use roundel_engine::tracker::OpTracker;
use roundel_membership::{Diagnosis, MembershipId};

use crate::options::Options;
use crate::timeline::Timeline;

/// No thread holds two of these locks at once, nor one of them and the tracker's.
pub(crate) struct Shared {
    pub(crate) membership_id: MembershipId,
    pub(crate) rank: Rank,
    pub(crate) options: Options,
    /// Its waker is the one that wakes the monitor's thread, for any reason.
    pub(crate) tracker: Arc<OpTracker>,
    pub(crate) engine: EngineControl,
    pub(crate) timeline: Arc<Mutex<Timeline>>,
    pub(crate) report: Box<dyn Fn(Diagnosis) + Send + Sync>,
    /// Threads that wait for the end of the next status poll, at which their senders are dropped.
    pub(crate) poll_waiters: Mutex<Vec<mpsc::Sender<()>>>,
    pub(crate) stopping: AtomicBool,
}

impl Shared {
    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::SeqCst)
    }
}
