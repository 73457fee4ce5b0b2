//! The CUDA driver, through cudarc. Its safe layer would own memory that is the framework's, so this
//! uses the layer below. No call here waits for the whole device.
#![expect(unsafe_code, reason = "calls into the CUDA driver")]

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::result::{self, DriverError, stream::StreamKind};
use cudarc::driver::sys::{self, CUresult};
use parking_lot::Mutex;

use crate::{Error, Result};

/// The first with every call that is made here. cudarc panics on a missing one.
const OLDEST_DRIVER: u32 = 11_040;

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        if error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            return Self::OutOfMemory;
        }
        let text = error.error_string().map_or("unknown error".into(), |text| text.to_string_lossy());
        Self::Fatal(format!("CUDA error {}: {text}", error.0 as u32))
    }
}

/// Such as 12040 for a driver of CUDA 12.4. This does not start the driver, so a fork stays safe.
pub fn driver_version() -> Result<u32> {
    // SAFETY: loading the driver runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::Unsupported("no CUDA driver (libcuda.so.1) was found".into()));
    }
    let mut version = 0;
    // SAFETY: the driver is present, and writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    match version as u32 {
        version if version < OLDEST_DRIVER => Err(Error::Unsupported(format!(
            "the CUDA driver has version {version}, and {OLDEST_DRIVER} is needed"
        ))),
        version => Ok(version),
    }
}

/// Loading may wait for running kernels, so all is loaded before any collective can be stuck.
fn load_kernels() -> std::result::Result<HashMap<String, usize>, DriverError> {
    let text = |text: String| CString::new(text).unwrap_or_default();
    // SAFETY: the PTX ends in a zero.
    let module = unsafe { result::module::load_data(text(crate::ptx()).as_ptr().cast()) }?;
    // SAFETY: the module is never unloaded.
    let find = |name: &String| unsafe { result::module::get_function(module, text(name.clone())) };
    crate::kernels::names().map(|name| find(&name).map(|function| (name, function as usize))).collect()
}

/// A stream's handle. 0 is the default stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(pub usize);

impl Stream {
    fn raw(self) -> sys::CUstream {
        self.0 as sys::CUstream
    }
}

/// The process's GPU. It lasts as long as the process, so epochs come and go at no cost.
#[derive(Debug)]
pub struct Device {
    ordinal: u32,
    context: usize,
    /// Equal for two ranks only if they share the GPU.
    pub uuid: [u8; 16],
    pub(crate) collectives: Stream,
    pub(crate) copies: Stream,
    /// Each kernel's function, by its name.
    kernels: HashMap<String, usize>,
    /// Aborted work has not ended, so nothing more would run on its stream.
    pub(crate) is_wedged: AtomicBool,
}

