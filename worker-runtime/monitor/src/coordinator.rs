//! Rank 0's monitor. It polls all ranks for their status, acts on the answers, and writes the timeline.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Instant;

use roundel_collectives::Rank;
use roundel_engine::tracker::{self, OpKey, RankStatus, Recording};
use roundel_membership::Diagnosis;
use roundel_net::handshake::{Authenticated, Key};
use roundel_net::listener::{AcceptThread, Limits};
use roundel_net::network;
use serde_json::json;

use crate::connection::{self, Connection};
use crate::protocol::{ANSWER_TIMEOUT, COLLECT_INTERVAL, COORDINATOR, ClientMessage, CoordinatorMessage};
use crate::report::Reporter;
use crate::shared::Shared;
use crate::stacks::print_stacks;
use crate::stall::{self, MissingRanks, WarningTimer};
use crate::timeline_server::TimelineServer;
use crate::trace::Trace;

/// The coordinator's connection to one rank. A rank may connect only once.
enum Peer {
    Expected,
    Connected(Connection),
    /// It has left, or it is the coordinator itself.
    Closed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum PollKind {
    Regular,
    /// It follows at once on a poll that found new overdue operations, to learn who has submitted those.
    FollowUp,
}

/// A status poll that awaits its answers.
struct OpenPoll {
    kind: PollKind,
    /// By rank.
    answers: Vec<Option<RankStatus>>,
    deadline: Instant,
    /// Their receivers wake when these are dropped.
    waiters: Vec<Sender<()>>,
}

pub(crate) struct Coordinator {
    shared: Arc<Shared>,
    /// A rank that is alone has none.
    _accept_thread: Option<AcceptThread>,
    accepted: Receiver<Authenticated>,
    /// By rank.
    peers: Vec<Peer>,
    timeline_server: Option<TimelineServer>,
    last_poll_number: u64,
    open_poll: Option<OpenPoll>,
    /// The overdue operations that each poll asks about.
    suspects: Vec<OpKey>,
    /// Whether some rank has been busy since the last poll. If none has, there is no next one.
    wants_poll: bool,
    reporter: Reporter,
    warning_timer: WarningTimer,
    /// The missing ranks that have printed their stacks in this stall.
    have_printed_stacks: BTreeSet<Rank>,
}

impl Coordinator {
    /// Starts to accept clients, and gives the port for them. `own` is where this rank accepts its peers.
    pub(crate) fn listen(
        shared: Arc<Shared>,
        size: usize,
        own: SocketAddr,
        key: &Key,
    ) -> io::Result<(Self, u16)> {
        network::allow_many_connections();
        let (sender, accepted) = mpsc::channel();
        let (accept_thread, port) = if size > 1 {
            let listener = network::listen(Some(own.ip()), 0)?;
            let port = listener.local_addr()?.port();
            let tracker = shared.tracker.clone();
            let on_peer = move |connection| {
                let _ = sender.send(connection);
                tracker.waker().wake();
            };
            let limits = Limits::for_peers(size);
            (Some(AcceptThread::spawn([listener.into()], limits, key, COORDINATOR.0 as u64, on_peer)?), port)
        } else {
            (None, 0)
        };
        // Without the server the job trains all the same, and whoever asks for a timeline is told.
        let timeline_server = shared.options.serves_timelines.then(|| TimelineServer::open(own.port()));
        let timeline_server = timeline_server.and_then(|server| {
            server.inspect_err(|error| tracing::info!("timelines cannot be asked for: {error}")).ok()
        });
        let peer = |rank| if Rank(rank) == COORDINATOR { Peer::Closed } else { Peer::Expected };
        let coordinator = Self {
            reporter: Reporter::new(shared.membership_id, size, shared.options.slow_after),
            shared,
            _accept_thread: accept_thread,
            accepted,
            peers: (0..size).map(peer).collect(),
            timeline_server,
            last_poll_number: 0,
            open_poll: None,
            suspects: Vec::new(),
            wants_poll: false,
            warning_timer: WarningTimer::default(),
            have_printed_stacks: BTreeSet::new(),
        };
        Ok((coordinator, port))
    }

