//! A link through two regions of shared memory. It makes a system call only to wake a sleeping peer.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;

use roundel_net::socket;
use rustix::event::{PollFd, PollFlags};
use socket2::Socket;

use super::region::{Counter, REQUEST_SLOTS, RING_BYTES, Region, Sender, anonymous_file};
use crate::transport::interface::{Direction, Link, Offer, Peer, SharedBuffer, Transport};

/// Progress is published this often, so that the receiver starts while the sender goes on.
const MAX_BURST_BYTES: usize = 64 << 10;
const MAX_PREFETCHED_BYTES: usize = 2 << 10;
const CACHE_LINE: usize = 64;

/// A hint, which never faults and which only x86-64 takes.
#[inline]
fn prefetch_for_writing(start: *mut u8, bytes: usize) {
    for line in (0..bytes).step_by(CACHE_LINE).map(|offset| start.wrapping_add(offset)) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: it changes neither memory nor registers.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(readonly, nostack, preserves_flags));
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = line;
    }
}

/// Links ranks on one host.
pub(in crate::transport) struct SharedMemory;

impl Transport for SharedMemory {
    fn name(&self) -> &'static str {
        "shared memory"
    }

    fn connects(&self, one: &Peer, other: &Peer) -> bool {
        one.host == other.host
    }

    fn accept(&self, socket: Socket) -> io::Result<(Box<dyn Link>, Offer)> {
        let file = anonymous_file()?;
        let link = SharedMemoryLink::map(socket, &file, Sender::Acceptor, Sender::Connector)?;
        Ok((Box::new(link), Offer { file: Some(file), ..Offer::default() }))
    }

    fn connect(&self, socket: Socket, offer: Offer) -> io::Result<Box<dyn Link>> {
        let file = offer.file.ok_or_else(|| io::Error::other("its shared memory did not arrive"))?;
        Ok(Box::new(SharedMemoryLink::map(socket, &file, Sender::Connector, Sender::Acceptor)?))
    }
}

struct SharedMemoryLink {
    socket: Socket,
    outgoing: Region,
    incoming: Region,
    written: u64,
    read: u64,
    /// How much the peer had read when last seen. Loading its counter afresh costs a cache miss.
    peer_read: u64,
    requests_posted: u64,
    replies_taken: u64,
    replies_given: u64,
    is_closed: bool,
}

impl SharedMemoryLink {
    fn map(socket: Socket, file: &OwnedFd, this_end: Sender, other_end: Sender) -> io::Result<Self> {
        Ok(Self {
            socket,
            outgoing: Region::map(file, this_end)?,
            incoming: Region::map(file, other_end)?,
            written: 0,
            read: 0,
            peer_read: 0,
            requests_posted: 0,
            replies_taken: 0,
            replies_given: 0,
            is_closed: false,
        })
    }

    #[inline]
    fn wake_peer_if(&self, sleeps: &Counter) {
        if sleeps.0.load(SeqCst) != 0 && sleeps.0.swap(0, SeqCst) != 0 {
            // A full socket wakes the peer anyway, and a closed one is noticed by `on_ready`.
            let _ = socket::send(&self.socket, &[0]);
        }
    }

    fn free_bytes(&self) -> usize {
        RING_BYTES.saturating_sub(self.written.wrapping_sub(self.peer_read) as usize)
    }

    /// Called only when a call can move nothing, so that what the peer wrote before it left is delivered.
    fn check_open(&self) -> io::Result<()> {
        if self.is_closed { Err(socket::closed()) } else { Ok(()) }
    }
}

