//! What the training script supplies to the elastic protocol.

use std::sync::Arc;

use roundel_checkpoint::{Holding, LastCommit};

use crate::{Replicas, Result};

/// What comes right after a sync.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AfterSync {
    /// A commit, so the sync need not save what it has received.
    Commit,
    /// Training, with no commit before it.
    Train,
}

/// One of a state's two sets of values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// Those that the script trains.
    Live,
    /// The saved copy.
    Committed,
}

/// All that a script needs to go on after workers have come or gone.
///
/// The protocol says when each method runs, and never looks at what the state holds.
pub trait State: Send + Sync {
    /// The record of the saved copy. It lasts as long as the state.
    fn last_commit(&self) -> &Arc<LastCommit>;

    /// A collective. Gives other ranks the work that only this one holds, such as gradients that are not
    /// reduced yet, so that it survives this rank. It runs before each commit, and before a planned resize.
    fn share_local_work(&self) -> Result<()>;

    /// Keeps a copy in memory.
    fn save(&self) -> Result<()>;

    /// Goes back to the saved copy.
    fn restore(&self) -> Result<()>;

    /// Adjusts to a new rank and size. It runs before the sync.
    fn reset(&self) -> Result<()>;

    /// A collective. Takes over the state of rank 0.
    fn sync(&self, after: AfterSync) -> Result<()>;

    /// Whether each rank has all of it now. A sync leaves shards alone.
    fn holding(&self) -> Result<Holding> {
        Ok(Holding::Whole)
    }

    /// What all ranks must hold alike, if this kind of state can tell.
    fn replicas(&self, _version: Version) -> Result<Option<Box<dyn Replicas>>> {
        Ok(None)
    }
}
