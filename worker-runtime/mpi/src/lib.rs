//! Finds the MPI library that goes with the launcher, loads it at run time, and hides which of the
//! two ABIs it has. It shares the library with whoever else uses it in the process, such as mpi4py.
//!
//! This crate knows nothing of tensors or of the mesh.

mod abi;
mod calls;
mod communicator;
mod error;
mod library;
mod search;

pub use abi::{Abi, Element, Op};
pub use communicator::{Communicator, MAX_COUNT, Memory};
pub use error::{Error, Result};
pub use library::{Mpi, Running, World};
pub use search::is_installed;
