//! The callback that ends an asynchronous kernel. It is a `std::function<void()>`.
//!
//! Recent TensorFlows put it on the heap, and free it when it is called. Older ones pass the address
//! of one in their own stack frame, so it is copied, the way that libstdc++'s stable ABI lays down.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::api::{AsyncApi, Object};

const CLONE: c_int = 2;
const DESTROY: c_int = 3;

type Storage = [usize; 2];

#[repr(C)]
struct Function {
    /// Holds either a pointer or a closure that does not care where it lies, so it may move.
    storage: Storage,
    manager: unsafe extern "C" fn(target: *mut Storage, source: *const Storage, operation: c_int) -> bool,
    invoker: unsafe extern "C" fn(*const Storage),
}

/// Whether TensorFlow frees a callback when it calls it. The headers do not say, so this has it call one
/// that notices its own destruction.
fn calling_frees_it(api: &AsyncApi) -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    static DESTROYED: AtomicBool = AtomicBool::new(false);
    extern "C" fn manager(_: *mut Storage, _: *const Storage, operation: c_int) -> bool {
        DESTROYED.fetch_or(operation == DESTROY, Ordering::SeqCst);
        false
    }
    extern "C" fn invoker(_: *const Storage) {}

    *ANSWER.get_or_init(|| {
        // SAFETY: this is a whole function in memory from `operator new`, which suits both kinds.
        unsafe {
            let probe = (api._Znwm)(size_of::<Function>());
            probe.cast::<Function>().write(Function { storage: Storage::default(), manager, invoker });
            (api.TF_RunAsyncOpKernelDoneCallback)(probe);
        }
        DESTROYED.load(Ordering::SeqCst)
    })
}

enum Kept {
    AsGiven(Object),
    Copied(Function),
}

pub(super) struct Done {
    api: &'static AsyncApi,
    callback: Kept,
}

// SAFETY: the callback exists to be called from another thread.
unsafe impl Send for Done {}

impl Done {
    /// # Safety
    /// `callback` is what TensorFlow has passed to the kernel that is starting on this thread.
    pub(super) unsafe fn keep(api: &'static AsyncApi, callback: Object) -> Self {
        if calling_frees_it(api) {
            return Self { api, callback: Kept::AsGiven(callback) };
        }
        // SAFETY: there is an `AsyncApi` only if `api::load` found that the callback has this type.
        unsafe {
            let (original, mut storage) = (&*callback.cast::<Function>(), Storage::default());
            (original.manager)(&raw mut storage, &raw const original.storage, CLONE);
            Self { api, callback: Kept::Copied(Function { storage, ..*original }) }
        }
    }

    /// Ends the kernel, after which its context is gone.
    pub(super) fn call(self) {
        let run = self.api.TF_RunAsyncOpKernelDoneCallback;
        // SAFETY: taking `self` by value means that the callback runs once, and a copy ends once.
        unsafe {
            match self.callback {
                Kept::AsGiven(callback) => run(callback),
                Kept::Copied(mut copy) => {
                    run((&raw mut copy).cast());
                    (copy.manager)(&raw mut copy.storage, &raw const copy.storage, DESTROY);
                }
            }
        }
    }
}
