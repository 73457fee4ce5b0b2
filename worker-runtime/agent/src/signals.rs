//! The signals that end a worker, as the system delivers and sends them.

use std::io;

use roundel_membership::supervisor::Signal;
use tokio::signal::unix::{self, SignalKind};

/// Hears SIGTERM and SIGINT. Every listener in a process hears each signal.
pub(crate) struct SignalListener {
    terminate: unix::Signal,
    interrupt: unix::Signal,
}

impl SignalListener {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            terminate: unix::signal(SignalKind::terminate())?,
            interrupt: unix::signal(SignalKind::interrupt())?,
        })
    }

    /// Waits for the next signal. Safe to cancel.
    pub(crate) async fn next(&mut self) -> Signal {
        tokio::select! {
            biased;
            _ = self.terminate.recv() => Signal::Terminate,
            _ = self.interrupt.recv() => Signal::Interrupt,
        }
    }
}

pub(crate) fn system_signal(signal: Signal) -> rustix::process::Signal {
    match signal {
        Signal::Terminate => rustix::process::Signal::TERM,
        Signal::Interrupt => rustix::process::Signal::INT,
    }
}

/// Sends a signal to this process, and so to all its listeners.
pub(crate) fn raise(signal: Signal) {
    let _ = rustix::process::kill_process(rustix::process::getpid(), system_signal(signal));
}
