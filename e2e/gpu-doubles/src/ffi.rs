//! What all exported C functions share.

use std::ffi::{CStr, c_char};

/// Ends the process, because the caller has broken a rule of CUDA's or NCCL's.
pub fn violation(what: &str) -> ! {
    eprintln!("VIOLATION: {what}");
    unsafe extern "C" {
        safe fn _exit(code: i32) -> !;
    }
    _exit(86)
}

pub fn text(pointer: *const c_char) -> String {
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into()
}

/// Exports functions that return a status code.
macro_rules! exports {
    ($(fn $name:ident $parameters:tt $body:block)*) => {
        $(#[unsafe(no_mangle)] extern "C" fn $name $parameters -> std::ffi::c_uint $body)*
    };
}
pub(crate) use exports;
