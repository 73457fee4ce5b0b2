//! Why a launcher's job has failed, and how the user is told.

use std::fmt;

use roundel_membership::machine::{Cause, Incident};

/// A worker that the launcher has lost.
pub(super) struct HostLoss {
    pub(super) host: String,
    pub(super) reason: String,
}

pub(super) enum Failure {
    /// A process has failed.
    Process(Incident),
    /// A host was lost before the job had started.
    CannotStart(HostLoss),
    Lost(HostLoss),
    /// The job has had too few slots for so many seconds.
    ElasticTimeout(u32),
    /// The membership has changed more often than this.
    ResetLimit(u32),
    /// A job of a fixed size has none of these, at which its trainer can go on.
    UnusableSize(Vec<u32>),
    Unexplained,
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Process(Incident { cause: cause @ Cause::ResetLoop(_), .. }) => {
                write!(formatter, "a rank {cause}")
            }
            Self::Process(Incident { rank, cause, .. }) => {
                // The first sentence is Horovod's, which users search their logs for.
                let who = rank.map_or_else(|| "A new process".into(), |rank| format!("Rank {rank}"));
                write!(
                    formatter,
                    "Horovod detected that one or more processes exited with non-zero status. \
                     {who} failed first: it {cause}."
                )
            }
            Self::CannotStart(HostLoss { host, reason }) => {
                write!(formatter, "cannot start on {host}: {reason}.")
            }
            Self::Lost(HostLoss { host, reason }) => write!(formatter, "lost {host}: {reason}."),
            Self::ElasticTimeout(seconds) => {
                write!(formatter, "too few slots for {seconds} s, which is the --elastic-timeout")
            }
            Self::ResetLimit(limit) => {
                write!(formatter, "the membership has changed more often than the --reset-limit of {limit}")
            }
            Self::UnusableSize(sizes) => {
                write!(formatter, "the trainer's global batch stays the same only if -np is one of {sizes:?}")
            }
            Self::Unexplained => formatter.write_str("the job has failed"),
        }
    }
}
