//! The state machine that decides epochs and verdicts. It opens no socket and reads no clock.
//!
//! ```text
//! Gathering ──► Running ──► Finishing ──► Complete
//!     ▲            │            │
//!     └──────── Stopping ◄──────┘
//!                  └──► Failed
//! ```

mod blame;
mod elastic;
mod ledger;
mod loss;
mod resets;
mod retries;
mod silence;
mod standing;
mod terminations;

use std::collections::{HashMap, HashSet};
use std::time::Duration;

pub use blame::{Cause, Incident};
pub use elastic::Elasticity;
use elastic::{Company, SETTLE};
pub use ledger::{Member, MembershipState, Stage, StopCause};
pub use loss::Loss;
pub use retries::{FAILURES_EXPIRE_AFTER, FailurePolicy, MAX_BACKOFF, MIN_BACKOFF, Retries, doubled};
use standing::Standing;
pub use terminations::Termination;

use crate::{Activity, Exit, LastReport, Process, Timestamp, WorkerId};

/// How long members have to stop. One that has not answered by then is dropped, unless it saves a checkpoint.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(30);

/// What the host knows of a worker without asking its agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WorkerHealth {
    /// It is wanted, and as far as the host knows it is alive or starting.
    Present,
    /// The host no longer wants it.
    Retired,
    /// The host wants another worker in its place, and can wait until that has the state.
    Superseded,
    /// It is being taken away.
    Lost(Loss),
    /// It got SIGTERM. Once it has ended, the host will know whether it is lost or has crashed.
    Terminating,
    /// It died as a whole, agent and all, through no outside cause.
    Crashed(Exit),
}

/// A worker as the state machine sees it.
#[derive(Clone, Debug)]
pub struct Worker {
    /// Its name.
    pub id: WorkerId,
    /// The host's view.
    pub presence: WorkerHealth,
    /// Its agent's view.
    pub last_report: Option<LastReport>,
}

impl Worker {
    /// Whether it could be a member of the next epoch.
    pub fn is_ready(&self) -> bool {
        let willing = |last_report: &LastReport| last_report.connected && !last_report.report.leaving;
        self.presence == WorkerHealth::Present && self.last_report.as_ref().is_some_and(willing)
    }

    /// Whether all its processes run, and have the state of `elastic.run`.
    pub fn holds_state(&self) -> bool {
        let processes =
            self.last_report.as_ref().map_or(&[][..], |last_report| &last_report.report.processes);
        let is_synced = |process: &Process| process.progress.is_some_and(|progress| progress.synced);
        !processes.is_empty() && processes.iter().all(|process| process.exit.is_none() && is_synced(process))
    }

    /// Whether it was started in a job that was under way, and is known not to have the state.
    pub fn is_newcomer(&self) -> bool {
        self.last_report.as_ref().is_some_and(|last_report| last_report.report.incarnation > 0)
            && !self.holds_state()
    }

    /// Whether it has a process that saves a checkpoint before it stops.
    pub fn saves_on_stop(&self) -> bool {
        let mut processes = self.last_report.iter().flat_map(|last_report| &last_report.report.processes);
        processes.any(|process| process.saves_on_stop && process.exit.is_none())
    }

    fn as_member(&self) -> Option<Member> {
        let host = self.last_report.as_ref().filter(|_| self.is_ready())?.report.host.clone();
        Some(Member { worker: self.id.clone(), host, incarnation: 0, finished: false })
    }
}

/// Everything that a decision depends on, besides the ledger.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    /// The wanted workers in rank order, and the others in the ledger that still exist.
    pub workers: &'a [Worker],
    /// How many workers an epoch should have.
    pub wanted: usize,
    /// If the job is elastic, the fewest workers that it trains on.
    pub least: Option<usize>,
    /// The fewest ranks that it trains on, for a host whose workers differ in size.
    pub least_ranks: usize,
    /// No epoch has more workers, not even while doomed ones hand the state on.
    pub most: usize,
    /// How many failures of the program are retried.
    pub backoff_limit: u32,
    /// Back-offs stop doubling here.
    pub max_backoff: Duration,
    /// What a failure with this exit code means.
    pub weigh: &'a dyn Fn(i32) -> FailurePolicy,
    /// The time that went into the steps behind the present state. A rollback or a restart lowers it.
    pub kept_work: Duration,
    /// A stall that has lasted for longer than the job allows.
    pub stall: Option<&'a Incident>,
    /// Since when agents could reach this host. Silence before then proves nothing.
    pub listening_since: Timestamp,
    /// The time.
    pub now: Timestamp,
}

