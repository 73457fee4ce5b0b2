//! The monitor of a rank other than 0. It answers roll calls and hands its spans over.

use std::sync::Arc;
use std::time::Instant;

use roundel_membership::Diagnosis;
use rustix::event::{PollFd, PollFlags};

use super::clock::Clock;
use super::line::{self, Down, LONGEST_MESSAGE, Line, Up};
use super::stall::Finding;
use super::{ANSWER_WITHIN, COLLECT_EVERY, FAREWELL, Post, say};
use roundel_engine::tracker;

/// Round trips that set the clock when a recording starts.
const SAMPLES: u32 = 8;

pub(crate) struct Spoke {
    post: Arc<Post>,
    line: Option<Line>,
    clock: Clock,
    samples_due: u32,
    /// When rank 0 last called the roll. Its first call admits this rank.
    called_at: Option<Instant>,
    /// Since when rank 0 has owed an answer.
    owed_since: Option<Instant>,
    /// When this rank last warned that rank 0 is silent, if it still is.
    warned_at: Option<Instant>,
}

impl Spoke {
    pub(crate) fn new(post: Arc<Post>, line: Option<Line>) -> Self {
        let clock = Clock::default();
        Self { post, line, clock, samples_due: 0, called_at: None, owed_since: None, warned_at: None }
    }

    pub(crate) fn run(mut self) {
        let post = self.post.clone();
        let (tracker, tick) = (&post.tracker, post.options.tick());
        let (mut look_at, mut check_at) = (Some(Instant::now()), Instant::now() + tick);
        while !post.is_stopping() {
            let watched = [PollFd::new(&tracker.ear, PollFlags::IN)].into_iter();
            let watched = watched.chain(self.line.as_ref().map(Line::poll_fd)).collect();
            let ready = line::sleep(watched, look_at.map(|at| at.saturating_duration_since(Instant::now())));
            let was_recording = tracker.is_recording();
            self.listen();
            let now = Instant::now();
            if ready[0] || look_at.is_some_and(|at| at <= now) || tracker.is_recording() != was_recording {
                tracker.hush();
                let is_busy = tracker.is_busy() || self.warned_at.is_some();
                let is_behind = self.samples_due > 0 || !self.hand_over();
                if check_at <= now {
                    self.check(now);
                    check_at = now + tick;
                }
                look_at = if tracker.is_recording() {
                    (is_busy || (is_behind && self.line.is_some())).then_some(now + COLLECT_EVERY)
                } else {
                    is_busy.then_some(check_at)
                };
            }
        }
        self.leave();
    }

    fn send(&mut self, message: &Up) {
        if let Some(line) = self.line.as_mut().filter(|_| self.called_at.is_some()) {
            line.send(message);
        }
    }

    fn listen(&mut self) {
        match self.line.as_mut().map(|line| line.exchange(LONGEST_MESSAGE)) {
            Some(Ok(messages)) => messages.into_iter().for_each(|message| self.obey(message)),
            Some(Err(_)) => {
                self.line = None;
                self.post.tracker.record(false, false);
            }
            None => {}
        }
    }

    fn obey(&mut self, message: Down) {
        let post = self.post.clone();
        self.owed_since = None;
        match message {
            Down::Pong { sent, received } => {
                self.clock.sample(sent, received, tracker::now());
                self.samples_due = self.samples_due.saturating_sub(1);
                if self.samples_due > 0 {
                    self.ping(false);
                }
            }
            Down::Call { number, recording, asked } => {
                let is_first = self.called_at.replace(Instant::now()).is_none();
                if recording && (is_first || !post.tracker.is_recording()) {
                    self.samples_due = SAMPLES;
                    self.ping(false);
                } else {
                    self.hand_over();
                }
                post.tracker.record(recording, false);
                let status = post.tracker.status(post.options.warn_after, &asked);
                self.send(&Up::Answer { call: number, status });
            }
            Down::PrintStacks(names) => post.print_stacks(&names),
            Down::Stop(reason) => post.engine.stop(&reason),
        }
    }

    fn ping(&mut self, wants_call: bool) {
        self.send(&Up::Ping { sent: tracker::now(), wants_call });
    }

    /// Returns `false` if the spans have to wait.
    fn hand_over(&mut self) -> bool {
        if self.called_at.is_none() || self.line.as_ref().is_none_or(Line::is_congested) {
            return false;
        }
        let batch = self.post.tracker.take_batch();
        if !batch.is_empty() {
            self.send(&Up::Spans { batch, offset: self.clock.offset });
        }
        true
    }

    /// Rank 0 may be idle, and then calls the roll only when asked. If it is frozen, this rank speaks up.
    fn check(&mut self, now: Instant) {
        let post = self.post.clone();
        let overdue = post.tracker.status(post.options.warn_after, &[]).overdue;
        let is_forgotten = self.called_at.is_none_or(|at| now - at > 2 * post.options.tick());
        if self.owed_since.is_none() && (is_forgotten || post.tracker.is_recording()) {
            self.owed_since = Some(now);
            self.ping(is_forgotten);
        }
        let mut finding = Finding::default();
        if self.owed_since.is_some_and(|since| now - since > ANSWER_WITHIN) {
            overdue.iter().for_each(|overdue| finding.add(0, overdue, true));
        }
        if finding.waited().is_some() || self.warned_at.is_some() {
            (post.report)(Diagnosis {
                membership_id: post.membership_id,
                stall: finding.report(),
                ..Diagnosis::default()
            });
        }
        let verdict = finding.verdict(post.options.shut_down_after);
        if post.should_warn(&finding, &mut self.warned_at) || verdict.is_some() {
            say(&finding.warning(post.options.shut_down_after));
        }
        verdict.into_iter().for_each(|reason| post.engine.stop(&reason));
    }

    fn leave(&mut self) {
        let (deadline, mut has_handed_over) = (Instant::now() + FAREWELL, false);
        while self.post.tracker.is_recording() && Instant::now() < deadline {
            has_handed_over = has_handed_over || (self.samples_due == 0 && self.hand_over());
            let Some(line) = self.line.as_ref().filter(|line| !(has_handed_over && line.is_flushed())) else {
                break;
            };
            line::sleep(vec![line.poll_fd()], Some(COLLECT_EVERY));
            self.listen();
        }
        if self.warned_at.is_some() {
            (self.post.report)(Diagnosis::default());
        }
    }
}
