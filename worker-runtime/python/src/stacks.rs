//! Prints the Python stacks of all threads, for a rank that others wait for.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use pyo3::prelude::*;

/// Python code lets go of the GIL far sooner than this.
const GIL_TIMEOUT: Duration = Duration::from_secs(1);
const STDERR: i32 = 2;

/// A signal that `faulthandler` answers, without the GIL.
static SIGNAL: OnceLock<Option<c_int>> = OnceLock::new();

#[expect(unsafe_code, reason = "it declares a function of the C library")]
// SAFETY: this is the signature of `raise`, which takes any number and touches no memory.
unsafe extern "C" {
    safe fn raise(signal: c_int) -> c_int;
}

pub(crate) fn prepare(py: Python<'_>) {
    if SIGNAL.get().is_none() {
        let _ = SIGNAL.set(take_signal(py).ok().flatten());
        roundel_monitor::print_stacks_with(print);
    }
}

/// A real-time signal, unless the system has none or the script uses this one.
fn take_signal(py: Python<'_>) -> PyResult<Option<c_int>> {
    let signals = py.import("signal")?;
    let number = signals.getattr("SIGRTMAX")?.extract::<c_int>()? - 2;
    if !signals.call_method1("getsignal", (number,))?.eq(signals.getattr("SIG_DFL")?)? {
        return Ok(None);
    }
    py.import("faulthandler")?.call_method1("register", (number, STDERR, true))?;
    Ok(Some(number))
}

/// To read the frames of running threads could crash a rank that is merely busy, so the GIL is tried
/// first. If native code keeps it, no frame moves, and the signal's handler can read them all.
fn print() {
    let (done, ending) = mpsc::channel::<()>();
    // Whichever way is ready first prints, and the other does not.
    let taken = Arc::new(AtomicBool::new(false));
    let claim = taken.clone();
    let with_gil = move || {
        Python::try_attach(|py| {
            if !claim.swap(true, Ordering::SeqCst) {
                let module = py.import("faulthandler");
                let _ = module.and_then(|module| module.call_method1("dump_traceback", (STDERR, true)));
            }
        });
        drop(done);
    };
    let _ = std::thread::Builder::new().name("roundel-stacks".into()).spawn(with_gil);
    if ending.recv_timeout(GIL_TIMEOUT) == Err(mpsc::RecvTimeoutError::Timeout)
        && let Some(Some(signal)) = SIGNAL.get()
        && !taken.swap(true, Ordering::SeqCst)
    {
        raise(*signal);
    }
}
