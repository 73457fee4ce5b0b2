//! The monitor of a rank other than 0. It answers the coordinator's polls, and sends it this rank's spans.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use roundel_engine::tracker::{self, Recording};
use roundel_membership::Diagnosis;
use roundel_net::handshake::{ConnectError, Connector, Key, Progress};
use rustix::event::PollFd;

use crate::clock::Clock;
use crate::connection::{self, Connection};
use crate::protocol::{
    ANSWER_TIMEOUT, COLLECT_INTERVAL, COORDINATOR, ClientMessage, CoordinatorMessage, FLUSH_TIMEOUT,
};
use crate::shared::Shared;
use crate::stacks::print_stacks;
use crate::stall::{Evidence, MissingRanks, WarningTimer};

/// Round trips that set the clock when a recording starts.
const CLOCK_SAMPLES: u32 = 8;
const RECONNECT_INTERVAL: Duration = Duration::from_millis(200);

/// How far the connection to the coordinator has come.
enum State {
    WillConnect { at: Instant },
    Connecting(Box<Connector>),
    Connected(Connection),
    Closed,
}

impl State {
    fn poll_fd(&self) -> Option<PollFd<'_>> {
        match self {
            Self::Connecting(connector) => Some(connector.poll_fd()),
            Self::Connected(connection) => Some(connection.poll_fd()),
            Self::WillConnect { .. } | Self::Closed => None,
        }
    }

    fn deadline(&self) -> Option<Instant> {
        if let Self::WillConnect { at } = self { Some(*at) } else { None }
    }
}

pub(crate) struct Client {
    shared: Arc<Shared>,
    address: SocketAddr,
    key: Key,
    state: State,
    clock: Clock,
    /// Spans are held back until the clock has this many more samples.
    samples_due: u32,
    /// When the coordinator last polled this rank. It first does so when the rank connects.
    polled_at: Option<Instant>,
    /// Since when the coordinator has owed an answer.
    unanswered_since: Option<Instant>,
    /// For warnings that the coordinator is silent.
    warning_timer: WarningTimer,
}

impl Client {
    /// Starts to connect, so that a short job's spans have a way out before it ends.
    pub(crate) fn connect(shared: Arc<Shared>, address: SocketAddr, key: Key) -> Self {
        let mut client = Self {
            shared,
            address,
            key,
            state: State::WillConnect { at: Instant::now() },
            clock: Clock::default(),
            samples_due: 0,
            polled_at: None,
            unanswered_since: None,
            warning_timer: WarningTimer::default(),
        };
        client.advance();
        client
    }

    pub(crate) fn run(mut self) {
        let shared = self.shared.clone();
        let tracker = &shared.tracker;
        let poll_interval = shared.options.poll_interval();
        // When to read the tracker next. While this rank is idle there is no such time, and the tracker wakes it.
        let mut read_at = Some(Instant::now());
        let mut check_at = Instant::now() + poll_interval;
        while !shared.is_stopping() {
            let watched = [tracker.waker().poll_fd()].into_iter().chain(self.state.poll_fd()).collect();
            let was_woken =
                connection::wait(watched, read_at.into_iter().chain(self.state.deadline()).min())[0];
            let was_recording = tracker.is_recording();
            self.advance();
            let now = Instant::now();
            if was_woken || read_at.is_some_and(|at| at <= now) || tracker.is_recording() != was_recording {
                tracker.waker().drain();
                let is_busy = tracker.is_busy() || self.warning_timer.is_running();
                let holds_spans = self.samples_due > 0 || !self.send_spans();
                if check_at <= now {
                    self.check_coordinator(now);
                    check_at = now + poll_interval;
                }
                read_at = if tracker.is_recording() {
                    (is_busy || holds_spans).then_some(now + COLLECT_INTERVAL)
                } else {
                    is_busy.then_some(check_at)
                };
            }
        }
        self.flush_spans();
        if self.warning_timer.is_running() {
            (shared.report)(Diagnosis::default());
        }
    }

    /// Carries the connection on, and handles the messages that have come.
    fn advance(&mut self) {
        let rank = self.shared.rank;
        let mut messages = Vec::new();
        self.state = match std::mem::replace(&mut self.state, State::Closed) {
            State::WillConnect { at } if at <= Instant::now() => {
                match Connector::start(&self.address.into(), &self.key, rank.0 as u64, COORDINATOR.0 as u64) {
                    Ok(connector) => State::Connecting(connector),
                    Err(error) => {
                        tracing::warn!("rank {rank} cannot reach rank 0's monitor: {error}");
                        State::Closed
                    }
                }
            }
            State::Connecting(connector) => match connector.advance() {
                Ok(Progress::Pending(connector)) => State::Connecting(connector),
                Ok(Progress::Done(authenticated)) => State::Connected(Connection::new(authenticated.socket)),
                Err(error) => {
                    tracing::debug!("rank {rank} has not connected to rank 0's monitor: {error}");
                    after_connect_error(&error)
                }
            },
            State::Connected(mut connection) => match connection.exchange() {
                Ok(received) => {
                    messages = received;
                    State::Connected(connection)
                }
                Err(_) => State::Closed,
            },
            unchanged => unchanged,
        };
        if matches!(self.state, State::Closed) {
            self.shared.tracker.set_recording(Recording::Off);
        }
        for message in messages {
            self.handle(message);
        }
    }

