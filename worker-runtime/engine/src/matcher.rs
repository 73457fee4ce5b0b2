//! Decides which submissions meet, and in what order. It does no I/O.

use std::collections::VecDeque;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use hashbrown::{Equivalent, HashMap};
use roundel_collectives::Rank;
use rustc_hash::FxBuildHasher;

use crate::catalog::Submission;
use crate::request::Signature;
use crate::{Deadlock, Operation, SetId};

/// A signature, compared by what makes submissions meet.
struct Key(Arc<Signature>);

impl Key {
    fn parts(&self) -> (SetId, Option<&str>, bool) {
        // A join waits apart, or it would meet the unnamed allreduce that it should stand in for.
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
struct Label<'a>(SetId, &'a str);

impl Hash for Label<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.0, Some(self.1), false).hash(state);
    }
}

impl Equivalent<Key> for Label<'_> {
    fn equivalent(&self, key: &Key) -> bool {
        key.parts() == (self.0, Some(self.1), false)
    }
}

/// The submissions that belong together. `Own` is what this rank keeps with its own.
pub(crate) struct Meeting<Own> {
    /// The first to be submitted.
    pub(crate) signature: Arc<Signature>,
    pub(crate) members: Arc<[Rank]>,
    /// One for each member. A rank that has joined has none.
    pub(crate) submissions: Vec<Option<Submission>>,
    /// The rank whose submission made the meeting ready.
    pub(crate) last: Rank,
    pub(crate) own: Option<Own>,
    present: usize,
    age: u64,
}

impl<Own> Meeting<Own> {
    pub(crate) fn attendees(&self) -> impl Iterator<Item = (Rank, &Submission)> + Clone {
        self.members
            .iter()
            .zip(&self.submissions)
            .filter_map(|(rank, submission)| Some((*rank, submission.as_ref()?)))
    }

    /// Whether some member has joined, and so gives zeros.
    pub(crate) fn has_stand_ins(&self) -> bool {
        self.present < self.members.len()
    }

    pub(crate) fn absentees(&self) -> impl Iterator<Item = Rank> {
        self.members
            .iter()
            .zip(&self.submissions)
            .filter(|(_, submission)| submission.is_none())
            .map(|(rank, _)| *rank)
    }

    fn is_attended_by(&self, rank: Rank) -> bool {
        self.members.binary_search(&rank).is_ok_and(|position| self.submissions[position].is_some())
    }

    fn is_ready(&self, joined: &[Rank]) -> bool {
        let may_stand_in = !joined.is_empty()
            && self.signature.set == SetId::GLOBAL
            && self.signature.operation != Operation::Join;
        self.present == self.members.len()
            || (may_stand_in && self.absentees().all(|rank| joined.contains(&rank)))
    }
}

pub(crate) struct Matcher<Own> {
    sets: Vec<Arc<[Rank]>>,
    /// A removed set keeps its members, for requests that were under way.
    in_use: Vec<SetId>,
    waiting: HashMap<Key, VecDeque<Meeting<Own>>, FxBuildHasher>,
    joined: Vec<Rank>,
    opened: u64,
    /// In the order in which every rank runs them.
    pub(crate) ready: Vec<Meeting<Own>>,
}

impl<Own> Matcher<Own> {
    pub(crate) fn new(size: usize) -> Self {
        let sets = vec![(0..size).map(Rank).collect()];
        Self {
            sets,
            in_use: vec![SetId::GLOBAL],
            waiting: HashMap::default(),
            joined: Vec::new(),
            opened: 0,
            ready: Vec::new(),
        }
    }

    /// By id. A removed set has no members.
    pub(crate) fn sets(&self) -> Vec<Arc<[Rank]>> {
        let mut sets = vec![Arc::default(); self.sets.len()];
        self.in_use.iter().for_each(|set| sets[set.0] = self.sets[set.0].clone());
        sets
    }

