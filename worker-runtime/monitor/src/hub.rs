//! Rank 0's monitor. It calls the roll, judges the answers, and writes the timeline.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Instant;

use roundel_membership::{Counters, Diagnosis};
use rustix::event::{PollFd, PollFlags};
use serde_json::json;

use super::counter::Counter;
use super::line::{self, Down, LONGEST_MESSAGE, Line, Up};
use super::lobby::Lobby;
use super::stall::{self, Finding};
use super::straggler::Stragglers;
use super::trace::Trace;
use super::{ANSWER_WITHIN, COLLECT_EVERY, Post, say};
use roundel_engine::tracker::{self, OpKey, RankStatus};

struct Call {
    answers: Vec<Option<RankStatus>>,
    deadline: Instant,
    /// It follows at once on a call that found new suspects.
    is_second: bool,
    /// Their receivers wake when these are dropped.
    waiters: Vec<Sender<()>>,
}

pub(crate) struct Hub {
    post: Arc<Post>,
    lobby: Option<Lobby>,
    counter: Option<Counter>,
    lines: Vec<Option<Line>>,
    calls: u64,
    call: Option<Call>,
    asked: Vec<OpKey>,
    wants_call: bool,
    counters: Vec<Counters>,
    stragglers: Stragglers,
    warned_at: Option<Instant>,
    /// The missing ranks that have printed their stacks in this stall.
    shown: BTreeSet<usize>,
    reported: Diagnosis,
}

impl Hub {
    pub(crate) fn new(post: Arc<Post>, size: usize, lobby: Option<Lobby>, counter: Option<Counter>) -> Self {
        Self {
            post,
            lobby,
            counter,
            lines: (0..size).map(|_| None).collect(),
            calls: 0,
            call: None,
            asked: Vec::new(),
            wants_call: false,
            counters: vec![Counters::default(); size],
            stragglers: Stragglers::default(),
            warned_at: None,
            shown: BTreeSet::new(),
            reported: Diagnosis::default(),
        }
    }

    pub(crate) fn run(mut self) {
        let post = self.post.clone();
        let (tracker, tick) = (&post.tracker, post.options.tick());
        let (mut look_at, mut call_at) = (Some(Instant::now()), Instant::now() + tick);
        while !post.is_stopping() {
            let next_call = (self.wants_call && self.call.is_none()).then_some(call_at);
            let deadlines = [
                look_at,
                next_call,
                self.call.as_ref().map(|call| call.deadline),
                self.counter.as_ref().and_then(Counter::deadline),
            ];
            let is_rung = self.listen(deadlines.into_iter().flatten().min());
            let now = Instant::now();
            if is_rung {
                tracker.hush();
            }
            let waiters = std::mem::take(&mut *post.waiters.lock());
            let has_switched = self.switch_recording();
            if is_rung || has_switched || look_at.is_some_and(|at| at <= now) {
                let is_busy = tracker.is_busy();
                self.wants_call |= is_busy;
                self.collect();
                look_at = is_busy.then_some(now + if tracker.is_recording() { COLLECT_EVERY } else { tick });
            }
            let is_due = self.wants_call && self.call.is_none() && call_at <= now;
            if is_due || has_switched || !waiters.is_empty() {
                self.call_roll(waiters, false);
                call_at = now + tick;
            }
            self.conclude();
            post.timeline.lock().flush();
        }
        self.collect();
        post.timeline.lock().flush();
        (post.report)(Diagnosis::default());
    }

    /// Sleeps, and deals with what has come. Returns whether this process has rung.
    fn listen(&mut self, until: Option<Instant>) -> bool {
        let live: Vec<_> = (0..self.lines.len()).filter(|rank| self.lines[*rank].is_some()).collect();
        let watched = [PollFd::new(&self.post.tracker.ear, PollFlags::IN)]
            .into_iter()
            .chain(self.lines.iter().flatten().map(Line::poll_fd))
            .chain(self.counter.as_ref().map(Counter::poll_fd))
            .chain(self.lobby.iter().flat_map(Lobby::poll_fds));
        let ready =
            line::sleep(watched.collect(), until.map(|at| at.saturating_duration_since(Instant::now())));
        for (rank, _) in live.into_iter().zip(&ready[1..]).filter(|(_, ready)| **ready) {
            match self.lines[rank].as_mut().map(|line| line.exchange(LONGEST_MESSAGE)) {
                Some(Ok(messages)) => messages.into_iter().for_each(|message| self.hear(rank, message)),
                _ => self.lines[rank] = None,
            }
        }
        for (rank, mut line) in self.lobby.as_mut().map(Lobby::admit).unwrap_or_default() {
            line.send(&self.question());
            self.lines[rank] = Some(line);
        }
        self.lobby.take_if(|lobby| lobby.is_done());
        self.counter.iter_mut().for_each(|counter| counter.serve(false));
        ready[0]
    }

    fn hear(&mut self, rank: usize, message: Up) {
        match message {
            Up::Ping { sent, wants_call } => {
                self.tell(rank, &Down::Pong { sent, received: tracker::now() });
                self.wants_call |= wants_call;
            }
            Up::Answer { call, status } => {
                if let Some(open) = self.call.as_mut().filter(|_| call == self.calls) {
                    open.answers[rank] = Some(status);
                }
            }
            Up::Spans { batch, offset } => self.on_traces(|trace| trace.add(rank, &batch, offset)),
            Up::Greeting { .. } => {}
        }
    }

