//! A non-blocking communicator. One thread at a time holds it, which makes aborting safe.
#![expect(unsafe_code, reason = "calls into NCCL")]

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_uint, c_void};
use std::sync::Arc;

use super::abi::{Comm, Config, CudaStream, UINT8, UniqueId};
use super::library::Library;
use crate::cuda::Device;
use crate::error::Result;
use crate::task::LastingMemory;

/// NCCL registers whole pages. Frameworks put small tensors side by side, so a neighbour could count as
/// registered on some ranks only, which NCCL forbids.
const MIN_REGISTERED_BYTES: usize = 2 << 20;

/// What this rank needs to make its end of a communicator.
#[derive(Clone, Copy, Debug)]
pub struct CommInit {
    /// The same on all its ranks.
    pub id: UniqueId,
    /// This rank's index among them.
    pub position: usize,
    /// How many they are.
    pub size: usize,
}

/// One call of a group. Reductions are in place, and all else moves bytes. Roots are positions.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Call {
    AllReduce {
        at: u64,
        count: usize,
        kind: c_uint,
        op: c_uint,
    },
    Reduce {
        at: u64,
        count: usize,
        kind: c_uint,
        op: c_uint,
        root: usize,
    },
    /// `count` is each rank's.
    ReduceScatter {
        from: u64,
        to: u64,
        count: usize,
        kind: c_uint,
        op: c_uint,
    },
    AllGather {
        from: u64,
        to: u64,
        bytes: usize,
    },
    Broadcast {
        from: u64,
        to: u64,
        bytes: usize,
        root: usize,
    },
    Send {
        from: u64,
        bytes: usize,
        peer: usize,
    },
    Receive {
        to: u64,
        bytes: usize,
        peer: usize,
    },
}

impl Call {
    pub(crate) fn is_empty(&self) -> bool {
        match *self {
            Self::AllReduce { count, .. }
            | Self::Reduce { count, .. }
            | Self::ReduceScatter { count, .. } => count == 0,
            Self::AllGather { bytes, .. } | Self::Broadcast { bytes, .. } => bytes == 0,
            Self::Send { bytes, .. } | Self::Receive { bytes, .. } => bytes == 0,
        }
    }
}

/// Dropping it aborts whatever it is doing.
pub(crate) struct Communicator {
    nccl: &'static Library,
    comm: Comm,
    /// Whether a call has been made whose end has not been seen.
    is_in_call: Cell<bool>,
    /// The buffers that it has registered, each with NCCL's handle.
    registered: RefCell<Vec<(LastingMemory, *mut c_void)>>,
    pub(crate) position: usize,
    pub(crate) size: usize,
}

// SAFETY: NCCL lets any thread use a communicator, as long as no two do at once.
unsafe impl Send for Communicator {}

impl Communicator {
    /// It is usable once it [`is_idle`](Self::is_idle). The device must be current on this thread.
    pub(crate) fn start(nccl: &'static Library, init: &CommInit) -> Result<Self> {
        let CommInit { id, position, size } = *init;
        let mut communicator = Self {
            nccl,
            comm: Comm(std::ptr::null_mut()),
            is_in_call: Cell::new(true),
            registered: RefCell::default(),
            position,
            size,
        };
        let mut config = Config::NON_BLOCKING;
        // SAFETY: NCCL copies the id and the configuration before it returns.
        let code = unsafe {
            (nccl.functions.init)(&mut communicator.comm, size as c_int, id, position as c_int, &mut config)
        };
        nccl.check("setting up NCCL", code).map(|_| communicator)
    }

    /// Whether its last call has been queued on the stream. It fails if the communicator has.
    pub(crate) fn is_idle(&self) -> Result<bool> {
        let mut state = 0;
        // SAFETY: the communicator is alive, and this is allowed at any time.
        self.nccl.check("ncclCommGetAsyncError", unsafe {
            (self.nccl.functions.get_async_error)(self.comm, &mut state)
        })?;
        let is_idle = self.nccl.check("NCCL", state)?;
        if is_idle && self.is_in_call.replace(false) {
            // NCCL 2.23 to 2.25 keep the call in a list of this thread's until the communicator's next
            // one, and crash if another communicator is used first. Any call clears that list.
            // SAFETY: the communicator is alive and idle, and this writes one integer.
            self.nccl.check("ncclCommCount", unsafe { (self.nccl.functions.count)(self.comm, &mut 0) })?;
        }
        Ok(is_idle)
    }

    pub(crate) fn is_in_call(&self) -> bool {
        self.is_in_call.get()
    }

