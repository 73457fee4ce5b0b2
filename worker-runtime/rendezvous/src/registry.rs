//! What the server's connections share with whoever runs each job's state machine.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;
use roundel_membership::machine::MembershipState;
use roundel_membership::{LastReport, MembershipKey, Report, WorkerId};
use tokio::sync::{OwnedSemaphorePermit, watch};

use crate::announcement::Announcement;

struct StoredReport {
    last: LastReport,
    /// The report's part of its tenant's memory budget, which is given back with it.
    _permit: Option<OwnedSemaphorePermit>,
}

struct OpenConnection {
    /// Tells it from the worker's earlier connections.
    number: u64,
    /// Dropping it closes the connection.
    _keep_open: watch::Sender<()>,
}

#[derive(Default)]
struct JobEntry {
    /// Dropped before `connections`, so that each learns that the job is gone before it is closed.
    announcement: watch::Sender<Option<Arc<Announcement>>>,
    reports: HashMap<WorkerId, StoredReport>,
    connections: HashMap<WorkerId, OpenConnection>,
    last_number: u64,
}

/// Each job's newest state for its agents, and each agent's newest report.
pub struct ConnectionRegistry<Job> {
    jobs: Mutex<HashMap<Job, JobEntry>>,
    on_change: Box<dyn Fn(&Job) + Send + Sync>,
}

impl<Job: Clone + Eq + Hash> ConnectionRegistry<Job> {
    /// `on_change` is called whenever one of a job's agents reports or disconnects.
    pub fn new(on_change: impl Fn(&Job) + Send + Sync + 'static) -> Self {
        Self { jobs: Mutex::default(), on_change: Box::new(on_change) }
    }

    /// The last report of each of the job's agents. Workers that no longer `exist` are forgotten.
    pub fn last_report(
        &self,
        job: &Job,
        exists: impl Fn(&WorkerId) -> bool,
    ) -> HashMap<WorkerId, LastReport> {
        let mut jobs = self.jobs.lock();
        let Some(entry) = jobs.get_mut(job) else { return HashMap::new() };
        entry.reports.retain(|worker, stored| stored.last.connected || exists(worker));
        entry.reports.iter().map(|(worker, stored)| (worker.clone(), stored.last.clone())).collect()
    }

    /// Sends the job's agents their directives, now and whenever they connect. Store `state` first.
    pub fn announce(&self, job: &Job, state: MembershipState, key: MembershipKey) {
        self.jobs.lock().entry(job.clone()).or_default().announcement.send_if_modified(|current| {
            let is_newer = current.as_ref().is_none_or(|current| current.state.revision() < state.revision());
            if is_newer {
                *current = Some(Arc::new(Announcement::new(state, key)));
            }
            is_newer
        });
    }

    /// Forgets the jobs that no longer `exist`, and closes their agents' connections.
    pub fn retain(&self, exists: impl Fn(&Job) -> bool) {
        self.jobs.lock().retain(|job, _| exists(job));
    }

    /// Forgets the job, and closes its agents' connections.
    pub fn remove(&self, job: &Job) {
        self.jobs.lock().remove(job);
    }

    /// How many agents are connected.
    pub fn connections(&self) -> usize {
        self.jobs.lock().values().map(|entry| entry.connections.len()).sum()
    }

    /// Adds a connection. It closes the worker's older one, which may be slow to notice that it is dead.
    pub(crate) fn register(&self, job: Job, worker: WorkerId) -> Registration<'_, Job> {
        let mut jobs = self.jobs.lock();
        let entry = jobs.entry(job.clone()).or_default();
        entry.last_number += 1;
        let number = entry.last_number;
        let (keep_open, closed) = watch::channel(());
        entry.connections.insert(worker.clone(), OpenConnection { number, _keep_open: keep_open });
        Registration {
            registry: self,
            job,
            worker,
            number,
            announcements: entry.announcement.subscribe(),
            closed,
        }
    }
}

/// One connection's place in the registry. Dropping it marks the worker as disconnected.
pub(crate) struct Registration<'a, Job: Clone + Eq + Hash> {
    registry: &'a ConnectionRegistry<Job>,
    job: Job,
    pub(crate) worker: WorkerId,
    number: u64,
    pub(crate) announcements: watch::Receiver<Option<Arc<Announcement>>>,
    /// Loses its sender when the registry wants the connection closed.
    pub(crate) closed: watch::Receiver<()>,
}

impl<Job: Clone + Eq + Hash> Registration<'_, Job> {
    pub(crate) fn report(&self, report: Report, permit: Option<OwnedSemaphorePermit>) {
        let last = LastReport { report: Arc::new(report), connected: true };
        self.update(|entry| {
            entry.reports.insert(self.worker.clone(), StoredReport { last, _permit: permit });
        });
    }

    /// Does nothing if a newer connection has replaced this one.
    fn update(&self, change: impl FnOnce(&mut JobEntry)) {
        let mut jobs = self.registry.jobs.lock();
        if let Some(entry) = jobs.get_mut(&self.job)
            && entry.connections.get(&self.worker).is_some_and(|current| current.number == self.number)
        {
            change(entry);
            drop(jobs);
            (self.registry.on_change)(&self.job);
        }
    }
}

impl<Job: Clone + Eq + Hash> Drop for Registration<'_, Job> {
    fn drop(&mut self) {
        self.update(|entry| {
            entry.connections.remove(&self.worker);
            if let Some(stored) = entry.reports.get_mut(&self.worker) {
                stored.last.connected = false;
            }
        });
    }
}
