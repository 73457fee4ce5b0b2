//! The gangs that wait for a turn or have one. The cache of jobs lags, and would let two of them each
//! find the other still waiting, so turns are taken here under one lock.

use std::collections::HashMap;

use parking_lot::{Mutex, MutexGuard};
use roundel_api::{GangState, HorovodJob, HorovodJobStatus};

use crate::cluster::{Cluster, JobKey};
use crate::plan::{Claim, Observed, Plan};

type Claims = HashMap<JobKey, Claim>;

#[derive(Default)]
pub struct Line(Mutex<Option<Claims>>);

fn claim(job: &HorovodJob, status: &HorovodJobStatus) -> Option<Claim> {
    Claim::of(job, status.gang.as_ref()?)
}

impl Line {
    /// A new operator begins with what its predecessor stored.
    fn claims(&self, cluster: &Cluster) -> parking_lot::MappedMutexGuard<'_, Claims> {
        let stored = || {
            let jobs = cluster.jobs.state();
            let readable = jobs.iter().filter_map(|guarded| guarded.0.as_ref().ok());
            readable.filter_map(|job| Some((JobKey::of(job), claim(job, job.status.as_ref()?)?))).collect()
        };
        MutexGuard::map(self.0.lock(), |claims| claims.get_or_insert_with(stored))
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
        let (key, mut claims) = (JobKey::of(job), self.claims(cluster));
        observed.has_turn = claims.get(&key).is_some_and(|own| own.has_turn);
        observed.rivals =
            claims.iter().filter(|(other, _)| **other != key).map(|(_, claim)| claim.clone()).collect();
        let plan = plan(observed);
        claims.extend(claim(job, &plan.status).filter(|claim| claim.has_turn).map(|claim| (key, claim)));
        plan
    }

    /// Call once `status` is stored.
    pub fn record(&self, cluster: &Cluster, job: &HorovodJob, status: &HorovodJobStatus) {
        let (key, new) = (JobKey::of(job), claim(job, status));
        // `plan` has entered a new turn already, but the others have yet to hear of it.
        let was_stored = job.status.as_ref().and_then(|old| claim(job, old)) == new;
        let mut claims = self.claims(cluster);
        let old = match new.clone() {
            Some(new) => claims.insert(key.clone(), new),
            None => claims.remove(&key),
        };
        if old != new || !was_stored {
            claims.keys().filter(|other| **other != key).for_each(|other| cluster.wake(other));
        }
    }

    /// Forgets the jobs that no longer `exist`.
    pub fn retain(&self, cluster: &Cluster, exists: impl Fn(&JobKey) -> bool) {
        if let Some(claims) = self.0.lock().as_mut()
            && claims.extract_if(|job, _| !exists(job)).count() > 0
        {
            claims.keys().for_each(|job| cluster.wake(job));
        }
    }
}
