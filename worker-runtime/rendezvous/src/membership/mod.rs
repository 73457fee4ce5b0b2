//! The state machine that decides epochs and verdicts. It opens no socket and reads no clock.
//!
//! ```text
//! Gathering ──► Running ──► Finishing ──► Complete
//!     ▲            │            │
//!     └──────── Stopping ◄──────┘
//!                  └──► Failed
//! ```

mod blame;
mod ledger;
mod standing;

use std::collections::HashMap;
use std::time::Duration;

pub use blame::{Cause, Incident};
pub use ledger::{Ledger, Member, Stage};
use standing::Standing;

use crate::{Exit, Heard, Moment, WorkerId};

/// How long members have to stop. One that has not answered by then is dropped.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);

/// What the host knows of a worker without asking its agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Presence {
    /// It is wanted, and as far as the host knows it is alive or starting.
    Present,
    /// The host no longer wants it.
    Retired,
    /// It is being taken away, for the reason given.
    Lost(String),
    /// It died as a whole, agent and all, through no outside cause.
    Crashed(Exit),
}

/// A worker as the state machine sees it.
#[derive(Clone, Debug)]
pub struct Worker {
    /// Its name.
    pub id: WorkerId,
    /// The host's view.
    pub presence: Presence,
    /// Its agent's view.
    pub heard: Option<Heard>,
}

impl Worker {
    /// Whether it could be a member of the next epoch.
    pub fn is_ready(&self) -> bool {
        let willing = |heard: &Heard| heard.connected && !heard.report.leaving;
        self.presence == Presence::Present && self.heard.as_ref().is_some_and(willing)
    }
}

/// Everything that a decision depends on, besides the ledger.
#[derive(Clone, Copy, Debug)]
pub struct Situation<'a> {
    /// The wanted workers in rank order, and the members that still exist.
    pub workers: &'a [Worker],
    /// How many workers an epoch should have.
    pub wanted: usize,
    /// How many failures of the program are retried.
    pub backoff_limit: u32,
    /// Since when agents could reach this host. Silence before then proves nothing.
    pub listening_since: Moment,
    /// The time.
    pub now: Moment,
}

/// One decision.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// The new ledger.
    pub ledger: Ledger,
    /// The verdict on an attempt. Each is given exactly once.
    pub incident: Option<Incident>,
    /// Members that did not stop when told. The host should replace them.
    pub dropped: Vec<WorkerId>,
    /// When to decide again even if nothing changes.
    pub wake_at: Option<Moment>,
}

/// Makes at most one transition. Call it again when the ledger has changed.
pub fn step(ledger: &Ledger, situation: &Situation<'_>) -> Step {
    let mut step = Step { ledger: ledger.clone(), incident: None, dropped: Vec::new(), wake_at: None };
    let workers: HashMap<_, _> = situation.workers.iter().map(|worker| (&worker.id, worker)).collect();
    let standings: Vec<_> = ledger
        .ranked()
        .map(|(rank, member)| {
            Standing::of(member, rank, workers.get(&member.worker).copied(), ledger.attempt)
        })
        .collect();
    match ledger.stage {
        Stage::Gathering { not_before } => step.gather(situation, not_before),
        Stage::Running | Stage::Finishing => step.supervise(situation, &standings),
        Stage::Stopping { since, planned } => step.judge(situation, &standings, since, planned),
        Stage::Complete | Stage::Failed => {}
    }
    if step.ledger != *ledger {
        step.ledger.revision += 1;
    }
    step
}

impl Step {
    fn gather(&mut self, situation: &Situation<'_>, not_before: Moment) {
        if let Some(incident) = blame::before_start(situation.workers) {
            return self.retry_or_fail(situation, Some(incident));
        }
        if situation.now < not_before {
            self.wake_at = Some(not_before);
        } else if let Some(members) = gang(situation) {
            self.ledger.epoch.0 += 1;
            self.ledger.attempt.0 += 1;
            self.ledger.members = members;
            self.ledger.stage = Stage::Running;
        }
    }

    fn supervise(&mut self, situation: &Situation<'_>, standings: &[Standing<'_>]) {
        for (member, standing) in self.ledger.members.iter_mut().zip(standings) {
            member.finished = standing.is_finished();
        }
        if standings.iter().any(Standing::has_success) {
            self.ledger.stage = Stage::Finishing;
        }
        let finishing = self.ledger.stage == Stage::Finishing;
        // Once training is over, only rank 0 has anything left to lose.
        let needed = if finishing { &standings[..standings.len().min(1)] } else { standings };
        let stop = |planned| Stage::Stopping { since: situation.now, planned };
        if standings.iter().any(|standing| standing.failures().next().is_some())
            || needed.iter().any(|standing| standing.loss().is_some())
        {
            self.ledger.stage = stop(false);
        } else if finishing {
            if standings.iter().all(|standing| standing.is_finished() || standing.loss().is_some()) {
                self.ledger.stage = Stage::Complete;
            }
        } else if standings.iter().any(Standing::is_retired)
            || (situation.wanted != standings.len() && gang(situation).is_some())
        {
            self.ledger.stage = stop(true);
        }
    }

    fn judge(&mut self, situation: &Situation<'_>, standings: &[Standing<'_>], since: Moment, planned: bool) {
        let deadline = since.max(situation.listening_since) + STOP_TIMEOUT;
        let silent: Vec<_> = standings.iter().filter(|standing| !standing.has_stopped()).collect();
        if !silent.is_empty() && situation.now < deadline {
            self.wake_at = Some(deadline);
            return;
        }
        self.dropped = silent.iter().map(|standing| standing.member.worker.clone()).collect();
        self.retry_or_fail(situation, if planned { None } else { blame::verdict(standings) });
    }

    fn retry_or_fail(&mut self, situation: &Situation<'_>, incident: Option<Incident>) {
        let backoff = match incident.as_ref().map(|incident| (&incident.cause, incident.rank)) {
            Some((Cause::Failure(_), _)) => {
                self.ledger.failures += 1;
                LONGEST_BACKOFF
                    .min(FIRST_BACKOFF.saturating_mul(2_u32.saturating_pow(self.ledger.failures - 1)))
            }
            // A node that turns every new worker away must not cause a storm of them.
            Some((Cause::Loss(_), None)) => FIRST_BACKOFF,
            _ => Duration::ZERO,
        };
        let failed = matches!(incident, Some(Incident { cause: Cause::Failure(_), .. }));
        self.incident = incident;
        self.ledger.members.clear();
        self.ledger.stage = if failed && self.ledger.failures > situation.backoff_limit {
            Stage::Failed
        } else {
            Stage::Gathering { not_before: situation.now + backoff }
        };
    }
}

/// The next epoch's members, if they are all there.
fn gang(situation: &Situation<'_>) -> Option<Vec<Member>> {
    let member = |worker: &Worker| {
        Some(Member {
            worker: worker.id.clone(),
            host: worker.heard.as_ref()?.report.host.clone(),
            finished: false,
        })
    };
    let ready = situation.workers.iter().filter(|worker| worker.is_ready());
    let members: Vec<_> = ready.filter_map(member).take(situation.wanted).collect();
    (!members.is_empty() && members.len() == situation.wanted).then_some(members)
}