impl Device {
    /// The first call that succeeds decides which GPU that is.
    pub fn get(ordinal: u32) -> Result<&'static Self> {
        static DEVICE: Mutex<Option<&Device>> = Mutex::new(None);
        // Opening may run a framework's code, which lets other threads in, so it must not hold the lock.
        let known = *DEVICE.lock();
        let device = match known {
            Some(device) => device,
            None => {
                let opened = Self::open(ordinal)?;
                *DEVICE.lock().get_or_insert_with(|| Box::leak(Box::new(opened)))
            }
        };
        if device.is_wedged.load(Ordering::SeqCst) {
            return Err(Error::Fatal("an earlier collective could not be brought to an end".into()));
        }
        if device.ordinal != ordinal {
            return Err(Error::Unsupported(format!(
                "the tensor is on GPU {ordinal}, but this process's collectives run on GPU {}. Use one GPU in each process.",
                device.ordinal
            )));
        }
        Ok(device)
    }

    fn open(ordinal: u32) -> Result<Self> {
        driver_version()?;
        result::init()?;
        let handle = result::device::get(ordinal as i32)?;
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: the driver has just returned this device. The primary context is the framework's too.
        let context = unsafe {
            // The first version gives all MIG instances of a card one id.
            sys::cuDeviceGetUuid_v2(&mut uuid, handle).result()?;
            result::primary_ctx::retain(handle)? as usize
        };
        let (uuid, none) = (uuid.bytes.map(|byte| byte as u8), Stream(0));
        let mut device = Self {
            ordinal,
            context,
            uuid,
            collectives: none,
            copies: none,
            kernels: HashMap::new(),
            is_wedged: AtomicBool::new(false),
        };
        let urgent_stream = || {
            let (_, greatest) = result::stream::get_priority_range()?;
            Ok(Stream(result::stream::create_with_priority(StreamKind::NonBlocking, greatest)? as usize))
        };
        (device.collectives, device.copies) = (device.within(urgent_stream)?, device.within(urgent_stream)?);
        device.kernels = device.with_room(|| Ok(()), || device.within(load_kernels))?;
        Ok(device)
    }

    /// Leaves the thread's current device as the framework set it.
    pub(crate) fn within<T>(&self, calls: impl FnOnce() -> std::result::Result<T, DriverError>) -> Result<T> {
        // SAFETY: the context is never released.
        unsafe { sys::cuCtxPushCurrent_v2(self.context as sys::CUcontext) }.result()?;
        let outcome = calls();
        // SAFETY: this pops what was pushed above.
        unsafe { sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) }.result()?;
        Ok(outcome?)
    }

    /// By default, a thread that asks about an event breaks a graph that another thread is capturing.
    pub(crate) fn ignore_other_threads_captures(&self) -> Result<()> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: it swaps one integer.
        self.within(|| unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result())
    }

    /// For another library that works in this device's memory.
    pub fn as_current<T>(&self, calls: impl FnOnce() -> T) -> Result<T> {
        self.within(|| Ok(calls()))
    }

    /// Marks all that has been queued on `stream` so far.
    pub fn record(&'static self, stream: Stream) -> Result<Event> {
        // SAFETY: the framework vouches for its stream.
        let capture = self.within(|| unsafe { result::stream::is_capturing(stream.raw()) })?;
        if capture != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            return Err(Error::Unsupported("a collective cannot be captured in a CUDA graph.".into()));
        }
        let handle = self.within(|| result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING))?;
        let event = Event { device: self, handle: handle as usize };
        // SAFETY: the event is new, and the stream is as above.
        self.within(|| unsafe { result::event::record(handle, stream.raw()) })?;
        Ok(event)
    }

    /// Fails if the context has. An error that ruins a context comes back from every later call.
    pub(crate) fn probe(&'static self) -> Result<()> {
        self.record(self.copies)?.has_passed().map(drop)
    }

    /// Memory for use on `stream`, from here on.
    pub(crate) fn allocate(&'static self, bytes: usize, stream: Stream) -> Result<Buffer> {
        // SAFETY: the stream is one of this device's own.
        let allocate = || unsafe { result::malloc_async(stream.raw(), bytes) };
        let address = if bytes == 0 { 0 } else { self.within(allocate)? };
        Ok(Buffer { device: self, address, bytes, last_used_on: stream })
    }

    /// The caller vouches that the kernel stays within the memory that `arguments` name.
    pub(crate) fn launch(
        &self,
        kernel: &str,
        blocks: u32,
        threads: u32,
        arguments: &mut [u64],
    ) -> Result<()> {
        let function = self.kernels[kernel] as sys::CUfunction;
        let mut pointers: Vec<_> =
            arguments.iter_mut().map(|argument| std::ptr::from_mut(argument).cast::<c_void>()).collect();
        let (grid, block, stream) = ((blocks, 1, 1), (threads, 1, 1), self.collectives.raw());
        // SAFETY: the function is loaded for good, and each of its parameters has eight bytes.
        self.within(|| unsafe { result::launch_kernel(function, grid, block, 0, stream, &mut pointers) })
    }
}

/// A point in a stream.
#[derive(Debug)]
pub struct Event {
    pub(crate) device: &'static Device,
    handle: usize,
}

impl Event {
    /// Its device.
    pub fn device(&self) -> &'static Device {
        self.device
    }

    /// Makes later work on `stream` wait for this. The caller does not wait.
    pub fn precede(&self, stream: Stream) -> Result<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the event lives as long as `self`, and the caller vouches for the stream.
        self.device.within(|| unsafe {
            result::stream::wait_event(stream.raw(), self.handle as sys::CUevent, flags)
        })
    }

    pub(crate) fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event lives as long as `self`.
        self.device.within(|| match unsafe { result::event::query(self.handle as sys::CUevent) } {
            Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
            outcome => outcome.map(|()| true),
        })
    }

    /// Blocks the caller.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event lives as long as `self`.
        self.device.within(|| unsafe { result::event::synchronize(self.handle as sys::CUevent) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle. The driver lets waits that are queued run their course.
        let _ = self.device.within(|| unsafe { result::event::destroy(self.handle as sys::CUevent) });
    }
}

/// Device memory of Roundel's own. It is freed in the order of the stream that used it last.
#[derive(Debug)]
pub struct Buffer {
    device: &'static Device,
    pub(crate) address: u64,
    /// Its length.
    pub bytes: usize,
    last_used_on: Stream,
}

impl Buffer {
    /// Queues a copy to `address`, which has room for it. `stream` must be past the buffer's writes.
    pub fn move_to(mut self, address: u64, stream: Stream) -> Result<Event> {
        self.last_used_on = stream;
        if self.bytes > 0 {
            // SAFETY: the caller vouches for the target, and the source is freed after this in the stream.
            self.device.within(|| unsafe {
                result::memcpy_dtod_async(address, self.address, self.bytes, stream.raw())
            })?;
        }
        self.device.record(stream)
    }
}

impl PartialEq for Buffer {
    fn eq(&self, other: &Self) -> bool {
        self.address == other.address
    }
}

impl Eq for Buffer {}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.bytes > 0 {
            // SAFETY: nothing else frees it, and all its uses are earlier in this stream.
            let _ =
                self.device.within(|| unsafe { result::free_async(self.address, self.last_used_on.raw()) });
        }
    }
}
