//! Moves tensors between the GPU and pinned host memory, for ranks that cannot use NCCL.
#![expect(unsafe_code, reason = "pinned memory comes from the CUDA driver as a bare pointer")]

use std::ops::Range;
use std::sync::Arc;

use crate::cuda::{Buffer, Device, Event};
use crate::error::Result;
use crate::host_wait::HostWait;

const ALIGNMENT: usize = 64;
const MIN_ARENA_BYTES: usize = 1 << 20;

/// One allocation of pinned memory.
struct Arena {
    device: &'static Device,
    address: usize,
    bytes: usize,
}

impl Drop for Arena {
    fn drop(&mut self) {
        if self.device.is_stuck() {
            return;
        }
        // SAFETY: every piece of it is gone. A copy outlasts the call that queued it only if the device is stuck.
        let _ = self.device.call(|cuda| unsafe { (cuda.cuMemFreeHost)(self.address as *mut _) });
    }
}

/// One tensor's place in pinned memory.
pub struct Pinned {
    arena: Arc<Arena>,
    range: Range<usize>,
}

impl Pinned {
    /// Its bytes.
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: pieces do not overlap, and an arena is split again only when all have gone.
        unsafe {
            std::slice::from_raw_parts_mut(
                (self.arena.address + self.range.start) as *mut u8,
                self.range.len(),
            )
        }
    }
}

/// Copies tensors to the host and back. Pinning is slow, so one arena is kept, and grown when it must be.
///
/// Every call waits for its copies. If one fails and the device [is stuck](Device::is_stuck), the copies
/// may still run, so the caller must never free the memory that it has passed.
pub struct Staging {
    device: &'static Device,
    wait: HostWait,
    arena: Option<Arc<Arena>>,
}

impl Staging {
    /// It pins nothing yet.
    pub fn new(device: &'static Device, wait: HostWait) -> Self {
        Self { device, wait, arena: None }
    }

    fn split_arena(&mut self, lengths: impl Iterator<Item = usize> + Clone) -> Result<Vec<Pinned>> {
        let needed: usize = lengths.clone().map(|length| length.next_multiple_of(ALIGNMENT)).sum();
        let arena =
            match self.arena.take().filter(|arena| arena.bytes >= needed && Arc::strong_count(arena) == 1) {
                Some(arena) => arena,
                None => {
                    let bytes = needed.max(MIN_ARENA_BYTES).next_power_of_two();
                    let mut address = std::ptr::null_mut();
                    // SAFETY: it writes one pointer.
                    self.device.call(|cuda| unsafe { (cuda.cuMemHostAlloc)(&mut address, bytes, 0) })?;
                    // SAFETY: that many bytes have just been allocated.
                    unsafe { address.cast::<u8>().write_bytes(0, bytes) };
                    Arc::new(Arena { device: self.device, address: address as usize, bytes })
                }
            };
        let arena = self.arena.insert(arena);
        let piece = |start: &mut usize, length: usize| {
            let range = *start..*start + length;
            *start += length.next_multiple_of(ALIGNMENT);
            Some(Pinned { arena: arena.clone(), range })
        };
        Ok(lengths.scan(0, piece).collect())
    }

    /// Waits also if queueing failed, because the copies before the failure are under way.
    fn await_copies(&self, queued: Result<()>) -> Result<()> {
        self.wait.until_stream_is_idle(self.device, self.device.copies).and(queued)
    }

    /// Copies each address and length to the host, once all of `ready` have passed.
    pub fn download(&mut self, spans: &[(u64, usize)], ready: &[Event]) -> Result<Vec<Pinned>> {
        let device = self.device;
        let mut pieces = self.split_arena(spans.iter().map(|(_, length)| *length))?;
        // The host waits in place of the stream, because a copy that is queued could not be aborted.
        self.wait.until_ready(ready)?;
        let queued = pieces.iter_mut().zip(spans).filter(|(_, (_, length))| *length > 0).try_for_each(
            |(piece, (address, _))| {
                // SAFETY: the caller vouches for the span, and the copy ends before this returns.
                device.call(|cuda| unsafe {
                    let host = piece.bytes();
                    (cuda.cuMemcpyDtoHAsync_v2)(
                        host.as_mut_ptr().cast(),
                        *address,
                        host.len(),
                        device.copies.raw(),
                    )
                })
            },
        );
        self.await_copies(queued).map(|()| pieces)
    }

    /// Copies bytes to addresses on the GPU that no other stream is using.
    pub fn upload<'a>(&self, pieces: impl Iterator<Item = (u64, &'a [u8])>) -> Result<()> {
        let device = self.device;
        self.await_copies(pieces.filter(|(_, bytes)| !bytes.is_empty()).try_for_each(|(address, bytes)| {
            // SAFETY: the caller vouches for the address, and the copy ends before this returns.
            device.call(|cuda| unsafe {
                (cuda.cuMemcpyHtoDAsync_v2)(address, bytes.as_ptr().cast(), bytes.len(), device.copies.raw())
            })
        }))
    }

    /// Copies `bytes` into new device memory.
    pub fn upload_new(&self, bytes: &[u8]) -> Result<Buffer> {
        let device = self.device;
        let buffer = device.retry_if_full(|| Ok(()), || device.allocate(bytes.len(), device.copies))?;
        self.upload([(buffer.address, bytes)].into_iter()).map(|()| buffer)
    }
}
