//! Keeps the NCCL thread to its deadlines. CUDA and NCCL can block that thread behind a kernel that
//! waits for a dead peer, so the watchdog calls neither.
#![expect(unsafe_code, reason = "it ends the process without running exit handlers")]

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use crate::cuda::Device;
use crate::error::Error;
use crate::mailbox::Mailbox;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);

// SAFETY: this is the C library's signature, and the call has no precondition.
unsafe extern "C" {
    safe fn _exit(code: std::ffi::c_int) -> !;
}

/// The NCCL thread holds this. The watchdog ends when it is dropped.
pub(crate) type WatchdogGuard = Sender<Infallible>;

pub(crate) fn start(device: &'static Device, mailbox: Arc<Mailbox>) -> std::io::Result<WatchdogGuard> {
    let (guard, thread_end) = channel();
    let watchdog = Watchdog { device, mailbox, thread_end };
    std::thread::Builder::new().name("roundel-watchdog".into()).spawn(move || watchdog.run())?;
    Ok(guard)
}

struct Watchdog {
    device: &'static Device,
    mailbox: Arc<Mailbox>,
    /// Disconnects when the NCCL thread ends.
    thread_end: Receiver<Infallible>,
}

impl Watchdog {
    fn thread_outlasts(&self, time: Duration) -> bool {
        self.thread_end.recv_timeout(time) == Err(RecvTimeoutError::Timeout)
    }

    fn run(&self) {
        let Mailbox { state, observer, options, .. } = &*self.mailbox;
        let mut last_awaited = None;
        while self.thread_outlasts(CHECK_INTERVAL) {
            let state = state.lock();
            let awaited_task = state.is_busy().then_some(state.completed);
            let deadline = state.deadline;
            drop(state);
            if deadline.is_some_and(|deadline| deadline + options.abort_timeout <= Instant::now()) {
                return self.give_up();
            }
            if awaited_task.is_some() && observer.is_aborted() {
                self.mailbox.stop(Duration::ZERO);
            } else if awaited_task.is_some() && awaited_task == last_awaited {
                observer.watch_peers();
            }
            last_awaited = awaited_task;
        }
    }

    /// The script gets an error before the process ends, so that it can save what it holds in host memory.
    fn give_up(&self) {
        let timeout = self.mailbox.options.abort_timeout;
        self.device.mark_stuck();
        let mailbox = self.mailbox.clone();
        // Failing a request destroys its events, which can block too.
        let _ = std::thread::Builder::new().spawn(move || {
            let error = Error::abort_timed_out(timeout);
            mailbox.end(&error);
            mailbox.observer.failed(&error);
        });
        if self.thread_outlasts(timeout) {
            tracing::error!(
                "ending the process, because the GPU is stuck: {}.",
                Error::abort_timed_out(timeout)
            );
            // CUDA's exit handlers would wait for the GPU.
            _exit(1);
        }
    }
}
