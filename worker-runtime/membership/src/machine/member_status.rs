//! Joins the driver's view of a member with its agent's report.

use super::incident::{Cause, Incident};
use super::inputs::{Worker, WorkerHealth};
use super::loss::Loss;
use super::state::Member;
use crate::{Activity, Attempt, ElasticStatus, Exit, ExitCause, MembershipId, Process, Rank, Silence};

/// How one member fares in the current attempt, by the driver's view and its agent's together.
pub(super) struct MemberStatus<'a> {
    pub(super) member: &'a Member,
    pub(super) first_rank: Rank,
    worker: Option<&'a Worker>,
    processes: &'a [Process],
}

impl<'a> MemberStatus<'a> {
    pub(super) fn of(
        member: &'a Member,
        first_rank: Rank,
        worker: Option<&'a Worker>,
        attempt: Attempt,
    ) -> Self {
        let report =
            worker.and_then(|worker| worker.last_report.as_ref()).map(|last_report| &*last_report.report);
        let processes = report
            .filter(|report| (report.attempt, report.incarnation) == (attempt, member.incarnation))
            .map_or(&[][..], |report| &report.processes);
        Self { member, first_rank, worker, processes }
    }

    /// Why the member was taken away before it had finished, if it was.
    pub(super) fn loss(&self) -> Option<Loss> {
        self.disruption().filter(|_| !self.member.finished)
    }

    fn disruption(&self) -> Option<Loss> {
        let Some(worker) = self.worker else { return Some(Loss::Deleted) };
        match &worker.health {
            WorkerHealth::Lost(loss) => Some(loss.clone()),
            WorkerHealth::Terminating => Some(Loss::Signalled),
            WorkerHealth::Crashed(_) => None,
            WorkerHealth::Present | WorkerHealth::Retired | WorkerHealth::Superseded => {
                let report = &worker.last_report.as_ref()?.report;
                if report.host != self.member.host {
                    // A deposed leader has made the worker again, under the name of one that is gone.
                    Some(Loss::Deleted)
                } else {
                    report.leaving.then_some(Loss::Signalled)
                }
            }
        }
    }

    /// Whether the driver knows that it has crashed, or is being taken away.
    pub(super) fn has_known_end(&self) -> bool {
        self.disruption().is_some()
            || self.worker.is_some_and(|worker| matches!(worker.health, WorkerHealth::Crashed(_)))
    }

    pub(super) fn is_superseded(&self) -> bool {
        self.worker.is_some_and(|worker| worker.health == WorkerHealth::Superseded)
    }

    pub(super) fn is_retired(&self) -> bool {
        self.worker.is_some_and(|worker| worker.health == WorkerHealth::Retired)
    }

    /// A script that catches SIGTERM may exit 0 with its work undone, so those exits do not count.
    pub(super) fn successes(&self) -> impl Iterator<Item = (Rank, &'a Exit)> {
        let disrupted = self.disruption().is_some();
        self.exits().filter(move |(_, exit)| exit.code == 0 && exit.cause != ExitCause::Stopped && !disrupted)
    }

    fn exits(&self) -> impl Iterator<Item = (Rank, &'a Exit)> {
        self.processes.iter().filter_map(|process| Some((process.rank, process.exit.as_ref()?)))
    }

    pub(super) fn has_success(&self) -> bool {
        self.successes().next().is_some()
    }

    pub(super) fn is_finished(&self) -> bool {
        self.member.finished || self.successes().count() == self.member.slots()
    }

    pub(super) fn failures(&self) -> impl Iterator<Item = (Rank, &'a Exit)> {
        let crash = match self.worker.map(|worker| &worker.health) {
            Some(WorkerHealth::Crashed(exit)) if !self.member.finished => Some((self.first_rank, exit)),
            _ => None,
        };
        let disrupted = self.disruption().is_some();
        self.exits()
            .filter(|(_, exit)| exit.code != 0 && exit.cause != ExitCause::Stopped)
            .chain(crash)
            .filter(move |_| !disrupted)
    }

    pub(super) fn is_saving(&self) -> bool {
        !self.has_stopped() && !self.is_out_of_touch() && self.worker.is_some_and(Worker::saves_on_stop)
    }

