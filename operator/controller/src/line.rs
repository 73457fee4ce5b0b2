//! The gangs that wait for a turn or have one. The cache of jobs lags, and would let two of them each
//! find the other still waiting, so turns are taken here under one lock.

use std::collections::HashMap;

use parking_lot::{Mutex, MutexGuard};
use roundel_api::{GangState, HorovodJob, HorovodJobStatus};

use crate::cluster::Cluster;
use roundel_planner::JobKey;
use roundel_planner::{Claim, Observed, Plan};

#[derive(Default)]
struct Gangs {
    claims: HashMap<JobKey, Claim>,
    /// For each gang that waits, the one just ahead of it.
    ahead: HashMap<JobKey, JobKey>,
}

impl Gangs {
    /// Wakes those whose plan may rest on the claim of `job`: the gangs just behind, and those with a turn.
    fn wake_around(&self, job: &JobKey, cluster: &Cluster) {
        let is_concerned = |other: &JobKey, claim: &Claim| {
            claim.has_turn || self.ahead.get(other).is_none_or(|ahead| ahead == job)
        };
        let concerned =
            self.claims.iter().filter(|(other, claim)| *other != job && is_concerned(other, claim));
        concerned.for_each(|(other, _)| cluster.wake(other));
    }
}

#[derive(Default)]
pub struct Line(Mutex<Option<Gangs>>);

fn claim(job: &HorovodJob, status: &HorovodJobStatus) -> Option<Claim> {
    Claim::of(job, status.gang.as_ref()?)
}

impl Line {
    /// A new operator begins with what its predecessor stored.
    fn gangs(&self, cluster: &Cluster) -> parking_lot::MappedMutexGuard<'_, Gangs> {
        let stored = || {
            let jobs = cluster.jobs.store.state();
            let readable = jobs.iter().filter_map(|guarded| guarded.0.as_ref().ok());
            let claims =
                readable.filter_map(|job| Some((JobKey::of(job), claim(job, job.status.as_ref()?)?)));
            Gangs { claims: claims.collect(), ..Gangs::default() }
        };
        MutexGuard::map(self.0.lock(), |gangs| gangs.get_or_insert_with(stored))
    }

    /// Plans with the other gangs in view. A turn that the plan takes is taken at once.
    pub fn plan(
        &self,
        cluster: &Cluster,
        job: &HorovodJob,
        observed: &mut Observed,
        plan: impl FnOnce(&Observed) -> Plan,
    ) -> Plan {
        let gang = job.status.as_ref().and_then(|status| status.gang.as_ref());
        if gang.is_none_or(|gang| gang.state == GangState::Placed) {
            return plan(observed);
        }
        let (key, mut gangs) = (JobKey::of(job), self.gangs(cluster));
        observed.has_turn = gangs.claims.get(&key).is_some_and(|own| own.has_turn);
        observed.rivals = gangs.claims.values().filter(|claim| claim.job != key).cloned().collect();
        let plan = plan(observed);
        let own = claim(job, &plan.status);
        match own.as_ref().and_then(|own| own.behind(&observed.rivals)) {
            Some(ahead) => gangs.ahead.insert(key.clone(), ahead.job.clone()),
            None => gangs.ahead.remove(&key),
        };
        gangs.claims.extend(own.filter(|claim| claim.has_turn).map(|claim| (key, claim)));
        plan
    }

    /// Call once `status` is stored.
    pub fn record(&self, cluster: &Cluster, job: &HorovodJob, status: &HorovodJobStatus) {
        let (key, new) = (JobKey::of(job), claim(job, status));
        // `plan` has entered a new turn already, but the others have yet to hear of it.
        let was_stored = job.status.as_ref().and_then(|old| claim(job, old)) == new;
        let mut gangs = self.gangs(cluster);
        let old = match new.clone() {
            Some(new) => gangs.claims.insert(key.clone(), new),
            None => gangs.claims.remove(&key),
        };
        if old != new || !was_stored {
            gangs.wake_around(&key, cluster);
        }
    }

    /// Forgets the jobs that no longer `exist`.
    pub fn retain(&self, cluster: &Cluster, exists: impl Fn(&JobKey) -> bool) {
        if let Some(gangs) = self.0.lock().as_mut() {
            let gone: Vec<_> = gangs.claims.extract_if(|job, _| !exists(job)).collect();
            gangs.ahead.retain(|job, _| exists(job));
            gone.iter().for_each(|(job, _)| gangs.wake_around(job, cluster));
        }
    }
}