impl Inputs<'_> {
    /// Whether a newcomer's failure leaves the job as it was. A held job would wait for ever, unless
    /// it only waits for successors: to fail it would destroy the state for the sake of an edit.
    fn excuses_newcomers(&self, held: bool) -> bool {
        !held || self.workers.iter().any(|worker| worker.presence == WorkerHealth::Superseded)
    }
}

/// One decision.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// The new ledger.
    pub ledger: MembershipState,
    /// The failures and losses that were decided. Each is given exactly once.
    pub incidents: Vec<Incident>,
    /// Members that did not stop when told. The host should replace them.
    pub dropped: Vec<WorkerId>,
    /// When to decide again even if nothing changes.
    pub wake_at: Option<Timestamp>,
}

/// Makes at most one transition. Call it again when the ledger has changed.
pub fn step(ledger: &MembershipState, situation: &Inputs<'_>) -> Step {
    let mut step = Step { ledger: ledger.clone(), incidents: Vec::new(), dropped: Vec::new(), wake_at: None };
    let workers: HashMap<_, _> = situation.workers.iter().map(|worker| (&worker.id, worker)).collect();
    let standings: Vec<_> = ledger
        .ranked()
        .map(|(rank, member)| {
            Standing::of(member, rank, workers.get(&member.worker).copied(), ledger.attempt)
        })
        .collect();
    let (members, others) = standings.split_at(ledger.members.len());
    let (joiners, leavers) = others.split_at(ledger.elastic.joiners.len());
    match ledger.stage {
        Stage::Complete | Stage::Failed => {}
        _ if step.explain_terminations(situation) => {}
        Stage::Gathering { not_before } => step.gather(situation, not_before),
        Stage::Running if step.adapt(situation, &Company { members, joiners, leavers }) => {}
        Stage::Running | Stage::Finishing => step.supervise(situation, members),
        Stage::Stopping { since, cause } => step.judge(situation, members, since, cause),
    }
    if step.ledger == *ledger && matches!(ledger.stage, Stage::Running | Stage::Finishing) {
        match situation.stall {
            Some(stall) => step.stop_stalled(situation, stall.clone()),
            None => step.expire_failures(situation),
        }
    }
    if step.ledger != *ledger {
        step.ledger.revision += 1;
    }
    step
}

impl Step {
    fn gather(&mut self, situation: &Inputs<'_>, not_before: Timestamp) {
        if self.awaits_blame(situation) {
            return;
        }
        let unjudged = situation.workers.iter().filter(|worker| !self.is_deferred(worker));
        if let Some(incident) = blame::before_start(unjudged) {
            return self.retry_or_fail(situation, Some(incident));
        }
        let members = gang(situation);
        let enough = members.len() >= situation.least.unwrap_or(usize::MAX).min(situation.wanted).max(1)
            && ledger::ranks_of(&members) >= situation.least_ranks;
        let enough_since = &mut self.ledger.elastic.changed_at;
        *enough_since = match *enough_since {
            _ if !enough || members.len() == situation.wanted => Timestamp(0),
            Timestamp(0) => situation.now,
            since => since,
        };
        let settled_at =
            if enough_since.0 == 0 { not_before } else { not_before.max(*enough_since + SETTLE) };
        if self.is_past(situation, settled_at) && enough {
            self.ledger.membership_id.0 += 1;
            self.ledger.attempt.0 += 1;
            self.ledger.members = members;
            self.ledger.stage = Stage::Running;
            let wanted_at_start = situation.least.map_or(0, |_| situation.wanted);
            self.ledger.elastic = Elasticity { wanted_at_start, ..Elasticity::default() };
        }
    }

    /// Whether `deadline` has come. If not, the next decision is due by then.
    fn is_past(&mut self, situation: &Inputs<'_>, deadline: Timestamp) -> bool {
        if situation.now < deadline {
            self.wake_at = Some(self.wake_at.map_or(deadline, |earlier| earlier.min(deadline)));
        }
        situation.now >= deadline
    }

