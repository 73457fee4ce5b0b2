use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, watch};

use crate::announcement::Announcement;
use roundel_membership::machine::MembershipState;
use roundel_membership::{LastReport, MembershipKey, Report, WorkerId};

#[derive(Default)]
struct Room {
    /// Dropped before the lines, so that each learns that the job is gone before it is hung up on.
    announcement: watch::Sender<Option<Arc<Announcement>>>,
    last_report: HashMap<WorkerId, (LastReport, Option<OwnedSemaphorePermit>)>,
    /// Each worker's one connection, by its number. To drop the sender is to hang up.
    lines: HashMap<WorkerId, (u64, watch::Sender<()>)>,
    opened: u64,
}

/// Stands between the server's connections and whoever runs each job's state machine.
pub struct ConnectionRegistry<Job> {
    rooms: Mutex<HashMap<Job, Room>>,
    on_change: Box<dyn Fn(&Job) + Send + Sync>,
}

impl<Job: Clone + Eq + Hash> ConnectionRegistry<Job> {
    /// `on_change` is called whenever what was heard from a job's agents changes.
    pub fn new(on_change: impl Fn(&Job) + Send + Sync + 'static) -> Self {
        Self { rooms: Mutex::default(), on_change: Box::new(on_change) }
    }

    /// What the job's agents last said. Workers that no longer `exist` are forgotten.
    pub fn last_report(
        &self,
        job: &Job,
        exists: impl Fn(&WorkerId) -> bool,
    ) -> HashMap<WorkerId, LastReport> {
        let mut rooms = self.rooms.lock();
        let Some(room) = rooms.get_mut(job) else { return HashMap::new() };
        room.last_report.retain(|worker, (last_report, _)| last_report.connected || exists(worker));
        room.last_report
            .iter()
            .map(|(worker, (last_report, _))| (worker.clone(), last_report.clone()))
            .collect()
    }

    /// Tells the job's agents, now and whenever they connect. Store the ledger first.
    pub fn announce(&self, job: &Job, ledger: MembershipState, key: MembershipKey) {
        self.rooms.lock().entry(job.clone()).or_default().announcement.send_if_modified(|current| {
            let newer = current.as_ref().is_none_or(|current| current.ledger.revision() < ledger.revision());
            if newer {
                *current = Some(Arc::new(Announcement::new(ledger, key)));
            }
            newer
        });
    }

    /// Forgets the jobs that no longer `exist`, and hangs up on their agents.
    pub fn retain(&self, exists: impl Fn(&Job) -> bool) {
        self.rooms.lock().retain(|job, _| exists(job));
    }

    /// Hangs up on the job's agents, and forgets it.
    pub fn remove(&self, job: &Job) {
        self.rooms.lock().remove(job);
    }

    /// How many agents are on the line.
    pub fn connections(&self) -> usize {
        self.rooms.lock().values().map(|room| room.lines.len()).sum()
    }

    /// Hangs up on the worker's older connection, which may be slow to notice that it is dead.
    pub(crate) fn plug_in(&self, job: Job, worker: WorkerId) -> Line<'_, Job> {
        let mut rooms = self.rooms.lock();
        let room = rooms.entry(job.clone()).or_default();
        let (hook, hung_up) = watch::channel(());
        room.opened += 1;
        room.lines.insert(worker.clone(), (room.opened, hook));
        let announcements = room.announcement.subscribe();
        Line { registry: self, job, worker, number: room.opened, announcements, hung_up }
    }
}

/// One agent's connection.
pub(crate) struct Line<'a, Job: Clone + Eq + Hash> {
    registry: &'a ConnectionRegistry<Job>,
    job: Job,
    pub(crate) worker: WorkerId,
    number: u64,
    pub(crate) announcements: watch::Receiver<Option<Arc<Announcement>>>,
    pub(crate) hung_up: watch::Receiver<()>,
}

impl<Job: Clone + Eq + Hash> Line<'_, Job> {
    /// `borrowed` stands for the report's memory, so it is held for as long as the report is.
    pub(crate) fn report(&self, report: Report, borrowed: Option<OwnedSemaphorePermit>) {
        let last_report = LastReport { report: Arc::new(report), connected: true };
        self.change(|room| _ = room.last_report.insert(self.worker.clone(), (last_report, borrowed)));
    }

    fn change(&self, change: impl FnOnce(&mut Room)) {
        let is_current =
            |room: &&mut Room| room.lines.get(&self.worker).is_some_and(|line| line.0 == self.number);
        let changed = self.registry.rooms.lock().get_mut(&self.job).filter(is_current).map(change);
        if changed.is_some() {
            (self.registry.on_change)(&self.job);
        }
    }
}

impl<Job: Clone + Eq + Hash> Drop for Line<'_, Job> {
    fn drop(&mut self) {
        self.change(|room| {
            room.lines.remove(&self.worker);
            room.last_report
                .entry(self.worker.clone())
                .and_modify(|(last_report, _)| last_report.connected = false);
        });
    }
}
