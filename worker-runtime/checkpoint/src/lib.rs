//! Checkpoints as files on a volume or in an object store, and the rules for saving and resuming them.
//!
//! A [`Store`] streams files in both directions, and each appears whole or not at all. A
//! [`Checkpointer`] keeps a state's [`LastCommit`] there: it resumes the run, holds its lease, and saves
//! in the background. Calls block, on the caller's thread.
//!
//! This crate sees a state as a list of byte strings, which a [`Serializer`] supplies. It knows no
//! framework, no collective and no agent.

mod checkpointer;
mod commit;
mod error;
mod format;
mod interrupt;
mod lease;
mod reader;
mod resume;
mod serializer;
mod settings;
mod store;
mod upload;
mod writer;

pub use checkpointer::{Checkpointer, Demand, Event, LastSave, Launcher, Role};
pub use commit::{Assurance, LastCommit, Progress};
pub use error::{CallbackError, Error, Result};
pub use format::Header;
pub use interrupt::InterruptCheck;
pub use reader::Reader;
pub use resume::{SearchResult, read_first_valid};
pub use serializer::{Export, Import, PartBuffers, Serializer};
pub use settings::{LaunchContext, Settings, SettingsError};
pub use store::{Entry, Store};
pub use writer::Writer;
