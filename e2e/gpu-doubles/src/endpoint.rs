//! Messages between ranks, as files. Like NCCL, it never notices that a peer has died.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::ffi::violation;
use crate::machine::POLL_INTERVAL;

/// A channel's name, its sender, its receiver, and whether this is the sending end.
type ChannelEnd = (&'static str, usize, usize, bool);

/// One rank's end of a communicator. Each channel between two ranks keeps its order.
pub struct Endpoint {
    pub id: String,
    pub rank: usize,
    pub size: usize,
    pub aborted: AtomicBool,
    /// How many groups of collectives have started on the stream.
    pub kernels: AtomicU64,
    numbers: Mutex<HashMap<ChannelEnd, u64>>,
}

impl Endpoint {
    pub fn new(id: String, rank: usize, size: usize) -> Self {
        Self {
            id,
            rank,
            size,
            aborted: AtomicBool::new(false),
            kernels: AtomicU64::new(0),
            numbers: Mutex::default(),
        }
    }

    fn next_file(&self, channel: &'static str, from: usize, to: usize, sending: bool) -> PathBuf {
        let number = *self
            .numbers
            .lock()
            .entry((channel, from, to, sending))
            .and_modify(|number| *number += 1)
            .or_default();
        self.file(channel, from, to, number)
    }

    fn file(&self, channel: &str, from: usize, to: usize, number: u64) -> PathBuf {
        let folder =
            std::env::var_os("DOUBLE_FOLDER").unwrap_or_else(|| violation("DOUBLE_FOLDER is not set"));
        PathBuf::from(folder).join(format!("{}-{channel}-{from}-{to}-{number}", self.id))
    }

    pub fn send(&self, channel: &'static str, to: usize, bytes: &[u8]) {
        let file = self.next_file(channel, self.rank, to, true);
        let draft = file.with_extension("draft");
        std::fs::write(&draft, bytes)
            .and_then(|()| std::fs::rename(draft, file))
            .unwrap_or_else(|error| violation(&error.to_string()));
    }

    pub fn send_to_all(&self, channel: &'static str, bytes: &[u8]) {
        for to in 0..self.size {
            self.send(channel, to, bytes);
        }
    }

    pub fn first_message(&self, channel: &str, from: usize) -> Option<Vec<u8>> {
        std::fs::read(self.file(channel, from, self.rank, 0)).ok()
    }

    fn garbage_file(&self) -> PathBuf {
        self.file("garbage", 0, 0, self.kernels.load(Ordering::SeqCst))
    }

    /// An aborted kernel skips its copies, but still tells its peers that the data is there. So those
    /// that wait in the same kernel end with no error.
    pub fn pass_garbage_on(&self) {
        std::fs::write(self.garbage_file(), []).unwrap_or_else(|error| violation(&error.to_string()));
    }

    /// Gives `None` once the communicator is aborted, or a peer has passed garbage on.
    pub fn receive(&self, channel: &'static str, from: usize) -> Option<Vec<u8>> {
        let file = self.next_file(channel, from, self.rank, false);
        while !self.aborted.load(Ordering::SeqCst) {
            if let Ok(bytes) = std::fs::read(&file) {
                return std::fs::remove_file(file).ok().map(|()| bytes);
            }
            if self.garbage_file().exists() {
                break;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        None
    }

    pub fn receive_from_all(&self, channel: &'static str) -> Option<Vec<Vec<u8>>> {
        // Every channel is read, so that each keeps its count.
        let messages: Vec<_> = (0..self.size).map(|from| self.receive(channel, from)).collect();
        messages.into_iter().collect()
    }
}
