use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::membership::Ledger;
use crate::{EpochKey, Report, WorkerId};

/// An agent's last report.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Heard {
    /// What it said.
    pub report: Arc<Report>,
    /// Whether it is still on the line.
    pub connected: bool,
}

pub(crate) type Announcement = Option<Arc<(Ledger, EpochKey)>>;

#[derive(Default)]
struct Room {
    heard: HashMap<WorkerId, Heard>,
    /// Each worker's newest connection. An older one may be slow to notice that it is dead.
    lines: HashMap<WorkerId, u64>,
    opened: u64,
    announcement: watch::Sender<Announcement>,
}

/// Stands between the server's connections and whoever runs each job's state machine.
pub struct Switchboard<Job> {
    rooms: Mutex<HashMap<Job, Room>>,
    on_change: Box<dyn Fn(&Job) + Send + Sync>,
}

impl<Job: Clone + Eq + Hash> Switchboard<Job> {
    /// `on_change` is called whenever what was heard from a job's agents changes.
    pub fn new(on_change: impl Fn(&Job) + Send + Sync + 'static) -> Self {
        Self { rooms: Mutex::default(), on_change: Box::new(on_change) }
    }

    /// What the job's agents last said. Workers that no longer `exist` are forgotten.
    pub fn heard(&self, job: &Job, exists: impl Fn(&WorkerId) -> bool) -> HashMap<WorkerId, Heard> {
        let mut rooms = self.rooms.lock();
        let Some(room) = rooms.get_mut(job) else { return HashMap::new() };
        room.heard.retain(|worker, heard| heard.connected || exists(worker));
        room.heard.clone()
    }

    /// Tells the job's agents, now and whenever they connect. Store the ledger first.
    pub fn announce(&self, job: &Job, ledger: Ledger, key: EpochKey) {
        self.rooms.lock().entry(job.clone()).or_default().announcement.send_if_modified(|current| {
            let newer = current.as_ref().is_none_or(|current| current.0.revision < ledger.revision);
            if newer {
                *current = Some(Arc::new((ledger, key)));
            }
            newer
        });
    }

    /// Forgets the jobs that no longer `exist`, and hangs up on their agents.
    pub fn retain(&self, exists: impl Fn(&Job) -> bool) {
        self.rooms.lock().retain(|job, _| exists(job));
    }

    /// How many agents are on the line.
    pub fn connections(&self) -> usize {
        self.rooms.lock().values().map(|room| room.lines.len()).sum()
    }

    pub(crate) fn plug_in(
        &self,
        job: Job,
        worker: WorkerId,
    ) -> (Line<'_, Job>, watch::Receiver<Announcement>) {
        let mut rooms = self.rooms.lock();
        let room = rooms.entry(job.clone()).or_default();
        room.opened += 1;
        room.lines.insert(worker.clone(), room.opened);
        (Line { switchboard: self, job, worker, number: room.opened }, room.announcement.subscribe())
    }
}

/// One agent's connection.
pub(crate) struct Line<'a, Job: Clone + Eq + Hash> {
    switchboard: &'a Switchboard<Job>,
    job: Job,
    worker: WorkerId,
    number: u64,
}

impl<Job: Clone + Eq + Hash> Line<'_, Job> {
    /// Returns `false` if a newer line has replaced this one.
    pub(crate) fn report(&self, report: Report) -> bool {
        self.change(|room| {
            room.heard.insert(self.worker.clone(), Heard { report: Arc::new(report), connected: true });
        })
    }

    fn change(&self, change: impl FnOnce(&mut Room)) -> bool {
        let mut rooms = self.switchboard.rooms.lock();
        let room = rooms.get_mut(&self.job).filter(|room| room.lines.get(&self.worker) == Some(&self.number));
        let current = room.map(change).is_some();
        drop(rooms);
        (self.switchboard.on_change)(&self.job);
        current
    }
}

impl<Job: Clone + Eq + Hash> Drop for Line<'_, Job> {
    fn drop(&mut self) {
        self.change(|room| {
            room.lines.remove(&self.worker);
            room.heard.entry(self.worker.clone()).and_modify(|heard| heard.connected = false);
        });
    }
}
