//! The agent's end of the socket on which training processes take their seats.

use std::collections::HashMap;
use std::io;
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use roundel_rendezvous::local::{self, Channel, Note, Notice, Seat};
use roundel_rendezvous::{Activity, Diagnosis, ExitCause, Moment, Pace, Progress, Roster, Saves, Trouble};
use tokio::sync::Notify;

use crate::output::Tail;

/// What is known of one running process, shared by the threads that watch it.
pub(crate) struct Record {
    pub(crate) seat: Seat,
    pub(crate) listener: Arc<TcpListener>,
    /// Open from the process's `init` until its `shutdown`.
    pub(crate) channel: Option<Arc<Channel>>,
    /// When it shut its engine down. A process that has done so is on its way out.
    pub(crate) left_at: Option<Moment>,
    /// What the process has said of why it may end.
    pub(crate) foretold: ExitCause,
    pub(crate) finishing: bool,
    pub(crate) trouble: Option<Trouble>,
    pub(crate) progress: Option<Progress>,
    pub(crate) pace: Option<Pace>,
    pub(crate) saves: Saves,
    pub(crate) diagnosis: Option<Arc<Diagnosis>>,
    pub(crate) dismissible: bool,
    /// The agent's ticks since the process last showed that it runs.
    pub(crate) missed_pulses: u32,
    pub(crate) tail: Tail,
}

impl Record {
    pub(crate) fn new(seat: Seat, listener: Arc<TcpListener>) -> Self {
        let tail = Tail::default();
        Self {
            seat,
            listener,
            channel: None,
            left_at: None,
            foretold: ExitCause::Own,
            finishing: false,
            trouble: None,
            progress: None,
            pace: None,
            saves: Saves::default(),
            diagnosis: None,
            dismissible: false,
            missed_pulses: 0,
            tail,
        }
    }

    pub(crate) fn reseat(&mut self, roster: &Roster) {
        let is_new = self.seat.roster.epoch != roster.epoch;
        self.seat.roster = roster.clone();
        // All members enter a new epoch with session 0, however often each has called `init`.
        if is_new {
            self.seat.session = u32::from(self.channel.is_some());
        }
        self.tell(&Notice::Reseated(Seat { session: 0, ..self.seat.clone() }));
    }

    /// Returns whether the process was listening.
    pub(crate) fn tell(&self, notice: &Notice) -> bool {
        self.channel.as_ref().is_some_and(|channel| channel.send(notice).is_ok())
    }

    /// Whether it will hear of its dismissal, and leave at a commit.
    pub(crate) fn leaves_by_itself(&self) -> bool {
        self.channel.is_some() && self.follows_epochs()
    }

    /// A process of a fixed-size job may hold the state too, but no new epoch would come to let it go.
    fn follows_epochs(&self) -> bool {
        self.seat.roster.elastic.is_some()
            && self.progress.is_some_and(|progress| progress.synced && progress.activity != Activity::Left)
    }

    /// Every rank can be dismissed, but only rank 0 has a checkpoint to save then.
    pub(crate) fn saves_on_stop(&self) -> bool {
        self.dismissible && self.seat.roster.position == 0 && self.seat.slot == 0
    }

    pub(crate) fn tell_finishing(&mut self) {
        self.finishing = true;
        self.tell(&Notice::Finishing);
    }

    fn take_note(&mut self, note: Note) {
        let now = Moment::now();
        match note {
            Note::Pulse => self.missed_pulses = 0,
            Note::PeerLost => self.foretold = ExitCause::PeerLost,
            Note::OutOfMemory => self.foretold = ExitCause::OutOfMemory,
            Note::Trouble(trouble) => self.trouble = trouble,
            // It has got over the loss, so its next failure is its own.
            Note::Progress(progress) => (self.progress, self.foretold) = (Some(progress), ExitCause::Own),
            Note::Pace(pace) => self.pace = Some(pace),
            Note::Diagnosis(found) => self.diagnosis = (found != Diagnosis::default()).then(|| found.into()),
            Note::Dismissible(dismissible) => self.dismissible = dismissible,
            Note::Saved(step) => {
                (self.saves.saved, self.saves.problem, self.saves.tried_at) = (Some((step, now)), None, now);
            }
            Note::Resumed(step, damage) => (self.saves.resumed, self.saves.damage) = (step, damage),
            Note::EarlierRun(note) => self.saves.earlier_run = Some(note),
            Note::StoreProblem(problem) => (self.saves.problem, self.saves.tried_at) = (problem, now),
        }
    }
}