    pub(crate) fn run(mut self) {
        let shared = self.shared.clone();
        let tracker = &shared.tracker;
        let poll_interval = shared.options.poll_interval();
        // When to read the tracker next. While this rank is idle there is no such time, and the tracker wakes it.
        let mut read_at = Some(Instant::now());
        let mut poll_at = Instant::now() + poll_interval;
        while !shared.is_stopping() {
            let deadlines = [
                read_at,
                self.may_start_poll().then_some(poll_at),
                self.open_poll.as_ref().map(|poll| poll.deadline),
                self.timeline_server.as_ref().and_then(TimelineServer::deadline),
            ];
            let was_woken = self.serve_sockets(deadlines.into_iter().flatten().min());
            let now = Instant::now();
            let waiters = std::mem::take(&mut *shared.poll_waiters.lock());
            let has_switched = self.update_recording();
            if was_woken || has_switched || read_at.is_some_and(|at| at <= now) {
                let is_busy = tracker.is_busy();
                self.wants_poll |= is_busy;
                self.collect_own_spans();
                let interval = if tracker.is_recording() { COLLECT_INTERVAL } else { poll_interval };
                read_at = is_busy.then_some(now + interval);
            }
            if (self.may_start_poll() && poll_at <= now) || has_switched || !waiters.is_empty() {
                self.start_poll(PollKind::Regular, waiters);
                poll_at = now + poll_interval;
            }
            self.finish_poll();
            shared.timeline.lock().flush();
        }
        self.collect_own_spans();
        shared.timeline.lock().flush();
        (shared.report)(Diagnosis::default());
    }

    /// Sleeps until a socket is ready, and handles what has come. Returns whether the waker was woken.
    fn serve_sockets(&mut self, deadline: Option<Instant>) -> bool {
        let waker = self.shared.tracker.waker();
        let mut watched = vec![waker.poll_fd()];
        let mut ranks = Vec::new();
        for (rank, peer) in self.peers.iter().enumerate() {
            if let Peer::Connected(connection) = peer {
                watched.push(connection.poll_fd());
                ranks.push(Rank(rank));
            }
        }
        watched.extend(self.timeline_server.as_ref().map(TimelineServer::poll_fd));
        let ready = connection::wait(watched, deadline);
        if ready[0] {
            waker.drain();
        }
        for (rank, _) in ranks.into_iter().zip(&ready[1..]).filter(|(_, is_ready)| **is_ready) {
            self.receive_from(rank);
        }
        while let Ok(Authenticated { socket, peer, .. }) = self.accepted.try_recv() {
            if admit(&mut self.peers, Rank(peer as usize), Connection::new(socket)) {
                self.send(Rank(peer as usize), &self.poll_message());
            }
        }
        if let Some(server) = &mut self.timeline_server {
            server.serve();
        }
        ready[0]
    }

    fn receive_from(&mut self, rank: Rank) {
        let Peer::Connected(connection) = &mut self.peers[rank.0] else { return };
        match connection.exchange() {
            Ok(messages) => {
                for message in messages {
                    self.handle(rank, message);
                }
            }
            Err(error) => {
                tracing::debug!("the monitor of rank {rank} has gone: {error}");
                self.peers[rank.0] = Peer::Closed;
            }
        }
    }

    fn handle(&mut self, rank: Rank, message: ClientMessage) {
        match message {
            ClientMessage::Ping { sent, wants_poll } => {
                self.send(rank, &CoordinatorMessage::Pong { sent, received: tracker::now() });
                self.wants_poll |= wants_poll;
            }
            ClientMessage::Status { poll, status } => {
                if let Some(open_poll) = &mut self.open_poll
                    && poll == self.last_poll_number
                {
                    open_poll.answers[rank.0] = Some(status);
                }
            }
            ClientMessage::Spans { batch, offset } => {
                self.for_each_trace(|trace| trace.add(rank, &batch, offset))
            }
        }
    }

    /// Drops the message if the rank is far behind: a frozen one reads nothing, and must not fill this one's memory.
    fn send(&mut self, rank: Rank, message: &CoordinatorMessage) {
        if let Peer::Connected(connection) = &mut self.peers[rank.0]
            && !connection.is_congested()
        {
            connection.send(message);
        }
    }

    fn send_to_all(&mut self, message: &CoordinatorMessage) {
        for rank in 0..self.peers.len() {
            self.send(Rank(rank), message);
        }
    }

    /// The script's timeline and one that `kubectl` has asked for may record at the same time.
    fn for_each_trace(&mut self, action: impl FnMut(&mut Trace)) {
        let mut timeline = self.shared.timeline.lock();
        let served = self.timeline_server.as_mut().and_then(TimelineServer::trace);
        timeline.trace().into_iter().chain(served).for_each(action);
    }

    /// Has the tracker record what the traces need. Returns whether that turned it on or off.
    fn update_recording(&mut self) -> bool {
        let mut recording = Recording::Off;
        self.for_each_trace(|trace| recording = recording.max(trace.recording));
        let was_recording = self.shared.tracker.is_recording();
        self.shared.tracker.set_recording(recording);
        self.shared.tracker.is_recording() != was_recording
    }

