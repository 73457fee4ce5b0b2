//! Tensors and their memory, on the host or on a GPU.

use std::any::Any;

use roundel_collectives::{DataType, Segments};
use roundel_gpu::{Device, Event, LastingMemory, Stream};
use serde::{Deserialize, Serialize};

/// A tensor's type and shape. Its elements are contiguous, in row-major order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// The type of its elements.
    pub dtype: DataType,
    /// Empty for a scalar.
    pub shape: Vec<usize>,
}

impl Layout {
    /// Its size in memory.
    pub fn bytes(&self) -> usize {
        self.shape.iter().fold(self.dtype.size(), |bytes, extent| bytes.saturating_mul(*extent))
    }

    pub(crate) fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// The same layout with another first dimension.
    pub(crate) fn with_rows(&self, rows: usize) -> Self {
        let shape = [rows].into_iter().chain(self.shape.iter().skip(1).copied()).collect();
        Self { dtype: self.dtype, shape }
    }
}

/// Memory that the processor can reach.
pub trait HostMemory: Send {
    /// All of it.
    fn bytes(&mut self) -> &mut [u8];

    /// How many bytes it has.
    fn length(&mut self) -> usize {
        self.bytes().len()
    }

    /// Its parts, if [`bytes`](Self::bytes) would have to gather them.
    fn segments(&mut self) -> Option<Segments<'_>> {
        None
    }

    /// Writes back what [`bytes`](Self::bytes) has gathered. The engine calls this when a request succeeds.
    fn flush(&mut self) {}
}

impl HostMemory for Vec<u8> {
    fn bytes(&mut self) -> &mut [u8] {
        self
    }
}

/// Memory on a GPU.
pub struct DeviceMemory {
    /// Where it starts.
    pub address: usize,
    /// The device's ordinal.
    pub device: u32,
    /// The framework's stream. The engine uses the memory after the work that is queued there.
    pub stream: usize,
    /// Keeps the memory alive.
    pub owner: Box<dyn Any + Send>,
    /// Set if all ranks will use this same memory for many collectives.
    pub lasting: Option<LastingMemory>,
}

/// Where a tensor's elements are.
pub enum Buffer {
    /// In main memory.
    Host(Box<dyn HostMemory>),
    /// On a GPU.
    Device(DeviceMemory),
}

impl Buffer {
    /// The ordinal of its GPU, if it is on one.
    pub(crate) fn device(&self) -> Option<u32> {
        match self {
            Self::Host(_) => None,
            Self::Device(memory) => Some(memory.device),
        }
    }

    /// Its bytes, or none if it is on a GPU.
    pub(crate) fn host_bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Host(memory) => memory.bytes(),
            Self::Device(_) => &mut [],
        }
    }

    pub(crate) fn host_memory(&mut self) -> Option<&mut dyn HostMemory> {
        match self {
            Self::Host(memory) => Some(&mut **memory),
            Self::Device(_) => None,
        }
    }

    /// Its address on the GPU, or 0 if it is in host memory.
    pub(crate) fn device_address(&self) -> u64 {
        match self {
            Self::Host(_) => 0,
            Self::Device(memory) => memory.address as u64,
        }
    }

    pub(crate) fn take_lasting(&mut self) -> Option<LastingMemory> {
        let Self::Device(memory) = self else { return None };
        memory.lasting.take()
    }

    /// Takes what keeps GPU memory alive, for a holder that may outlast the request.
    pub(crate) fn take_owner(&mut self) -> Option<Box<dyn Any + Send>> {
        let Self::Device(memory) = self else { return None };
        Some(std::mem::replace(&mut memory.owner, Box::new(())))
    }
}

/// The engine holds a tensor until its operation has ended.
pub struct Tensor {
    /// Its type and shape.
    pub layout: Layout,
    /// Its elements.
    pub buffer: Buffer,
}

impl Tensor {
    /// Its elements, or nothing if they are on a device.
    pub fn host_bytes(&mut self) -> &mut [u8] {
        self.buffer.host_bytes()
    }

    pub(crate) fn is_on_device(&self) -> bool {
        self.buffer.device().is_some()
    }
}

/// Records an event on the stream of each GPU buffer. A buffer may be used once its event has passed.
pub(crate) fn record_ready_events<'a>(
    buffers: impl Iterator<Item = &'a Buffer>,
) -> roundel_gpu::Result<Vec<Event>> {
    let stream_of = |buffer: &Buffer| match buffer {
        Buffer::Host(_) => None,
        Buffer::Device(memory) => Some((memory.device, memory.stream)),
    };
    let mut streams: Vec<_> = buffers.filter_map(stream_of).collect();
    streams.dedup();
    streams.into_iter().map(|(device, stream)| Device::get(device)?.record(Stream(stream))).collect()
}
