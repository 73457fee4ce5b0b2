//! The end of communicators. Aborting one waits for the whole GPU, and destroying one for the other
//! ranks of its node. So each gets a thread of its own, and all end at once.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::cuda::Device;
use crate::error::Result;
use crate::host_wait::MAX_POLL_INTERVAL;
use crate::nccl::Communicator;

fn end_each(
    device: &'static Device,
    communicators: Vec<Communicator>,
    end: fn(Communicator),
) -> Vec<JoinHandle<Result<()>>> {
    let spawn = |each| std::thread::Builder::new().spawn(move || device.as_current(|| end(each)));
    communicators.into_iter().flat_map(spawn).collect()
}

/// Destroys communicators that have been finalized. No peer needs them then, so one that outlasts `timeout` is left to
/// its thread.
pub(crate) fn destroy(device: &'static Device, communicators: Vec<Communicator>, timeout: Duration) {
    let threads = end_each(device, communicators, Communicator::destroy);
    let started = Instant::now();
    while !threads.iter().all(JoinHandle::is_finished) && started.elapsed() < timeout {
        std::thread::sleep(MAX_POLL_INTERVAL);
    }
}

/// Aborts communicators. It succeeds once the stream is idle, so that its tensors' memory may be used
/// again. The watchdog bounds the wait.
pub(crate) fn abort(device: &'static Device, communicators: Vec<Communicator>) -> Result<()> {
    // NCCL 2.18 finds a call that is under way only on the thread that made it. There is one at most.
    let (in_call, idle) = communicators.into_iter().partition(Communicator::is_in_call);
    let threads = end_each(device, idle, drop);
    drop(in_call);
    for thread in threads {
        let _ = thread.join();
    }
    let end = device.record(device.collectives)?;
    while !end.has_passed()? {
        std::thread::sleep(MAX_POLL_INTERVAL);
    }
    Ok(())
}