    /// Whether nothing more will be learnt by waiting for this member.
    pub(super) fn has_stopped(&self) -> bool {
        let Some(worker) = self.worker else { return true };
        match (&worker.health, &worker.last_report) {
            (WorkerHealth::Crashed(_), _) => true,
            (_, Some(last_report)) if last_report.connected => !last_report.report.is_busy(),
            _ => self.disruption().is_some(),
        }
    }
}

/// What matters to an elastic job.
impl MemberStatus<'_> {
    fn progress(&self) -> impl Iterator<Item = ElasticStatus> {
        self.processes.iter().filter_map(|process| process.progress)
    }

    fn all(&self, holds: impl Fn(&ElasticStatus) -> bool) -> bool {
        self.progress().filter(holds).count() == self.member.slots()
    }

    /// The last step that it has reported, which only a rank 0 does.
    pub(super) fn step(&self) -> Option<u64> {
        self.processes.iter().find_map(|process| Some(process.throughput?.step))
    }

    pub(super) fn any_is(&self, activity: Activity) -> bool {
        self.progress().any(|progress| progress.activity == activity)
    }

    pub(super) fn holds_state(&self) -> bool {
        self.all(|progress| progress.synced)
    }

    /// Whether it came to a job that was under way, and is known not to have taken over the state yet.
    pub(super) fn is_newcomer(&self) -> bool {
        self.member.incarnation > 0 && !self.processes.is_empty() && !self.holds_state()
    }

    pub(super) fn asks_to_join(&self) -> bool {
        self.all(|progress| progress.activity == Activity::Waiting) && !self.is_out_of_touch()
    }

    pub(super) fn has_abandoned(&self, membership_id: MembershipId) -> bool {
        self.progress()
            .any(|progress| (progress.membership_id, progress.activity) == (membership_id, Activity::Waiting))
    }

    /// Whether it got no further than `membership_id`, so that its failure is secondary to one counted there.
    pub(super) fn ended_by(&self, membership_id: MembershipId) -> bool {
        self.progress().map(|progress| progress.membership_id).max().is_some_and(|last| last <= membership_id)
    }

    pub(super) fn is_unheard(&self) -> bool {
        self.worker.is_some_and(|worker| worker.last_report.is_none())
    }

    pub(super) fn is_out_of_touch(&self) -> bool {
        !self
            .worker
            .and_then(|worker| worker.last_report.as_ref())
            .is_some_and(|last_report| last_report.connected)
    }

    pub(super) fn silent_peers(&self) -> &[Silence] {
        let last_report = self.worker.and_then(|worker| worker.last_report.as_ref());
        last_report
            .filter(|last_report| last_report.connected)
            .map_or(&[], |last_report| &last_report.report.silent)
    }

    pub(super) fn has_reported_its_end(&self) -> bool {
        !self.processes.is_empty() && self.processes.iter().all(|process| process.exit.is_some())
    }

    /// Whether it is being taken away, or is no longer wanted.
    pub(super) fn is_outgoing(&self) -> bool {
        self.disruption().is_some() || self.is_retired()
    }

    /// Whether the driver wants it for the rest of the job.
    pub(super) fn is_lasting(&self) -> bool {
        !self.is_outgoing() && !self.is_superseded()
    }

    /// Whether it cannot take part in another collective.
    pub(super) fn is_broken(&self) -> bool {
        self.failures().next().is_some()
            || self.processes.iter().any(|process| process.exit.is_some())
            || (self.disruption().is_some() && self.is_out_of_touch())
    }
}

impl MemberStatus<'_> {
    pub(super) fn incident_of_silence(&self) -> Incident {
        self.incident(self.first_rank, Cause::Loss(Loss::Silent))
    }

    pub(super) fn incident_of_loss(&self) -> Option<Incident> {
        Some(self.incident(self.first_rank, Cause::Loss(self.loss()?)))
    }

    pub(super) fn incident(&self, rank: Rank, cause: Cause) -> Incident {
        Incident { worker: self.member.worker.clone(), rank: Some(rank), cause }
    }
}
