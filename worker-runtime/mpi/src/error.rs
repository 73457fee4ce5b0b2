//! The crate's error.

use crate::abi::Abi;

/// Why MPI cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// There is no library of this family.
    #[error(
        "{0}'s launcher started this process, but its library was not found. Set ROUNDEL_MPI_LIBRARY to its path."
    )]
    Absent(Abi),
    /// This file cannot be loaded, or is not what it should be.
    #[error("The MPI library {0} cannot be used: {1}.")]
    Unusable(String, String),
    /// MPI cannot start twice.
    #[error("MPI has been finalized in this process, and cannot start again.")]
    Finalized,
    /// A call has failed.
    #[error("{0} failed with the error code {1}.")]
    Call(&'static str, i32),
}

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;