    fn collect_own_spans(&mut self) {
        let batch = self.shared.tracker.take_batch();
        self.for_each_trace(|trace| trace.add(COORDINATOR, &batch, 0));
    }

    fn may_start_poll(&self) -> bool {
        self.wants_poll && self.open_poll.is_none()
    }

    fn poll_message(&self) -> CoordinatorMessage {
        CoordinatorMessage::Poll {
            number: self.last_poll_number,
            is_recording: self.shared.tracker.is_recording(),
            keys: self.suspects.clone(),
        }
    }

    /// Replaces a poll that is still open, and takes over its waiters.
    fn start_poll(&mut self, kind: PollKind, mut waiters: Vec<Sender<()>>) {
        self.last_poll_number += 1;
        self.wants_poll = false;
        self.send_to_all(&self.poll_message());
        let mut answers = vec![None; self.peers.len()];
        answers[COORDINATOR.0] =
            Some(self.shared.tracker.status(self.shared.options.warn_after, &self.suspects));
        if let Some(replaced) = self.open_poll.take() {
            waiters.extend(replaced.waiters);
        }
        self.open_poll = Some(OpenPoll { kind, answers, deadline: Instant::now() + ANSWER_TIMEOUT, waiters });
    }

    /// Acts on the open poll, if no more answers are to come.
    fn finish_poll(&mut self) {
        let is_over = |poll: &mut OpenPoll| {
            let is_settled =
                |(answer, peer): (&Option<_>, &Peer)| answer.is_some() || matches!(peer, Peer::Closed);
            poll.deadline <= Instant::now() || poll.answers.iter().zip(&self.peers).all(is_settled)
        };
        let Some(OpenPoll { kind, answers, waiters, .. }) = self.open_poll.take_if(is_over) else { return };
        let suspects =
            stall::oldest_overdue(&answers).into_iter().map(|overdue| overdue.key.clone()).collect();
        let asked = std::mem::replace(&mut self.suspects, suspects);
        if kind == PollKind::Regular && self.suspects.iter().any(|key| !asked.contains(key)) {
            self.start_poll(PollKind::FollowUp, waiters);
            return self.finish_poll();
        }
        self.wants_poll |= !self.suspects.is_empty();
        let missing = MissingRanks::find(&answers, &asked, &self.shared.engine.sets());
        if let Some(diagnosis) = self.reporter.update(&answers, missing.to_stall(), tracker::now()) {
            (self.shared.report)(diagnosis);
        }
        self.act_on_stall(&missing);
    }

    fn act_on_stall(&mut self, missing: &MissingRanks) {
        let shared = self.shared.clone();
        let shut_down_after = shared.options.shut_down_after;
        let shutdown_reason = missing.shutdown_reason(shut_down_after);
        let is_due = self.warning_timer.is_due(missing, shared.options.warn_after, Instant::now());
        if is_due || shutdown_reason.is_some() {
            tracing::warn!("{}", missing.warning(shut_down_after));
            let args = json!({"missing": missing.to_stall().map(|stall| stall.missing)});
            self.for_each_trace(|trace| trace.mark("STALL", tracker::now(), &args));
        }
        let ranks = missing.ranks().map(|(rank, _)| rank).collect();
        let have_printed = std::mem::replace(&mut self.have_printed_stacks, ranks);
        for (rank, names) in missing.ranks().filter(|(rank, _)| !have_printed.contains(rank)) {
            if rank == COORDINATOR {
                print_stacks(rank, &names);
            } else {
                self.send(rank, &CoordinatorMessage::PrintStacks(names));
            }
        }
        if let Some(reason) = shutdown_reason {
            self.send_to_all(&CoordinatorMessage::Stop(reason.clone()));
            shared.engine.stop(&reason);
        }
    }
}

/// Keeps the connection and returns `true`, if `rank` is expected.
fn admit(peers: &mut [Peer], rank: Rank, connection: Connection) -> bool {
    let Some(peer @ Peer::Expected) = peers.get_mut(rank.0) else { return false };
    *peer = Peer::Connected(connection);
    true
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn only_a_rank_of_the_membership_is_admitted_and_only_once() {
        let mut peers = [Peer::Closed, Peer::Expected, Peer::Expected];
        let connection = || Connection::new(UnixStream::pair().unwrap().0.into());
        let outcomes = [0, 7, 1, 1].map(|rank| admit(&mut peers, Rank(rank), connection()));
        assert_eq!(outcomes, [false, false, true, false]);
    }
}
