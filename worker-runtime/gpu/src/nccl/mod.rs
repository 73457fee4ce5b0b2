//! NCCL, bound by hand. cudarc's loader misses `libnccl.so.2`, and its communicator blocks, so that
//! it cannot be aborted safely.

pub mod abi;
mod communicator;
mod library;
mod version;

pub use communicator::CommInit;
pub(crate) use communicator::{Call, Communicator};
pub use library::{Library, library, search_python_path};
pub use version::Version;
