//! Decides when a state's commits become checkpoints, and resumes the state from one.

mod background;
mod lifecycle;
mod reporter;
mod saver;
mod schedule;
mod shards;

pub use lifecycle::{Checkpointer, LastSave};
pub use reporter::{Event, Launcher};
pub use schedule::{Demand, Role};
pub use shards::Ranks;
