//! Decides which submissions belong together, and in what order they run. It does no I/O.

use std::collections::VecDeque;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use hashbrown::{Equivalent, HashMap};
use roundel_collectives::Rank;
use rustc_hash::FxBuildHasher;

use crate::deadlock::Deadlock;
use crate::operation::{Operation, SetId};
use crate::process_sets::ProcessSets;
use crate::request::Signature;
use crate::signature_cache::Submission;

/// A signature, compared only by what makes submissions match.
struct Key(Arc<Signature>);

impl Key {
    fn parts(&self) -> (SetId, Option<&str>, bool) {
        // A join has a key of its own, or it would match the unnamed allreduce to which it should give zeros.
        (self.0.set, self.0.name.as_deref(), self.0.operation == Operation::Join)
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.parts() == other.parts()
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.parts().hash(state);
    }
}

/// Looks up the [`Key`] of a named request.
struct NamedKey<'a>(SetId, &'a str);

impl Hash for NamedKey<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.0, Some(self.1), false).hash(state);
    }
}

impl Equivalent<Key> for NamedKey<'_> {
    fn equivalent(&self, key: &Key) -> bool {
        key.parts() == (self.0, Some(self.1), false)
    }
}

/// The submissions that belong together. `Own` is what this rank keeps with its own.
pub(crate) struct MatchedOp<Own> {
    /// The signature of the first submission.
    pub(crate) signature: Arc<Signature>,
    pub(crate) members: Arc<[Rank]>,
    /// One for each member. A rank that has joined has none.
    pub(crate) submissions: Vec<Option<Submission>>,
    /// The rank whose submission made the operation ready.
    pub(crate) last: Rank,
    pub(crate) own: Option<Own>,
    /// How many members have submitted it.
    submitted: usize,
    /// Orders the operations that one join makes ready together.
    sequence_number: u64,
}

impl<Own> MatchedOp<Own> {
    pub(crate) fn participants(&self) -> impl Iterator<Item = (Rank, &Submission)> + Clone {
        self.members
            .iter()
            .zip(&self.submissions)
            .filter_map(|(rank, submission)| Some((*rank, submission.as_ref()?)))
    }

    /// Whether some member has joined, and so gives zeros.
    pub(crate) fn has_joined_ranks(&self) -> bool {
        self.submitted < self.members.len()
    }

    pub(crate) fn missing_ranks(&self) -> impl Iterator<Item = Rank> {
        self.members
            .iter()
            .zip(&self.submissions)
            .filter(|(_, submission)| submission.is_none())
            .map(|(rank, _)| *rank)
    }

    fn has_submission_of(&self, rank: Rank) -> bool {
        self.members.binary_search(&rank).is_ok_and(|position| self.submissions[position].is_some())
    }

    fn is_ready(&self, joined: &[Rank]) -> bool {
        let accepts_zeros = !joined.is_empty()
            && self.signature.set == SetId::GLOBAL
            && self.signature.operation != Operation::Join;
        self.submitted == self.members.len()
            || (accepts_zeros && self.missing_ranks().all(|rank| joined.contains(&rank)))
    }
}

pub(crate) struct Matcher<Own> {
    pub(crate) sets: ProcessSets,
    /// Operations of one key are matched in the order of their submission.
    waiting: HashMap<Key, VecDeque<MatchedOp<Own>>, FxBuildHasher>,
    joined: Vec<Rank>,
    /// How many operations it has seen.
    opened: u64,
    /// In the order in which every rank runs them.
    pub(crate) ready: Vec<MatchedOp<Own>>,
}

impl<Own> Matcher<Own> {
    pub(crate) fn new(size: usize) -> Self {
        Self {
            sets: ProcessSets::new(size),
            waiting: HashMap::default(),
            joined: Vec::new(),
            opened: 0,
            ready: Vec::new(),
        }
    }

    /// Whether no rank has anything in it.
    pub(crate) fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.ready.is_empty()
    }

    pub(crate) fn has_subsets(&self) -> bool {
        self.sets.in_use().len() > 1
    }

    /// Gives `None` if `rank` is not in the submission's set.
    pub(crate) fn submit(&mut self, rank: Rank, submission: Submission, own: Option<Own>) -> Option<()> {
        let signature = submission.signature.clone();
        let members = self.sets.members(signature.set)?;
        let position = members.binary_search(&rank).ok()?;
        let queue = self.waiting.entry(Key(signature.clone())).or_default();
        // A rank fills a queue from the front, so the operations that it is in come first.
        let index = queue.partition_point(|op| op.submissions[position].is_some());
        if index == queue.len() {
            self.opened += 1;
            let submissions = members.iter().map(|_| None).collect();
            queue.push_back(MatchedOp {
                signature: signature.clone(),
                members: members.clone(),
                submissions,
                last: rank,
                own: None,
                submitted: 0,
                sequence_number: self.opened,
            });
        }
        let op = &mut queue[index];
        op.submissions[position] = Some(submission);
        op.own = op.own.take().or(own);
        op.last = rank;
        op.submitted += 1;

        if signature.operation == Operation::Join {
            self.join(rank);
        } else if queue[0].is_ready(&self.joined) {
            self.ready.extend(queue.pop_front());
            if queue.is_empty() {
                self.waiting.remove(&Key(signature));
            }
        }
        Some(())
    }

    fn join(&mut self, rank: Rank) {
        self.joined.push(rank);
        let first_new = self.ready.len();
        self.waiting.retain(|_, queue| {
            while let Some(op) = queue.pop_front_if(|op| op.is_ready(&self.joined)) {
                self.ready.push(op);
            }
            !queue.is_empty()
        });
        self.ready[first_new..]
            .sort_by_key(|op| (op.signature.operation == Operation::Join, op.sequence_number));
        if self.joined.len() == self.sets.world_size() {
            self.joined.clear();
        }
    }

    /// What `me` has in the matcher, each with the operations called one of `names` that wait for `me`
    /// and hold a rank that it lacks. Gives nothing if no such operation waits.
    pub(crate) fn deadlocks(&self, me: Rank, names: &[Arc<str>]) -> Vec<(&Own, Vec<Deadlock>)> {
        let waiting_for_me = |set: SetId, name: &Arc<str>| {
            let op = self.waiting.get(&NamedKey(set, name))?.front()?;
            let has_joined = set == SetId::GLOBAL && self.joined.contains(&me);
            let waits_for_me = op.missing_ranks().any(|rank| rank == me) && !has_joined;
            waits_for_me.then(|| (op, Deadlock { set, name: name.clone() }))
        };
        let keys = self.sets.in_use().iter().flat_map(|set| names.iter().map(|name| (*set, name)));
        let blocked: Vec<_> = keys.filter_map(|(set, name)| waiting_for_me(set, name)).collect();
        if blocked.is_empty() {
            return Vec::new();
        }
        let deadlocks_of = |mine: &MatchedOp<Own>| {
            let holds_missing_rank =
                |other: &MatchedOp<Own>| mine.missing_ranks().any(|rank| other.has_submission_of(rank));
            blocked
                .iter()
                .filter(|(other, _)| holds_missing_rank(other))
                .map(|(_, found)| found.clone())
                .collect()
        };
        let ops = self.waiting.values().flatten();
        ops.filter_map(|mine| Some((mine.own.as_ref()?, deadlocks_of(mine)))).collect()
    }

    /// Empties the matcher, and returns what this rank had in it.
    pub(crate) fn drain(&mut self) -> impl Iterator<Item = Own> {
        self.waiting.drain().flat_map(|(_, queue)| queue).chain(self.ready.drain(..)).filter_map(|op| op.own)
    }
}
