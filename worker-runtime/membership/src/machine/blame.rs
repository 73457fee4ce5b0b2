use std::fmt;

use super::standing::Standing;
use super::{Loss, Worker, WorkerHealth};
use crate::{Exit, ExitCause, Rank, WorkerId};

/// Why an attempt ended, or could not begin.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Incident {
    /// Where it began.
    pub worker: WorkerId,
    /// The rank that it began with. A worker has none before its first epoch.
    pub rank: Option<Rank>,
    /// What happened.
    pub cause: Cause,
}

impl Incident {
    /// Whether the program is to blame.
    pub fn is_failure(&self) -> bool {
        !matches!(self.cause, Cause::Loss(_))
    }

    /// How the program ended, if it is to blame and did end.
    pub fn exit(&self) -> Option<&Exit> {
        match &self.cause {
            Cause::Failure(exit) | Cause::JoinFailure(exit) => Some(exit),
            Cause::Stall(_) | Cause::ResetLoop(_) | Cause::Loss(_) => None,
        }
    }

    /// The same incident, for a newcomer that the job trains on without.
    pub(super) fn excused(self) -> Self {
        match self.cause {
            Cause::Failure(exit) => Self { cause: Cause::JoinFailure(exit), ..self },
            _ => self,
        }
    }
}

/// What an [`Incident`] was.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The program failed.
    Failure(Exit),
    /// A newcomer ended before it held the state, and the job trains on. This never counts against
    /// the back-off limit.
    JoinFailure(Exit),
    /// The others have waited too long for this rank. The text is the host's account of it.
    Stall(String),
    /// The ranks have given up so many epochs in a row, with no new step and no member lost.
    ResetLoop(u32),
    /// The worker was taken away. This never counts against the back-off limit.
    Loss(Loss),
}

/// Completes a sentence that begins with a rank or a worker.
impl fmt::Display for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exit = match self {
            Self::Loss(reason) => return write!(formatter, "was lost: {reason}"),
            Self::Stall(account) => return write!(formatter, "kept the others waiting. {account}"),
            Self::ResetLoop(times) => {
                return write!(
                    formatter,
                    "has met a HorovodInternalError {times} times in a row, with no new step and no worker lost"
                );
            }
            Self::Failure(exit) | Self::JoinFailure(exit) => exit,
        };
        write!(formatter, "exited with code {}", exit.code)?;
        if let Some(reason) = &exit.reason {
            write!(formatter, " ({reason})")?;
        }
        if matches!(self, Self::JoinFailure(_)) {
            formatter.write_str(" before it had the job's state")?;
        } else if exit.cause == ExitCause::PeerLost {
            formatter.write_str(" after it lost a peer that had not failed")?;
        }
        Ok(())
    }
}

/// One of `workers` that ended before its processes were started.
pub(super) fn before_start<'a>(workers: impl IntoIterator<Item = &'a Worker>) -> Option<Incident> {
    let incidents = workers.into_iter().filter_map(|worker| {
        let cause = match &worker.presence {
            WorkerHealth::Crashed(exit) => Cause::Failure(exit.clone()),
            WorkerHealth::Lost(reason) => Cause::Loss(reason.clone()),
            WorkerHealth::Terminating => Cause::Loss(Loss::Signalled),
            WorkerHealth::Present | WorkerHealth::Retired | WorkerHealth::Superseded => return None,
        };
        Some(Incident { worker: worker.id.clone(), rank: None, cause })
    });
    incidents.min_by_key(|incident| !incident.is_failure())
}

/// When a machine goes, its peers crash in ways that look like their own fault. So a loss explains
/// everything. Otherwise the blame goes to the first rank that failed without having lost a peer.
pub(super) fn verdict(standings: &[Standing<'_>], dropped: &[&Standing<'_>]) -> Option<Incident> {
    let losses = standings.iter().filter_map(Standing::incident_of_loss);
    // A loss with a known cause goes before a signal, which may yet turn out to be a failure.
    let lost = losses.min_by_key(|incident| incident.cause == Cause::Loss(Loss::Signalled));
    let silent = || Some(dropped.iter().find(|standing| !standing.member.finished)?.incident_of_silence());
    lost.or_else(silent).or_else(|| first_failure(standings))
}

pub(super) fn first_failure<'a>(standings: impl IntoIterator<Item = &'a Standing<'a>>) -> Option<Incident> {
    let failures = standings
        .into_iter()
        .flat_map(|standing| standing.failures().map(move |(rank, exit)| (standing, rank, exit)));
    let (standing, rank, exit) = failures.min_by_key(|(_, rank, exit)| (exit.cause, exit.at, *rank))?;
    Some(standing.incident(rank, Cause::Failure(exit.clone())))
}

/// A newcomer has work ahead of it, so even an exit with code 0 is a failure.
pub(super) fn of_newcomer(newcomer: &Standing<'_>) -> Option<Incident> {
    first_failure([newcomer]).or_else(|| {
        let (rank, exit) = newcomer.successes().next()?;
        Some(newcomer.incident(rank, Cause::Failure(exit.clone())))
    })
}

impl Standing<'_> {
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