    /// Lets NCCL work on a buffer with no copy, where the hardware can. Every rank must do so before the
    /// same collective. It also gives up the buffers that nobody else holds any more.
    pub(crate) fn register(&self, memory: &LastingMemory, address: u64, bytes: usize) -> Result<()> {
        let Some(nccl) = &self.nccl.registration else { return Ok(()) };
        let mut registered = self.registered.borrow_mut();
        if bytes < MIN_REGISTERED_BYTES || registered.iter().any(|(known, _)| Arc::ptr_eq(known, memory)) {
            return Ok(());
        }
        while let Some(unused) = registered.iter().position(|(known, _)| Arc::strong_count(known) == 1) {
            // SAFETY: the communicator is alive and idle, and a collective on the buffer would hold it too.
            let code = unsafe { (nccl.deregister)(self.comm, registered[unused].1) };
            self.nccl.check("ncclCommDeregister", code)?;
            registered.swap_remove(unused);
        }
        let mut handle = std::ptr::null_mut();
        // SAFETY: the communicator is alive and idle, and keeps the memory alive from here on.
        let code = unsafe { (nccl.register)(self.comm, address as *mut c_void, bytes, &mut handle) };
        self.nccl.check("ncclCommRegister", code)?;
        registered.push((memory.clone(), handle));
        Ok(())
    }

    /// Issues `calls` as one group. The caller vouches for their memory, and waits for
    /// [`is_idle`](Self::is_idle) before it makes another call or queues anything on the stream.
    pub(crate) fn issue(&self, device: &Device, calls: &[Call]) -> Result<()> {
        let nccl = &self.nccl.functions;
        let comm = self.comm;
        let stream = CudaStream(device.collectives.0 as *mut c_void);
        let pointer = |address: u64| address as *mut c_void;
        // SAFETY: the communicator is alive and idle, and the caller vouches for the memory.
        let issue = |call: &Call| unsafe {
            match *call {
                Call::AllReduce { at, count, kind, op } => {
                    (nccl.all_reduce)(pointer(at), pointer(at), count, kind, op, comm, stream)
                }
                Call::Reduce { at, count, kind, op, root } => {
                    (nccl.reduce)(pointer(at), pointer(at), count, kind, op, root as c_int, comm, stream)
                }
                Call::ReduceScatter { from, to, count, kind, op } => {
                    (nccl.reduce_scatter)(pointer(from), pointer(to), count, kind, op, comm, stream)
                }
                Call::AllGather { from, to, bytes } => {
                    (nccl.all_gather)(pointer(from), pointer(to), bytes, UINT8, comm, stream)
                }
                Call::Broadcast { from, to, bytes, root } => {
                    (nccl.broadcast)(pointer(from), pointer(to), bytes, UINT8, root as c_int, comm, stream)
                }
                Call::Send { from, bytes, peer } => {
                    (nccl.send)(pointer(from), bytes, UINT8, peer as c_int, comm, stream)
                }
                Call::Receive { to, bytes, peer } => {
                    (nccl.receive)(pointer(to), bytes, UINT8, peer as c_int, comm, stream)
                }
            }
        };
        self.is_in_call.set(true);
        // SAFETY: the group is ended below, whatever fails in it.
        self.nccl.check("ncclGroupStart", unsafe { (nccl.group_start)() })?;
        let issued =
            calls.iter().try_for_each(|call| self.nccl.check("an NCCL collective", issue(call)).map(drop));
        // SAFETY: it ends the group above.
        issued.and(self.nccl.check("an NCCL collective", unsafe { (nccl.group_end)() }).map(drop))
    }

    /// Starts sending what peers still need. Once it is idle again, [`destroy`](Self::destroy) it.
    pub(crate) fn finalize(&self) -> Result<()> {
        self.is_in_call.set(true);
        // SAFETY: the communicator is alive and idle.
        self.nccl.check("ncclCommFinalize", unsafe { (self.nccl.functions.finalize)(self.comm) }).map(drop)
    }

    /// This can block until the other ranks of the node have done the same.
    pub(crate) fn destroy(self) {
        // SAFETY: it has been finalized, and is not used or dropped afterwards.
        unsafe { (self.nccl.functions.destroy)(self.comm) };
        self.registered.take();
        std::mem::forget(self);
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if !self.comm.0.is_null() {
            // SAFETY: it is non-blocking, and no other thread can be in a call on it.
            unsafe { (self.nccl.functions.abort)(self.comm) };
        }
    }
}
