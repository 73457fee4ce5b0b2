//! Checkpoints as files on a volume or in an object store. Each appears whole or not at all, and is
//! streamed in both directions. Calls block, on the caller's thread.
//!
//! This crate sees a checkpoint as a list of byte strings. It knows neither what they mean nor when
//! to save them.

mod format;
mod reader;
mod store;
mod upload;
mod writer;

pub use format::Header;
pub use reader::Reader;
pub use store::{Entry, Store};
pub use writer::Writer;

/// Why a checkpoint could not be read or written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The store cannot be used, at least for now.
    #[error("{0}")]
    Unavailable(String),
    /// The file is not what was written.
    #[error("{0}")]
    Damaged(&'static str),
    /// The file is sound, but of a later release.
    #[error("it has format version {0}, which needs a newer release of Roundel")]
    Newer(u32),
}

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        // An HTTP client keeps the telling part, such as "connection refused", for last.
        let causes = std::iter::successors(std::error::Error::source(&error), |cause| cause.source());
        let (mut text, root) = (error.to_string(), causes.last().map(ToString::to_string));
        text.extend(root.filter(|root| !text.contains(root)).map(|root| format!(": {root}")));
        Self::Unavailable(text)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}
