//! Blame for a worker that got SIGTERM. An eviction and a failed liveness probe look alike until the
//! worker has ended, so the job goes on without it at once, and the blame is decided then.

use std::time::Duration;

use super::incident::{Cause, Incident};
use super::inputs::WorkerHealth;
use super::loss::Loss;
use super::state::{Quorum, Stage, Termination};
use super::transition::Transition;

/// A worker that outlives its signal for this long is given up as lost.
const EXPLANATION_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a new attempt waits for the blame of the last, which may back off or fail the job.
const BLAME_TIMEOUT: Duration = Duration::from_secs(30);

impl Termination {
    fn incident(self, cause: Cause) -> Incident {
        Incident { worker: self.worker, rank: self.rank, cause }
    }
}

impl Transition<'_> {
    pub(super) fn awaits_blame(&mut self) -> bool {
        let last = self.state.terminations.last().map(|termination| termination.since);
        last.is_some_and(|since| !self.is_past(since + BLAME_TIMEOUT))
    }

    /// Records the terminations whose cause has become known.
    pub(super) fn explain_terminations(&mut self) {
        let mut losses = Vec::new();
        let mut failures = Vec::new();
        for termination in std::mem::take(&mut self.state.terminations) {
            let worker = self.inputs.workers.iter().find(|worker| worker.id == termination.worker);
            match worker.map(|worker| &worker.health) {
                Some(WorkerHealth::Crashed(exit)) => {
                    failures.push(termination.incident(Cause::Failure(exit.clone())))
                }
                Some(WorkerHealth::Lost(loss)) => {
                    losses.push(termination.incident(Cause::Loss(loss.clone())))
                }
                None => losses.push(termination.incident(Cause::Loss(Loss::Deleted))),
                Some(_) => {
                    if self.is_past(termination.since + EXPLANATION_TIMEOUT) {
                        self.incidents.push(termination.incident(Cause::Loss(Loss::Signalled)));
                    } else {
                        self.state.terminations.push(termination);
                    }
                }
            }
        }
        let quorum = self.state.elastic_run().map_or(Quorum::Met, |run| run.quorum);
        let trains_on = self.state.stage == Stage::Running && self.excuses_newcomers(quorum);
        // One fault that ends many workers is one failure.
        let failure = failures.into_iter().min_by_key(|failure| failure.rank.is_none());
        for incident in losses.into_iter().chain(failure) {
            let is_excused = trains_on && incident.rank.is_none();
            self.record(if is_excused { incident.excused() } else { incident });
        }
    }

    /// A job that completes does not wait to learn why its workers got SIGTERM.
    pub(super) fn close_terminations(&mut self) {
        let open = self.state.terminations.drain(..);
        self.incidents.extend(open.map(|termination| termination.incident(Cause::Loss(Loss::Signalled))));
    }
}
