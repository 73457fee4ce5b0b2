//! The queue from the threads that watch training processes to the event loop.

use std::sync::Arc;

use roundel_membership::{ProcessEvent, Slot};
use roundel_rendezvous::local::Channel;
use tokio::sync::mpsc;

/// A process that sends faster than the event loop handles its messages has to wait.
const MAX_QUEUED_EVENTS: usize = 1024;

/// One start of one slot's process. A thread may still speak of a process that has been replaced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ChildId {
    pub(crate) slot: Slot,
    pub(crate) serial: u64,
}

pub(crate) enum ChildEvent {
    Connected(Arc<Channel>),
    Message(ProcessEvent),
    Disconnected,
    OutputEnded,
}

/// The event loop's end of the queue.
pub(crate) struct ChildEvents {
    pub(crate) receiver: mpsc::Receiver<(ChildId, ChildEvent)>,
    sender: mpsc::Sender<(ChildId, ChildEvent)>,
    last_serial: u64,
}

impl ChildEvents {
    pub(crate) fn new() -> Self {
        let (sender, receiver) = mpsc::channel(MAX_QUEUED_EVENTS);
        Self { receiver, sender, last_serial: 0 }
    }

    /// The sender for a new process in `slot`.
    pub(crate) fn new_sender(&mut self, slot: Slot) -> ChildEventSender {
        self.last_serial += 1;
        ChildEventSender { child: ChildId { slot, serial: self.last_serial }, sender: self.sender.clone() }
    }
}

/// Sends the events of one process.
#[derive(Clone)]
pub(crate) struct ChildEventSender {
    pub(crate) child: ChildId,
    sender: mpsc::Sender<(ChildId, ChildEvent)>,
}

impl ChildEventSender {
    /// Blocks while the queue is full, so the event loop's own thread must not call it.
    pub(crate) fn send(&self, event: ChildEvent) {
        // Once the event loop has ended, nobody needs the event.
        let _ = self.sender.blocking_send((self.child, event));
    }
}
