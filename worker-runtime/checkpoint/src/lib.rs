//! Checkpoints as files on a volume or in an object store, and the rules for saving and resuming them.
//!
//! A [`Writer`] streams tensors into safetensors files in a [`Store`], and a manifest then makes them a
//! checkpoint. A [`Selection`] reads, verifies and exports checkpoints. A [`Checkpointer`] keeps a state's
//! [`LastCommit`] in the store: it resumes the run, holds its lease, and saves in the background. Calls
//! block, on the caller's thread.
//!
//! This crate sees a state as a text and named tensors, which a [`Serializer`] supplies. It knows no
//! framework, no collective and no agent.

mod checkpointer;
mod checksum;
mod commit;
mod download;
mod error;
mod file_name;
mod file_writer;
mod folder;
mod format_1;
mod format_2;
mod interrupt;
#[cfg(test)]
mod kill_tests;
mod lease;
mod manifest;
mod prune;
mod reader;
mod resume;
mod reuse;
mod safetensors;
mod selection;
mod serializer;
mod settings;
mod store;
mod tensor;
mod upload;
mod writer;

pub use checkpointer::{Checkpointer, Demand, Event, LastSave, Launcher, Ranks, Role};
pub use commit::{Assurance, LastCommit, Progress};
pub use error::{CallbackError, Error, Result};
pub use file_name::SaveId;
pub use interrupt::InterruptCheck;
pub use reader::{Entry, SearchResult};
pub use selection::{Selection, Summary, write_safetensors};
pub use serializer::{
    Contents, Export, Header, Holding, Import, PartBuffers, Pickles, Serializer, TensorSource,
};
pub use settings::{LaunchContext, Settings, SettingsError};
pub use store::Store;
pub use tensor::{Dtype, Region, Tensor};
pub use writer::Writer;
