//! The gangs that wait to be admitted, or are being placed. The cache of jobs lags, and would let two of
//! them each find the other still waiting, so gangs are admitted here under one lock.

use std::collections::HashMap;

use kube::runtime::reflector::Store;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use roundel_api::HorovodJob;
use roundel_planner::{Actions, Installation, JobKey, Observed, QueueEntry, State, decide};

use crate::triggers::{GuardedJob, Waker};

pub struct GangQueue {
    jobs: Store<GuardedJob>,
    waker: Waker,
    /// `None` until first used, which is after the jobs have been listed.
    gangs: Mutex<Option<Gangs>>,
}

#[derive(Default)]
struct Gangs {
    entries: HashMap<JobKey, QueueEntry>,
    /// For each gang that waits, the one just ahead of it.
    ahead: HashMap<JobKey, JobKey>,
}

impl GangQueue {
    pub fn new(jobs: Store<GuardedJob>, waker: Waker) -> Self {
        Self { jobs, waker, gangs: Mutex::default() }
    }

    /// Runs the planner, with the other gangs in view if the job is queued. An admission counts at once.
    pub fn decide(
        &self,
        job: &HorovodJob,
        stored: &State,
        mut observed: Observed,
        installation: &Installation,
    ) -> (State, Actions) {
        if !stored.is_queued() {
            return decide(job, stored, &observed, installation);
        }
        let key = JobKey::of(job);
        let mut gangs = self.lock();
        observed.is_admitted = gangs.entries.get(&key).is_some_and(QueueEntry::is_admitted);
        observed.competitors = gangs.entries.values().filter(|entry| entry.job != key).cloned().collect();
        let (state, actions) = decide(job, stored, &observed, installation);
        let entry = QueueEntry::of(job, &state);
        match entry.as_ref().and_then(|entry| entry.just_ahead(&observed.competitors)) {
            Some(ahead) => gangs.ahead.insert(key.clone(), ahead.job.clone()),
            None => gangs.ahead.remove(&key),
        };
        if let Some(admitted) = entry.filter(QueueEntry::is_admitted) {
            gangs.entries.insert(key, admitted);
        }
        (state, actions)
    }

    /// Call once `state` has replaced `previous` in the job's status.
    pub fn record(&self, job: &HorovodJob, previous: &State, state: &State) {
        let key = JobKey::of(job);
        let new = QueueEntry::of(job, state);
        let mut gangs = self.lock();
        let old = match new.clone() {
            Some(new) => gangs.entries.insert(key.clone(), new),
            None => gangs.entries.remove(&key),
        };
        // `decide` has entered an admission already, but the other gangs have yet to hear of it.
        if old != new || QueueEntry::of(job, previous) != new {
            self.wake_around(&gangs, &key);
        }
    }

    /// Forgets the jobs that no longer `exist`.
    pub fn retain(&self, exists: impl Fn(&JobKey) -> bool) {
        if let Some(gangs) = self.gangs.lock().as_mut() {
            let gone: Vec<_> = gangs.entries.extract_if(|job, _| !exists(job)).collect();
            gangs.ahead.retain(|job, _| exists(job));
            for (job, _) in &gone {
                self.wake_around(gangs, job);
            }
        }
    }

    /// A new operator begins with what its predecessor stored.
    fn lock(&self) -> MappedMutexGuard<'_, Gangs> {
        let stored = || {
            let jobs = self.jobs.state();
            let readable = jobs.iter().filter_map(|guarded| guarded.0.as_ref().ok());
            let entries = readable.filter_map(|job| QueueEntry::of(job, &State::load(job).ok()?));
            Gangs { entries: entries.map(|entry| (entry.job.clone(), entry)).collect(), ..Gangs::default() }
        };
        MutexGuard::map(self.gangs.lock(), |gangs| gangs.get_or_insert_with(stored))
    }

    /// Wakes the gangs whose decision may rest on the entry of `job`: those just behind it, and the admitted.
    fn wake_around(&self, gangs: &Gangs, job: &JobKey) {
        for (other, entry) in &gangs.entries {
            if other != job
                && (entry.is_admitted() || gangs.ahead.get(other).is_none_or(|ahead| ahead == job))
            {
                self.waker.wake(other);
            }
        }
    }
}
