//! The agent's end of the socket on which training processes take their seats.

use std::collections::HashMap;
use std::io;
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use roundel_membership::{
    Activity, CheckpointReport, ConnectProblem, Diagnosis, ElasticStatus, ExitCause, Membership, Throughput,
    Timestamp,
};
use roundel_membership::{AgentEvent, ProcessEvent, RankAssignment};
use roundel_rendezvous::local::{self, Channel};
use tokio::sync::Notify;

use crate::output::Tail;

/// What is known of one running process, shared by the threads that watch it.
pub(crate) struct Record {
    pub(crate) assignment: RankAssignment,
    pub(crate) listener: Arc<TcpListener>,
    /// Open from the process's `init` until its `shutdown`.
    pub(crate) channel: Option<Arc<Channel>>,
    /// When it shut its engine down. A process that has done so is on its way out.
    pub(crate) left_at: Option<Timestamp>,
    /// What the process has said of why it may end.
    pub(crate) foretold: ExitCause,
    pub(crate) finishing: bool,
    pub(crate) connect_problem: Option<ConnectProblem>,
    pub(crate) progress: Option<ElasticStatus>,
    pub(crate) throughput: Option<Throughput>,
    pub(crate) checkpoints: CheckpointReport,
    pub(crate) diagnosis: Option<Arc<Diagnosis>>,
    pub(crate) dismissible: bool,
    /// The agent's ticks since the process last showed that it runs.
    pub(crate) missed_pulses: u32,
    pub(crate) tail: Tail,
}

impl Record {
    pub(crate) fn new(assignment: RankAssignment, listener: Arc<TcpListener>) -> Self {
        let tail = Tail::default();
        Self {
            assignment,
            listener,
            channel: None,
            left_at: None,
            foretold: ExitCause::Own,
            finishing: false,
            connect_problem: None,
            progress: None,
            throughput: None,
            checkpoints: CheckpointReport::default(),
            diagnosis: None,
            dismissible: false,
            missed_pulses: 0,
            tail,
        }
    }

    pub(crate) fn reseat(&mut self, membership: &Membership) {
        let is_new = self.assignment.membership.membership_id != membership.membership_id;
        self.assignment.membership = membership.clone();
        // All members enter a new epoch with session 0, however often each has called `init`.
        if is_new {
            self.assignment.session = u32::from(self.channel.is_some());
        }
        self.tell(&AgentEvent::Reassigned(RankAssignment { session: 0, ..self.assignment.clone() }));
    }

    /// Returns whether the process was listening.
    pub(crate) fn tell(&self, notice: &AgentEvent) -> bool {
        self.channel.as_ref().is_some_and(|channel| channel.send(notice).is_ok())
    }

    /// Whether it will hear of its dismissal, and leave at a commit.
    pub(crate) fn leaves_by_itself(&self) -> bool {
        self.channel.is_some() && self.follows_epochs()
    }

    /// A process of a fixed-size job may hold the state too, but no new epoch would come to let it go.
    fn follows_epochs(&self) -> bool {
        self.assignment.membership.elastic.is_some()
            && self.progress.is_some_and(|progress| progress.synced && progress.activity != Activity::Left)
    }

    /// Every rank can be dismissed, but only rank 0 has a checkpoint to save then.
    pub(crate) fn saves_on_stop(&self) -> bool {
        self.dismissible && self.assignment.membership.position == 0 && self.assignment.slot == 0
    }

    pub(crate) fn tell_finishing(&mut self) {
        self.finishing = true;
        self.tell(&AgentEvent::Finishing);
    }

    fn take_note(&mut self, note: ProcessEvent) {
        let now = roundel_rendezvous::now();
        match note {
            ProcessEvent::Heartbeat => self.missed_pulses = 0,
            ProcessEvent::PeerLost => self.foretold = ExitCause::PeerLost,
            ProcessEvent::OutOfMemory => self.foretold = ExitCause::OutOfMemory,
            ProcessEvent::ConnectProblem(connect_problem) => self.connect_problem = connect_problem,
            // It has got over the loss, so its next failure is its own.
            ProcessEvent::ElasticStatus(progress) => {
                (self.progress, self.foretold) = (Some(progress), ExitCause::Own)
            }
            ProcessEvent::Throughput(throughput) => self.throughput = Some(throughput),
            ProcessEvent::Diagnosis(found) => {
                self.diagnosis = (found != Diagnosis::default()).then(|| found.into())
            }
            ProcessEvent::StopsAtCommit(dismissible) => self.dismissible = dismissible,
            ProcessEvent::Saved(step) => {
                (self.checkpoints.saved, self.checkpoints.problem, self.checkpoints.tried_at) =
                    (Some((step, now)), None, now);
            }
            ProcessEvent::Resumed(step, damage) => {
                (self.checkpoints.resumed, self.checkpoints.damage) = (step, damage)
            }
            ProcessEvent::EarlierRun(note) => self.checkpoints.earlier_run = Some(note),
            ProcessEvent::StoreProblem(problem) => {
                (self.checkpoints.problem, self.checkpoints.tried_at) = (problem, now)
            }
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
        channel.assignment(&record.listener, &record.assignment)?;
        record.assignment.session += 1;
        (record.channel, record.left_at, record.foretold) = (Some(channel.clone()), None, ExitCause::Own);
        if record.finishing {
            record.tell_finishing();
        }
    }
    while let Ok(note) = inbox.receive() {
        let is_news = !matches!(note, ProcessEvent::Heartbeat);
        record.lock().take_note(note);
        if is_news {
            changed.notify_one();
        }
    }
    let mut record = record.lock();
    if record.channel.take_if(|current| Arc::ptr_eq(current, &channel)).is_some() {
        (record.left_at, record.connect_problem, record.dismissible) =
            (Some(roundel_rendezvous::now()), None, false);
        record.diagnosis = None;
    }
    changed.notify_one();
    Ok(())
}

#[cfg(test)]
mod tests {
    use roundel_membership::{MembershipId, MembershipKey};

    use super::*;

    #[test]
    fn a_synced_process_of_a_fixed_size_job_follows_no_epochs() {
        let membership = Membership {
            membership_id: MembershipId(1),
            key: MembershipKey(Vec::new()),
            hosts: Vec::new(),
            position: 0,
            elastic: None,
            saved_step: None,
            checkpointed: false,
        };
        let assignment = RankAssignment { membership, slot: 0, session: 0, order: Vec::new() };
        let mut record = Record::new(assignment, TcpListener::bind("127.0.0.1:0").unwrap().into());
        record.take_note(ProcessEvent::ElasticStatus(ElasticStatus {
            membership_id: MembershipId(1),
            activity: Activity::Training,
            synced: true,
        }));
        assert!(!record.follows_epochs());
    }
}