type Guests = Mutex<HashMap<String, Weak<Mutex<Record>>>>;

pub(crate) struct Reception {
    name: String,
    guests: Arc<Guests>,
}

impl Reception {
    /// `changed` is notified whenever a process's record changes.
    pub(crate) fn open(changed: Arc<Notify>) -> io::Result<Self> {
        let name = local::secret()?;
        let listener = local::listen(&name)?;
        let guests = Arc::<Guests>::default();
        let reception = Self { name, guests: guests.clone() };
        std::thread::Builder::new().spawn(move || {
            for stream in listener.incoming().flatten() {
                let (guests, changed) = (guests.clone(), changed.clone());
                let _ = std::thread::Builder::new().spawn(move || attend(stream, &guests, &changed));
            }
        })?;
        Ok(reception)
    }

    /// Returns the ticket with which a process claims `record`'s seat.
    pub(crate) fn expect(&self, record: &Arc<Mutex<Record>>) -> io::Result<String> {
        let secret = local::secret()?;
        let mut guests = self.guests.lock();
        guests.retain(|_, record| record.strong_count() > 0);
        guests.insert(secret.clone(), Arc::downgrade(record));
        Ok(format!("{}:{secret}", self.name))
    }
}

fn attend(stream: UnixStream, guests: &Guests, changed: &Notify) -> io::Result<()> {
    let (channel, secret) = Channel::answer(stream)?;
    let record = guests.lock().get(&secret).and_then(Weak::upgrade).ok_or(io::ErrorKind::PermissionDenied)?;
    let channel = Arc::new(channel);
    let mut inbox = channel.inbox()?;
    {
        let mut record = record.lock();
        if record.channel.as_ref().is_some_and(|channel| channel.is_open()) {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        channel.seat(&record.listener, &record.seat)?;
        record.seat.session += 1;
        (record.channel, record.left_at, record.foretold) = (Some(channel.clone()), None, ExitCause::Own);
        if record.finishing {
            record.tell_finishing();
        }
    }
    while let Ok(note) = inbox.receive() {
        let is_news = !matches!(note, Note::Pulse);
        record.lock().take_note(note);
        if is_news {
            changed.notify_one();
        }
    }
    let mut record = record.lock();
    if record.channel.take_if(|current| Arc::ptr_eq(current, &channel)).is_some() {
        (record.left_at, record.trouble, record.dismissible) = (Some(Moment::now()), None, false);
        record.diagnosis = None;
    }
    changed.notify_one();
    Ok(())
}

#[cfg(test)]
mod tests {
    use roundel_rendezvous::{Epoch, EpochKey};

    use super::*;

    #[test]
    fn a_synced_process_of_a_fixed_size_job_follows_no_epochs() {
        let roster = Roster {
            epoch: Epoch(1),
            key: EpochKey(Vec::new()),
            hosts: Vec::new(),
            position: 0,
            elastic: None,
            saved_step: None,
            checkpointed: false,
        };
        let seat = Seat { roster, slot: 0, session: 0, order: Vec::new() };
        let mut record = Record::new(seat, TcpListener::bind("127.0.0.1:0").unwrap().into());
        record.take_note(Note::Progress(Progress {
            epoch: Epoch(1),
            activity: Activity::Training,
            synced: true,
        }));
        assert!(!record.follows_epochs());
    }
}
