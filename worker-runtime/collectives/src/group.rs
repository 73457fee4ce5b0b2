//! Ranks, and groups of them.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A process's number in the mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Rank(pub usize);

impl fmt::Display for Rank {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// The ranks that take part in a collective, as one of them sees it.
#[derive(Clone, Copy, Debug)]
pub struct Group<'a> {
    ranks: &'a [Rank],
    position: usize,
}

impl<'a> Group<'a> {
    /// `ranks` must be sorted. Gives `None` when `me` is not among them.
    pub fn new(ranks: &'a [Rank], me: Rank) -> Option<Self> {
        ranks.binary_search(&me).ok().map(|position| Self { ranks, position })
    }

    /// How many ranks take part.
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    pub(crate) fn ranks(&self) -> &'a [Rank] {
        self.ranks
    }

    /// This rank's index in the group.
    pub fn position(&self) -> usize {
        self.position
    }

    /// Divides the group into runs of `size` neighbours, and gives the run that holds this rank.
    pub fn block(&self, size: usize) -> Self {
        Self { ranks: &self.ranks[self.position / size * size..][..size], position: self.position % size }
    }

    /// The ranks that have this one's position in their own [`block`](Self::block).
    pub fn counterparts(&self, size: usize) -> Vec<Rank> {
        self.ranks.iter().skip(self.position % size).step_by(size).copied().collect()
    }

    pub(crate) fn at(&self, position: usize) -> Rank {
        self.ranks[position % self.size()]
    }

    /// The position `steps` after this one, around the ring.
    pub(crate) fn position_ahead(&self, steps: usize) -> usize {
        (self.position + steps) % self.size()
    }

    /// The position `steps` before this one, around the ring.
    pub(crate) fn position_behind(&self, steps: usize) -> usize {
        (self.position + self.size() - steps % self.size()) % self.size()
    }

    pub(crate) fn ahead(&self, steps: usize) -> Rank {
        self.ranks[self.position_ahead(steps)]
    }

    pub(crate) fn behind(&self, steps: usize) -> Rank {
        self.ranks[self.position_behind(steps)]
    }
}
