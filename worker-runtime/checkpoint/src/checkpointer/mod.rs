//! Decides when a state's commits become checkpoints, and resumes the state from one.

mod background;
mod lifecycle;
mod reporter;
mod saver;
mod schedule;
mod shards;
mod signals;

pub use lifecycle::{Checkpointer, LastSave};
pub use reporter::{Event, Launcher};
pub use schedule::Role;
pub use shards::Ranks;
pub use signals::Demand;