    fn supervise(&mut self, situation: &Inputs<'_>, standings: &[Standing<'_>]) {
        for (member, standing) in self.ledger.members.iter_mut().zip(standings) {
            member.finished = standing.is_finished();
        }
        if standings.iter().any(Standing::has_success) {
            self.ledger.stage = Stage::Finishing;
        }
        let finishing = self.ledger.stage == Stage::Finishing;
        // Once `elastic.run` has returned, only rank 0 has anything left to lose. Until then any
        // rank may have output of its own to write, even after another has exited 0.
        let returned = standings.iter().any(|standing| standing.any_is(Activity::Left));
        let needed = if returned { &standings[..standings.len().min(1)] } else { standings };
        let stop = |cause| Stage::Stopping { since: situation.now, cause };
        let is_cut_off = silence::cut_off(standings);
        let is_lost = |standing: &Standing<'_>| standing.loss().is_some() || is_cut_off(standing);
        if standings.iter().any(|standing| standing.failures().next().is_some()) || needed.iter().any(is_lost)
        {
            self.ledger.stage = stop(StopCause::Fault);
        } else if finishing {
            if standings.iter().all(|standing| standing.is_finished() || is_lost(standing)) {
                self.ledger.stage = Stage::Complete;
                let lost = standings.iter().filter(|standing| !standing.is_finished());
                self.incidents.extend(
                    lost.map(|lost| lost.incident_of_loss().unwrap_or_else(|| lost.incident_of_silence())),
                );
                self.close_terminations();
            }
        } else if situation.wanted == 0 || (!returned && self.is_resized(situation, standings)) {
            self.ledger.stage = stop(StopCause::Resize);
        } else {
            self.excuse_unstarted(situation);
        }
    }

    /// A job that is to grow by a restart trains on while its new workers fail, and retries them.
    fn excuse_unstarted(&mut self, situation: &Inputs<'_>) {
        let known: HashSet<_> = self.ledger.everyone().map(|member| &member.worker).collect();
        let unstarted = situation
            .workers
            .iter()
            .filter(|worker| !known.contains(&worker.id) && !self.is_deferred(worker));
        if let Some(incident) = blame::before_start(unstarted) {
            self.record(situation, incident.excused());
        } else if situation.wanted <= self.ledger.members.len() {
            self.ledger.elastic.failed_joins = 0;
        }
    }

    /// A stall counts as a failure, or a job that always hangs would restart for ever.
    fn stop_stalled(&mut self, situation: &Inputs<'_>, stall: Incident) {
        self.ledger.stage = Stage::Stopping { since: situation.now, cause: StopCause::Stall };
        self.record(situation, stall);
    }

    /// An elastic job that started short of workers is not restarted just because more have come.
    fn is_resized(&self, situation: &Inputs<'_>, standings: &[Standing<'_>]) -> bool {
        let asked =
            situation.wanted != self.ledger.elastic.wanted_at_start && situation.wanted != standings.len();
        standings.iter().any(|standing| standing.is_retired() || standing.is_superseded())
            || (asked && gang(situation).len() == situation.wanted)
    }

    fn judge(
        &mut self,
        situation: &Inputs<'_>,
        standings: &[Standing<'_>],
        since: Timestamp,
        cause: StopCause,
    ) {
        let deadline = since.max(situation.listening_since) + STOP_TIMEOUT;
        let is_cut_off = silence::cut_off(standings);
        let awaited = standings.iter().any(|standing| !standing.has_stopped() && !is_cut_off(standing));
        // Its agent or its grace period limits a last save. The next attempt must not start without it.
        let is_saving = standings.iter().any(|standing| standing.is_saving() && !is_cut_off(standing));
        if is_saving || (awaited && !self.is_past(situation, deadline)) {
            return;
        }
        let dropped: Vec<_> =
            standings.iter().filter(|standing| !standing.has_stopped() || is_cut_off(standing)).collect();
        self.dropped = dropped.iter().map(|standing| standing.member.worker.clone()).collect();
        let Elasticity { active, blamed, .. } = self.ledger.elastic;
        let is_echo = |incident: &Incident| {
            let mut culprit = standings.iter().filter(|standing| standing.member.worker == incident.worker);
            active && incident.is_failure() && culprit.any(|standing| standing.ended_by(blamed))
        };
        self.retry_or_fail(
            situation,
            blame::verdict(standings, &dropped)
                .filter(|incident| cause == StopCause::Fault && !is_echo(incident)),
        );
    }

    fn retry_or_fail(&mut self, situation: &Inputs<'_>, incident: Option<Incident>) {
        self.ledger.stage = Stage::Gathering { not_before: situation.now };
        if let Some(incident) = incident {
            self.record(situation, incident);
        }
        self.ledger.members.clear();
        let restart_at = std::mem::take(&mut self.ledger.elastic).restart_at;
        if let Stage::Gathering { not_before } = &mut self.ledger.stage {
            *not_before = restart_at.max(*not_before);
        }
    }
}

/// The workers that are ready, up to the number wanted.
fn gang(situation: &Inputs<'_>) -> Vec<Member> {
    situation.workers.iter().filter_map(Worker::as_member).take(situation.wanted).collect()
}
