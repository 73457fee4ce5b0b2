//! NCCL, bound by hand. cudarc's loader misses `libnccl.so.2`, and its communicator blocks, so that
//! it cannot be aborted safely.

pub mod abi;
mod communicator;
mod library;

pub(crate) use communicator::{Call, Communicator};
pub use library::{Library, Version, library, search_python_path};
