//! Failures and lost workers. The text for each is made here, and nothing reads it back.

use std::fmt;

use super::loss::Loss;
use crate::{Exit, ExitCause, Rank, WorkerId};

/// Why an attempt ended, or could not begin.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Incident {
    /// The worker where it began.
    pub worker: WorkerId,
    /// The rank that it began with. A worker has none before its first membership.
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
    /// The others have waited too long for this rank. The text is the driver's account of it.
    Stall(String),
    /// The ranks have given up so many memberships in a row, with no new step and no member lost.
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
