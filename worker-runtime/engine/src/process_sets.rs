//! The process sets, which every rank adds and removes in the same order.

use std::sync::Arc;

use roundel_collectives::Rank;

use crate::operation::SetId;

pub(crate) struct ProcessSets {
    /// By id, which is never used again. A removed set keeps its members, for requests that were under way.
    members: Vec<Arc<[Rank]>>,
    in_use: Vec<SetId>,
}

impl ProcessSets {
    /// Only the global set, of `size` ranks.
    pub(crate) fn new(size: usize) -> Self {
        Self { members: vec![(0..size).map(Rank).collect()], in_use: vec![SetId::GLOBAL] }
    }

    /// How many ranks the global set has.
    pub(crate) fn world_size(&self) -> usize {
        self.members[SetId::GLOBAL.0].len()
    }

    /// The members of a set that exists or has existed.
    pub(crate) fn members(&self, set: SetId) -> Option<&Arc<[Rank]>> {
        self.members.get(set.0)
    }

    pub(crate) fn in_use(&self) -> &[SetId] {
        &self.in_use
    }

    /// The members of each set, by id. A removed set has none.
    pub(crate) fn by_id(&self) -> Vec<Arc<[Rank]>> {
        let mut sets = vec![Arc::default(); self.members.len()];
        for set in &self.in_use {
            sets[set.0] = self.members[set.0].clone();
        }
        sets
    }

    /// Gives `None` if a set of these ranks exists already.
    pub(crate) fn add(&mut self, ranks: &[Rank]) -> Option<SetId> {
        if self.in_use.iter().any(|set| *self.members[set.0] == *ranks) {
            return None;
        }
        let set = SetId(self.members.len());
        self.members.push(ranks.into());
        self.in_use.push(set);
        Some(set)
    }

    pub(crate) fn remove(&mut self, set: SetId) {
        self.in_use.retain(|other| *other != set);
    }
}
