//! Blame for a worker that got SIGTERM. An eviction and a failed liveness probe look alike until the
//! worker has ended, so the job goes on without it at once, and the blame is decided then.

use std::time::Duration;

use super::{Cause, Incident, Inputs, Loss, STOP_TIMEOUT, Stage, Step, Worker, WorkerHealth};
use crate::{Rank, Timestamp, WorkerId};

/// A worker that outlives its signal for this long is given up as lost.
const EXPLANATION_TIMEOUT: Duration = Duration::from_secs(600);

/// A worker that has left the job on a signal whose cause is not known yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Termination {
    /// Its name.
    pub worker: WorkerId,
    /// Its first rank. A worker that had not joined has none.
    pub rank: Option<Rank>,
    /// When it left.
    pub since: Timestamp,
}

impl Termination {
    fn incident(self, cause: Cause) -> Incident {
        Incident { worker: self.worker, rank: self.rank, cause }
    }
}

fn presence<'a>(situation: &Inputs<'a>, id: &WorkerId) -> Option<&'a WorkerHealth> {
    situation.workers.iter().find(|worker| worker.id == *id).map(|worker| &worker.presence)
}

impl Step {
    /// Returns whether `incident` must wait for its cause. If so, it comes back once that is known.
    pub(super) fn defer(&mut self, situation: &Inputs<'_>, incident: &Incident) -> bool {
        let Incident { worker, rank, cause } = incident;
        let is_open = *cause == Cause::Loss(Loss::Signalled)
            && presence(situation, worker) == Some(&WorkerHealth::Terminating);
        if is_open {
            let termination = Termination { worker: worker.clone(), rank: *rank, since: situation.now };
            self.ledger.terminations.push(termination);
        }
        is_open
    }

    pub(super) fn is_deferred(&self, worker: &Worker) -> bool {
        self.ledger.terminations.iter().any(|termination| termination.worker == worker.id)
    }

    /// A new attempt waits a little for the blame of the last, which may back off or fail the job.
    pub(super) fn awaits_blame(&mut self, situation: &Inputs<'_>) -> bool {
        let last = self.ledger.terminations.last().map(|termination| termination.since);
        last.is_some_and(|since| !self.is_past(situation, since + STOP_TIMEOUT))
    }

    /// Records the terminations whose cause has become known. Returns whether there were any.
    pub(super) fn explain_terminations(&mut self, situation: &Inputs<'_>) -> bool {
        let (mut explained, count) = (Vec::new(), self.ledger.terminations.len());
        for termination in std::mem::take(&mut self.ledger.terminations) {
            match presence(situation, &termination.worker) {
                Some(WorkerHealth::Crashed(exit)) => {
                    explained.push(termination.incident(Cause::Failure(exit.clone())))
                }
                Some(WorkerHealth::Lost(loss)) => {
                    explained.push(termination.incident(Cause::Loss(loss.clone())))
                }
                None => explained.push(termination.incident(Cause::Loss(Loss::Deleted))),
                Some(_) if self.is_past(situation, termination.since + EXPLANATION_TIMEOUT) => {
                    self.incidents.push(termination.incident(Cause::Loss(Loss::Signalled)));
                }
                Some(_) => self.ledger.terminations.push(termination),
            }
        }
        let (failures, losses): (Vec<_>, Vec<_>) = explained.into_iter().partition(Incident::is_failure);
        let trains_on =
            self.ledger.stage == Stage::Running && situation.excuses_newcomers(self.ledger.elastic.held);
        // One fault that ends many workers is one failure.
        let failure = failures.into_iter().min_by_key(|failure| failure.rank.is_none());
        for incident in losses.into_iter().chain(failure) {
            let is_excused = trains_on && incident.rank.is_none();
            self.record(situation, if is_excused { incident.excused() } else { incident });
        }
        if let Stage::Gathering { not_before } = &mut self.ledger.stage {
            *not_before = self.ledger.elastic.restart_at.max(*not_before);
        }
        self.ledger.terminations.len() < count
    }

    /// A job that completes does not wait to learn why.
    pub(super) fn close_terminations(&mut self) {
        let open = self.ledger.terminations.drain(..);
        self.incidents.extend(open.map(|termination| termination.incident(Cause::Loss(Loss::Signalled))));
    }
}
