//! The layout of a link's memory. Each direction has a region: counters, request slots and a ring buffer.

use std::io;
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::transport::interface::MAX_REQUEST_BYTES;

pub(super) const RING_BYTES: usize = 512 << 10;
pub(super) const REQUEST_SLOTS: u64 = 4;
/// A multiple of every page size in use.
const COUNTERS_BYTES: usize = 64 << 10;
const RING_OFFSET: usize = COUNTERS_BYTES + REQUEST_SLOTS as usize * MAX_REQUEST_BYTES;
const REGION_BYTES: usize = RING_OFFSET + RING_BYTES;
const FILE_BYTES: usize = 2 * REGION_BYTES;
const MAPPED_BYTES: usize = REGION_BYTES + RING_BYTES;

/// Alone in its cache line and in the one prefetched with it.
#[repr(C, align(128))]
pub(super) struct Counter(pub(super) AtomicU64);

/// The region's *sender* writes to the ring and posts requests. Its *receiver* reads and replies.
#[repr(C)]
pub(super) struct Counters {
    pub(super) written: Counter,
    pub(super) read: Counter,
    /// Not zero while that end wants a byte on the socket.
    pub(super) receiver_sleeps: Counter,
    pub(super) sender_sleeps: Counter,
    pub(super) posted: Counter,
    pub(super) replied: Counter,
}

/// Which end of the link sends through a region.
#[derive(Clone, Copy)]
pub(super) enum Sender {
    Acceptor,
    Connector,
}

/// One direction's memory. The ring is mapped twice in a row, so that no run of its bytes wraps around.
pub(super) struct Region(NonNull<u8>);

// SAFETY: the mapping belongs to this value alone and is tied to no thread.
unsafe impl Send for Region {}

impl Region {
    pub(super) fn map(file: &OwnedFd, sender: Sender) -> io::Result<Self> {
        let start = match sender {
            Sender::Acceptor => 0,
            Sender::Connector => REGION_BYTES,
        };
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let base = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), MAPPED_BYTES, ProtFlags::empty(), MapFlags::PRIVATE)
        }?;
        let region = Self(NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?);
        let whole = (0, REGION_BYTES, start);
        let mirror = (REGION_BYTES, RING_BYTES, start + RING_OFFSET);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        for (at, length, offset) in [whole, mirror] {
            // SAFETY: this replaces only a part of the range that was reserved above.
            unsafe { mm::mmap(base.byte_add(at), length, access, flags, file, offset as u64) }?;
        }
        Ok(region)
    }

    #[inline]
    pub(super) fn counters(&self) -> &Counters {
        // SAFETY: the mapping starts on a page with the counters, for which any bits are valid.
        unsafe { self.0.cast().as_ref() }
    }

    /// The start of `RING_BYTES` mapped bytes, the first of which is the stream's byte `position`.
    #[inline]
    pub(super) fn ring_at(&self, position: u64) -> *mut u8 {
        self.0.as_ptr().wrapping_add(RING_OFFSET + position as usize % RING_BYTES)
    }

    /// The first `length` bytes of the slot that holds the request `number`.
    #[inline]
    pub(super) fn slot(&self, number: u64, length: usize) -> *mut [u8] {
        let offset = COUNTERS_BYTES + (number % REQUEST_SLOTS) as usize * MAX_REQUEST_BYTES;
        ptr::slice_from_raw_parts_mut(self.0.as_ptr().wrapping_add(offset), length.min(MAX_REQUEST_BYTES))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` reserved, and nothing borrowed from it outlives `self`.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), MAPPED_BYTES) };
    }
}

/// A file with room for both regions of a link.
#[cfg(target_os = "linux")]
pub(super) fn anonymous_file() -> io::Result<OwnedFd> {
    use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};
    let file = memfd_create("roundel-link", MemfdFlags::CLOEXEC)?;
    // Claiming the pages now turns a shortage into an error here, not a bus error later.
    fallocate(&file, FallocateFlags::empty(), 0, FILE_BYTES as u64)?;
    Ok(file)
}

/// A file with room for both regions of a link.
#[cfg(not(target_os = "linux"))]
pub(super) fn anonymous_file() -> io::Result<OwnedFd> {
    let file = tempfile::tempfile()?;
    file.set_len(FILE_BYTES as u64)?;
    Ok(file.into())
}
