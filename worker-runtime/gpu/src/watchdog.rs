//! Keeps the GPU's thread to its deadlines. CUDA and NCCL can block that thread behind a kernel that
//! waits for a dead peer, so this one calls neither.
#![expect(unsafe_code, reason = "it ends the process without running exit handlers")]

use std::convert::Infallible;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use crate::backend::Shared;
use crate::{Device, Error};

const TICK: Duration = Duration::from_millis(100);

// SAFETY: this is the C library's signature, and the call has no precondition.
unsafe extern "C" {
    safe fn _exit(code: std::ffi::c_int) -> !;
}

/// The GPU's thread holds this. The watchdog ends when it is dropped.
pub(crate) type Leash = Sender<Infallible>;

pub(crate) fn start(device: &'static Device, shared: Arc<Shared>) -> std::io::Result<Leash> {
    let (leash, held) = channel();
    let watch = move || {
        if is_overdue(&shared, &held) {
            give_up(device, &shared, &held);
        }
    };
    std::thread::Builder::new().name("roundel-watchdog".into()).spawn(watch)?;
    Ok(leash)
}

fn outlasts(held: &Receiver<Infallible>, time: Duration) -> bool {
    held.recv_timeout(time) == Err(RecvTimeoutError::Timeout)
}

/// Returns `false` once the GPU's thread has ended, and `true` once it should have.
fn is_overdue(shared: &Shared, held: &Receiver<Infallible>) -> bool {
    let mut last_awaited = None;
    while outlasts(held, TICK) {
        let inbox = shared.inbox.lock();
        let (awaited, deadline) = (inbox.is_busy().then_some(inbox.run), inbox.deadline);
        drop(inbox);
        if deadline.is_some_and(|deadline| deadline + shared.options.abort_timeout <= Instant::now()) {
            return true;
        }
        if awaited.is_some() && shared.observer.is_alarmed() {
            shared.stop(Duration::ZERO);
        } else if awaited.is_some() && awaited == last_awaited {
            shared.observer.watch_peers();
        }
        last_awaited = awaited;
    }
    false
}

/// The script gets an error first, so that it can save what it holds in host memory.
fn give_up(device: &Device, shared: &Arc<Shared>, held: &Receiver<Infallible>) {
    let timeout = shared.options.abort_timeout;
    let cause = format!("its collectives could not be aborted within {} s", timeout.as_secs());
    device.is_wedged.store(true, Ordering::SeqCst);
    let (error, shared) = (Error::Fatal(cause.clone()), shared.clone());
    // Failing a request destroys its events, which can block too.
    let _ = std::thread::Builder::new().spawn(move || {
        shared.end(&error);
        shared.observer.failed(&error);
    });
    if outlasts(held, timeout) {
        let _ =
            writeln!(std::io::stderr(), "roundel: ending the process, because the GPU is stuck: {cause}.");
        // CUDA's exit handlers would wait for the GPU.
        _exit(1);
    }
}
