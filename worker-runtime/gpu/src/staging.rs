//! Moves tensors between the GPU and pinned host memory, for ranks that cannot use NCCL.
#![expect(unsafe_code, reason = "pinned memory comes from the CUDA driver as a bare pointer")]

use std::ops::Range;
use std::sync::Arc;

use crate::{Buffer, Device, Event, Result};

const ALIGNMENT: usize = 64;

struct Arena {
    device: &'static Device,
    address: usize,
    bytes: usize,
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: every piece of it is gone, and no copy outlasts the call that queued it.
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
        // SAFETY: pieces do not overlap, and an arena is carved up again only when all have gone.
        unsafe {
            std::slice::from_raw_parts_mut(
                (self.arena.address + self.range.start) as *mut u8,
                self.range.len(),
            )
        }
    }
}

/// Pinning is slow, so one arena is kept, and grown when it must be. Every call waits for its copies.
pub struct Staging {
    device: &'static Device,
    arena: Option<Arc<Arena>>,
}

impl Staging {
    /// It pins nothing yet.
    pub fn new(device: &'static Device) -> Self {
        Self { device, arena: None }
    }

    fn carve(&mut self, lengths: impl Iterator<Item = usize> + Clone) -> Result<Vec<Pinned>> {
        let needed: usize = lengths.clone().map(|length| length.next_multiple_of(ALIGNMENT)).sum();
        let arena =
            match self.arena.take().filter(|arena| arena.bytes >= needed && Arc::strong_count(arena) == 1) {
                Some(arena) => arena,
                None => {
                    let bytes = needed.max(1 << 20).next_power_of_two();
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

    fn finish(&self, queued: Result<()>) -> Result<()> {
        queued.and(self.device.record(self.device.copies).and_then(|copied| copied.wait()))
    }

    /// Copies each address and length to the host, once all of `ready` have passed.
    pub fn download(&mut self, spans: &[(u64, usize)], ready: &[Event]) -> Result<Vec<Pinned>> {
        let (device, mut pieces) = (self.device, self.carve(spans.iter().map(|(_, length)| *length))?);
        ready.iter().try_for_each(|event| event.precede(device.copies))?;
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
        self.finish(queued).map(|()| pieces)
    }

    /// Copies bytes back to the addresses that [`download`](Self::download) was given.
    pub fn upload<'a>(&self, pieces: impl Iterator<Item = (u64, &'a [u8])>) -> Result<()> {
        let device = self.device;
        self.finish(pieces.filter(|(_, bytes)| !bytes.is_empty()).try_for_each(|(address, bytes)| {
            // SAFETY: the caller vouches for the address, and the copy ends before this returns.
            device.call(|cuda| unsafe {
                (cuda.cuMemcpyHtoDAsync_v2)(address, bytes.as_ptr().cast(), bytes.len(), device.copies.raw())
            })
        }))
    }

    /// Copies `bytes` into new device memory.
    pub fn upload_new(&self, bytes: &[u8]) -> Result<Buffer> {
        let device = self.device;
        let buffer = device.with_room(|| Ok(()), || device.allocate(bytes.len(), device.copies))?;
        self.upload([(buffer.address, bytes)].into_iter()).map(|()| buffer)
    }
}