    /// Whether no rank has anything in it.
    pub(crate) fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.ready.is_empty()
    }

    pub(crate) fn has_subsets(&self) -> bool {
        self.in_use.len() > 1
    }

    /// Gives `None` if the set exists already.
    pub(crate) fn add_set(&mut self, ranks: &[Rank]) -> Option<SetId> {
        self.in_use.iter().all(|set| *self.sets[set.0] != *ranks).then(|| {
            self.sets.push(ranks.into());
            *self.in_use.push_mut(SetId(self.sets.len() - 1))
        })
    }

    pub(crate) fn remove_set(&mut self, set: SetId) {
        self.in_use.retain(|other| *other != set);
    }

    /// Gives `None` if `rank` is not in the submission's set.
    pub(crate) fn submit(&mut self, rank: Rank, submission: Submission, own: Option<Own>) -> Option<()> {
        let signature = submission.signature.clone();
        let members = self.sets.get(signature.set.0)?;
        let position = members.binary_search(&rank).ok()?;
        let queue = self.waiting.entry(Key(signature.clone())).or_default();
        // A rank fills a queue from the front, so the meetings that it is in come first.
        let index = queue.partition_point(|meeting| meeting.submissions[position].is_some());
        if index == queue.len() {
            self.opened += 1;
            let submissions = members.iter().map(|_| None).collect();
            let (signature, members) = (signature.clone(), members.clone());
            queue.push_back(Meeting {
                signature,
                members,
                submissions,
                last: rank,
                own: None,
                present: 0,
                age: self.opened,
            });
        }
        let meeting = &mut queue[index];
        meeting.submissions[position] = Some(submission);
        (meeting.own, meeting.last, meeting.present) =
            (meeting.own.take().or(own), rank, meeting.present + 1);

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
            while let Some(meeting) = queue.pop_front_if(|meeting| meeting.is_ready(&self.joined)) {
                self.ready.push(meeting);
            }
            !queue.is_empty()
        });
        self.ready[first_new..]
            .sort_by_key(|meeting| (meeting.signature.operation == Operation::Join, meeting.age));
        if self.joined.len() == self.sets[0].len() {
            self.joined.clear();
        }
    }

    /// What `me` has in the matcher, each with the meetings called one of `names` that wait for `me`
    /// and hold a rank that it lacks. Gives nothing if no such meeting waits.
    pub(crate) fn deadlocks(&self, me: Rank, names: &[Arc<str>]) -> Vec<(&Own, Vec<Deadlock>)> {
        let waiting_for_me = |set: SetId, name: &Arc<str>| {
            let meeting = self.waiting.get(&Label(set, name))?.front()?;
            let is_stood_in_for = set == SetId::GLOBAL && self.joined.contains(&me);
            let lacks_me = meeting.absentees().any(|rank| rank == me) && !is_stood_in_for;
            lacks_me.then(|| (meeting, Deadlock { set, name: name.clone() }))
        };
        let labels = self.in_use.iter().flat_map(|set| names.iter().map(|name| (*set, name)));
        let blocked: Vec<_> = labels.filter_map(|(set, name)| waiting_for_me(set, name)).collect();
        if blocked.is_empty() {
            return Vec::new();
        }
        let deadlocks_of = |mine: &Meeting<Own>| {
            let holds_absentee =
                |other: &Meeting<Own>| mine.absentees().any(|rank| other.is_attended_by(rank));
            blocked
                .iter()
                .filter(|(other, _)| holds_absentee(other))
                .map(|(_, found)| found.clone())
                .collect()
        };
        let meetings = self.waiting.values().flatten();
        meetings.filter_map(|mine| Some((mine.own.as_ref()?, deadlocks_of(mine)))).collect()
    }

    /// Empties the matcher, and returns what this rank had in it.
    pub(crate) fn abandon(&mut self) -> impl Iterator<Item = Own> {
        self.waiting
            .drain()
            .flat_map(|(_, queue)| queue)
            .chain(self.ready.drain(..))
            .filter_map(|meeting| meeting.own)
    }
}
