//! The NCCL communicators of the process sets.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::nccl::Communicator;

/// One process set's communicators, or what is needed to make them.
#[derive(Clone, Copy, Debug)]
pub struct CommSet<T> {
    /// All its ranks.
    pub all: T,
    /// For a hierarchical allreduce: the ranks of this worker, and those with this slot in each worker.
    pub levels: Option<[T; 2]>,
}

impl<T> CommSet<T> {
    pub(crate) fn each(&self) -> impl Iterator<Item = &T> {
        [&self.all].into_iter().chain(self.levels.iter().flatten())
    }

    pub(crate) fn into_each(self) -> impl Iterator<Item = T> {
        [self.all].into_iter().chain(self.levels.into_iter().flatten())
    }
}

/// All of the process's communicators, by the id of their process set.
pub(crate) type Communicators = BTreeMap<usize, CommSet<Communicator>>;

/// Fails if any communicator has.
pub(crate) fn check_all(communicators: &Communicators) -> Result<()> {
    communicators.values().flat_map(CommSet::each).try_for_each(|each| each.is_idle().map(drop))
}