    fn handle(&mut self, message: CoordinatorMessage) {
        let shared = self.shared.clone();
        self.unanswered_since = None;
        match message {
            CoordinatorMessage::Pong { sent, received } => {
                self.clock.sample(sent, received, tracker::now());
                self.samples_due = self.samples_due.saturating_sub(1);
                if self.samples_due > 0 {
                    self.sample_clock();
                }
            }
            CoordinatorMessage::Poll { number, is_recording, keys } => {
                let is_first = self.polled_at.replace(Instant::now()).is_none();
                if is_recording && (is_first || !shared.tracker.is_recording()) {
                    self.samples_due = CLOCK_SAMPLES;
                    self.sample_clock();
                } else {
                    self.send_spans();
                }
                shared.tracker.set_recording(if is_recording { Recording::Spans } else { Recording::Off });
                let status = shared.tracker.status(shared.options.warn_after, &keys);
                self.send(&ClientMessage::Status { poll: number, status });
            }
            CoordinatorMessage::PrintStacks(names) => print_stacks(shared.rank, &names),
            CoordinatorMessage::Stop(reason) => shared.engine.stop(&reason),
        }
    }

    fn send(&mut self, message: &ClientMessage) {
        if let State::Connected(connection) = &mut self.state {
            connection.send(message);
        }
    }

    fn sample_clock(&mut self) {
        self.send(&ClientMessage::Ping { sent: tracker::now(), wants_poll: false });
    }

    /// Returns `false` if the spans have to wait.
    fn send_spans(&mut self) -> bool {
        let has_room = matches!(&self.state, State::Connected(connection) if !connection.is_congested());
        if self.polled_at.is_none() || !has_room {
            return false;
        }
        let batch = self.shared.tracker.take_batch();
        if !batch.is_empty() {
            self.send(&ClientMessage::Spans { batch, offset: self.clock.offset });
        }
        true
    }

    /// Rank 0 may be idle, and then polls only when asked. If it is frozen, this rank reports the stall.
    fn check_coordinator(&mut self, now: Instant) {
        let shared = self.shared.clone();
        let options = &shared.options;
        let wants_poll = self.polled_at.is_none_or(|at| now - at > 2 * options.poll_interval());
        if self.unanswered_since.is_none() && (wants_poll || shared.tracker.is_recording()) {
            self.unanswered_since = Some(now);
            self.send(&ClientMessage::Ping { sent: tracker::now(), wants_poll });
        }
        let mut missing = MissingRanks::default();
        if self.unanswered_since.is_some_and(|since| now - since > ANSWER_TIMEOUT) {
            for overdue in &shared.tracker.status(options.warn_after, &[]).overdue {
                missing.add(COORDINATOR, overdue, Evidence::NoAnswer);
            }
        }
        if !missing.is_empty() || self.warning_timer.is_running() {
            let stall = missing.to_stall();
            (shared.report)(Diagnosis { membership_id: shared.membership_id, stall, ..Diagnosis::default() });
        }
        let shutdown_reason = missing.shutdown_reason(options.shut_down_after);
        if self.warning_timer.is_due(&missing, options.warn_after, now) || shutdown_reason.is_some() {
            tracing::warn!("{}", missing.warning(options.shut_down_after));
        }
        if let Some(reason) = shutdown_reason {
            shared.engine.stop(&reason);
        }
    }

    /// Gets the last spans to the coordinator, unless that takes too long.
    fn flush_spans(&mut self) {
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        let mut has_sent = false;
        while self.shared.tracker.is_recording() && Instant::now() < deadline {
            has_sent = has_sent || (self.samples_due == 0 && self.send_spans());
            if has_sent && matches!(&self.state, State::Connected(connection) if connection.is_flushed()) {
                return;
            }
            connection::wait(Vec::from_iter(self.state.poll_fd()), Some(Instant::now() + COLLECT_INTERVAL));
            self.advance();
        }
    }
}

/// A coordinator that was busy or slow is tried again. One that refuses the connection has ended.
fn after_connect_error(error: &ConnectError) -> State {
    let may_pass = match error {
        ConnectError::Closed => true,
        ConnectError::Io(error) => error.kind() == ErrorKind::TimedOut,
        ConnectError::WrongKey | ConnectError::WrongProtocol => false,
    };
    if may_pass { State::WillConnect { at: Instant::now() + RECONNECT_INTERVAL } } else { State::Closed }
}