    /// A frozen rank reads nothing, and must not fill this one's memory.
    fn tell(&mut self, rank: usize, message: &Down) {
        if let Some(line) = self.lines[rank].as_mut().filter(|line| !line.is_congested()) {
            line.send(message);
        }
    }

    fn tell_all(&mut self, message: &Down) {
        (1..self.lines.len()).for_each(|rank| self.tell(rank, message));
    }

    fn on_traces(&mut self, action: impl FnMut(&mut Trace)) {
        let mut timeline = self.post.timeline.lock();
        timeline.trace().into_iter().chain(self.counter.as_mut().and_then(Counter::trace)).for_each(action);
    }

    fn switch_recording(&mut self) -> bool {
        let (mut spans, mut rounds) = (false, false);
        self.on_traces(|trace| (spans, rounds) = (true, rounds || trace.marks_cycles));
        let has_switched = spans != self.post.tracker.is_recording();
        self.post.tracker.record(spans, rounds);
        has_switched
    }

    fn collect(&mut self) {
        let batch = self.post.tracker.take_batch();
        self.on_traces(|trace| trace.add(0, &batch, 0));
    }

    fn question(&self) -> Down {
        let recording = self.post.tracker.is_recording();
        Down::Call { number: self.calls, recording, asked: self.asked.clone() }
    }

    fn call_roll(&mut self, mut waiters: Vec<Sender<()>>, is_second: bool) {
        (self.calls, self.wants_call) = (self.calls + 1, false);
        self.tell_all(&self.question());
        let mut answers = vec![None; self.lines.len()];
        answers[0] = Some(self.post.tracker.status(self.post.options.warn_after, &self.asked));
        waiters.extend(self.call.take().into_iter().flat_map(|call| call.waiters));
        self.call = Some(Call { answers, deadline: Instant::now() + ANSWER_WITHIN, is_second, waiters });
    }

    fn conclude(&mut self) {
        let may_answer = |rank: usize| {
            self.lines[rank].is_some() || self.lobby.as_ref().is_some_and(|lobby| lobby.expects(rank))
        };
        let is_over = |call: &mut Call| {
            call.deadline <= Instant::now()
                || call.answers.iter().enumerate().all(|(rank, answer)| answer.is_some() || !may_answer(rank))
        };
        let Some(Call { answers, is_second, waiters, .. }) = self.call.take_if(is_over) else { return };
        // Only now is it known what to ask all ranks about.
        let suspects = stall::suspects(&answers).into_iter().map(|overdue| overdue.subject.clone()).collect();
        let asked = std::mem::replace(&mut self.asked, suspects);
        if !is_second && self.asked.iter().any(|subject| !asked.contains(subject)) {
            self.call_roll(waiters, true);
            return self.conclude();
        }
        let finding = Finding::of(&answers, &asked, &self.post.engine.sets());
        self.wants_call |= !self.asked.is_empty();
        for (counters, answer) in self.counters.iter_mut().zip(&answers) {
            *counters = answer.as_ref().map_or(*counters, |answer| answer.counters);
        }
        if let Some(time) = self.post.options.slow_after.filter(|_| answers.iter().all(Option::is_some)) {
            self.stragglers.observe(&self.counters, tracker::now(), time);
        }
        let gpu_fallback = answers.iter().flatten().find_map(|answer| answer.gpu_fallback.clone());
        self.report(&finding, gpu_fallback);
        self.warn(&finding);
    }

    fn report(&mut self, finding: &Finding, gpu_fallback: Option<String>) {
        let diagnosis = Diagnosis {
            membership_id: self.post.membership_id,
            stall: finding.report(),
            slow: self.stragglers.named.clone(),
            counters: self.counters.iter().take(Diagnosis::MAX_COUNTERS).copied().collect(),
            gpu_fallback: gpu_fallback.or_else(|| self.reported.gpu_fallback.clone()),
        };
        for rank in diagnosis.slow.iter().filter(|rank| !self.reported.slow.contains(rank)) {
            say(&format!("roundel: rank {rank} keeps the others waiting. A timeline shows where."));
        }
        if diagnosis != self.reported {
            self.reported = diagnosis.clone();
            (self.post.report)(diagnosis);
        }
    }

    fn warn(&mut self, finding: &Finding) {
        let post = self.post.clone();
        let verdict = finding.verdict(post.options.shut_down_after);
        if post.should_warn(finding, &mut self.warned_at) || verdict.is_some() {
            say(&finding.warning(post.options.shut_down_after));
            let args = json!({"missing": finding.report().map(|stall| stall.missing)});
            self.on_traces(|trace| trace.mark("STALL", tracker::now(), &args));
        }
        let shown = std::mem::replace(&mut self.shown, finding.ranks().map(|(rank, _)| rank).collect());
        for (rank, names) in finding.ranks().filter(|(rank, _)| !shown.contains(rank)) {
            if rank == 0 { post.print_stacks(&names) } else { self.tell(rank, &Down::PrintStacks(names)) }
        }
        if let Some(reason) = verdict {
            self.tell_all(&Down::Stop(reason.clone()));
            post.engine.stop(&reason);
        }
    }
}