impl Link for SharedMemoryLink {
    fn send(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let counters = self.outgoing.counters();
        let wanted = bytes.len().min(MAX_BURST_BYTES);
        if self.free_bytes() < wanted {
            self.peer_read = counters.read.0.load(SeqCst);
        }
        let count = wanted.min(self.free_bytes());
        if count == 0 {
            return self.check_open().map(|()| 0);
        }
        // SAFETY: `count` is at most the free room, which the peer does not read until `written` moves.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), self.outgoing.ring_at(self.written), count) };
        self.written += count as u64;
        counters.written.0.store(self.written, SeqCst);
        self.wake_peer_if(&counters.receiver_sleeps);
        // The next message is probably as long. Its cache lines can come while this one is answered.
        let ahead = count.min(MAX_PREFETCHED_BYTES).min(self.free_bytes());
        prefetch_for_writing(self.outgoing.ring_at(self.written.next_multiple_of(CACHE_LINE as u64)), ahead);
        Ok(count)
    }

    #[inline]
    fn peek(&mut self, min_bytes: usize) -> io::Result<&[u8]> {
        let unread = self.incoming.counters().written.0.load(SeqCst).wrapping_sub(self.read) as usize;
        if unread < min_bytes {
            self.check_open()?;
        }
        // SAFETY: the peer has written these bytes, and leaves them alone until `read` moves.
        Ok(unsafe {
            std::slice::from_raw_parts(self.incoming.ring_at(self.read), unread.min(MAX_BURST_BYTES))
        })
    }

    #[inline]
    fn consume(&mut self, count: usize) {
        self.read += count as u64;
        let counters = self.incoming.counters();
        counters.read.0.store(self.read, SeqCst);
        self.wake_peer_if(&counters.sender_sleeps);
    }

    fn request_wakeup(&self, direction: Direction) {
        let sleeps = match direction {
            Direction::Send => &self.outgoing.counters().sender_sleeps,
            Direction::Receive => &self.incoming.counters().receiver_sleeps,
        };
        sleeps.0.store(1, SeqCst);
    }

    fn poll_fd(&self, _: Direction) -> PollFd<'_> {
        PollFd::new(&self.socket, PollFlags::IN)
    }

    fn on_ready(&mut self) {
        self.is_closed |= socket::receive(&self.socket, &mut [0; 64]).is_err();
    }

    fn shared_buffer(&mut self) -> Option<&mut dyn SharedBuffer> {
        Some(self)
    }
}

impl SharedBuffer for SharedMemoryLink {
    fn post_request(&mut self, length: usize, fill: &mut dyn FnMut(&mut [u8])) -> bool {
        if self.requests_posted - self.replies_taken == REQUEST_SLOTS {
            return false;
        }
        // SAFETY: the slot's last reply has been taken, and the peer leaves it alone until `posted` moves.
        fill(unsafe { &mut *self.outgoing.slot(self.requests_posted, length) });
        self.requests_posted += 1;
        let counters = self.outgoing.counters();
        counters.posted.0.store(self.requests_posted, SeqCst);
        self.wake_peer_if(&counters.receiver_sleeps);
        true
    }

    fn peek_request(&mut self, length: usize) -> io::Result<Option<&mut [u8]>> {
        if self.incoming.counters().posted.0.load(SeqCst) <= self.replies_given {
            return self.check_open().map(|()| None);
        }
        // SAFETY: the peer has filled the slot, and leaves it alone until `replied` moves.
        Ok(Some(unsafe { &mut *self.incoming.slot(self.replies_given, length) }))
    }

    fn reply(&mut self) {
        self.replies_given += 1;
        let counters = self.incoming.counters();
        counters.replied.0.store(self.replies_given, SeqCst);
        self.wake_peer_if(&counters.sender_sleeps);
    }

    fn take_reply(&mut self, length: usize) -> io::Result<Option<&[u8]>> {
        if self.outgoing.counters().replied.0.load(SeqCst) <= self.replies_taken {
            return self.check_open().map(|()| None);
        }
        self.replies_taken += 1;
        // SAFETY: the peer has returned the slot, and leaves it alone until it holds a new request.
        Ok(Some(unsafe { &*self.outgoing.slot(self.replies_taken - 1, length) }))
    }
}
