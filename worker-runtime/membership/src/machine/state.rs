//! What the state machine remembers. Drivers store its serialized form, and jobs outlive upgrades of
//! their driver, so a field's name is permanent and a new field needs a default.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Attempt, Host, MembershipId, Rank, Timestamp, WorkerId};

/// All that must outlive the driver's process. Only [`step`](super::step) changes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MembershipState {
    pub(super) revision: u64,
    pub(super) membership_id: MembershipId,
    pub(super) attempt: Attempt,
    pub(super) stage: Stage,
    pub(super) members: Vec<Member>,
    pub(super) elasticity: Elasticity,
    pub(super) failures: Failures,
    pub(super) setbacks: Option<Setbacks>,
    pub(super) failed_joins: Option<FailedJoins>,
    pub(super) backoff_until: Option<Timestamp>,
    /// Oldest first.
    pub(super) terminations: Vec<Termination>,
    pub(super) saved_step: Option<u64>,
}

/// Where a job stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// No process runs. The next attempt starts once enough workers are ready.
    WaitingForWorkers {
        /// Since when an elastic job has had its minimum, but fewer workers than it desires.
        enough_since: Option<Timestamp>,
    },
    /// The members' processes run.
    Running,
    /// A rank has exited 0, so the membership no longer changes.
    Finishing,
    /// Waiting for every member to stop, so that the root cause can be found.
    Stopping {
        /// When the members were told to stop.
        since: Timestamp,
        /// Why they were.
        cause: StopCause,
    },
    /// The job has succeeded. This is final.
    Complete,
    /// The job has failed. This is final.
    Failed {
        /// Why it is not tried again.
        cause: FailureCause,
    },
}

impl Default for Stage {
    fn default() -> Self {
        Self::WaitingForWorkers { enough_since: None }
    }
}

impl Stage {
    /// Whether the job is over.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Complete | Self::Failed { .. })
    }

    /// Whether the members' processes are meant to run.
    pub fn runs_processes(self) -> bool {
        matches!(self, Self::Running | Self::Finishing)
    }
}

/// Why a job's members are being stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StopCause {
    /// A member has failed or was lost. The root cause is found once all have stopped.
    Fault,
    /// The driver has asked for other workers, so nobody is to blame.
    Resize,
    /// The ranks have stalled. That has been counted, so the exits that follow get no blame.
    Stall,
}

/// Why a job has failed for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureCause {
    /// More failures count than the restart policy allows.
    BackoffLimitExceeded,
    /// The restart policy allows no retry after this exit code.
    FatalExitCode,
    /// A fault has stopped all ranks, and the restart policy is `Never`.
    NeverRestarted,
    /// The driver has ended the job.
    Aborted(AbortCause),
}

/// Why a driver ends a job that could go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AbortCause {
    /// The job has run for longer than it may.
    DeadlineExceeded,
    /// The launcher cannot provide workers, or has reached a limit of its own.
    LauncherFailed,
}

/// A worker whose processes have been started in the current attempt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// The worker's name.
    pub worker: WorkerId,
    /// Where its processes listen.
    pub host: Host,
    /// Which start of its processes within the attempt. The attempt's first members have 0.
    #[serde(default)]
    pub incarnation: u64,
    /// All its processes have exited 0, so losing the worker no longer matters.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub finished: bool,
}

impl Member {
    /// How many processes the worker runs.
    pub fn slots(&self) -> usize {
        self.host.ports.len()
    }
}

/// Whether the current attempt can follow a change of membership without a restart.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Elasticity {
    /// The job is not elastic, or is between attempts.
    #[default]
    Fixed,
    /// The job is elastic, but its script has yet to enter `elastic.run`.
    NotEntered { initial_workers: usize },
    /// The script has entered `elastic.run`.
    Entered(ElasticRun),
}

/// What an attempt remembers once its script has entered `elastic.run`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ElasticRun {
    /// How many workers were desired when the attempt began.
    pub(super) initial_workers: usize,
    pub(super) joiners: Vec<Member>,
    pub(super) leavers: Vec<Member>,
    pub(super) quorum: Quorum,
    pub(super) min_valid_id: MembershipId,
    /// The last membership with a counted failure. When a bug ends every rank, that is one failure.
    pub(super) last_failure_id: MembershipId,
    pub(super) changed_at: Option<Timestamp>,
    pub(super) resets: Resets,
}

/// Whether an elastic job has enough members to train.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Quorum {
    #[default]
    Met,
    /// The members keep their state, and wait for the next membership.
    BelowMinimum,
}

/// Memberships in a row that the ranks have given up, with no new step in between.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Resets {
    pub(super) count: u32,
    /// The latest step at any of those resets.
    pub(super) step: u64,
}

/// The program's failures.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Failures {
    pub(super) counted: u32,
    pub(super) expired: u32,
    /// For each of the last counted failures, the most work that the job had kept by then.
    pub(super) kept_work: Vec<Duration>,
}

/// Attempts in a row that have ended, or could not begin, with no progress and no counted failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Setbacks {
    pub(super) count: u32,
    /// The end of the back-off after the last setback.
    pub(super) until: Timestamp,
    /// The most work that the job had kept at any setback. To keep more is progress.
    pub(super) kept_work: Duration,
}

/// Starts of newcomers in a row that ended before they had the state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct FailedJoins {
    pub(super) count: u32,
    /// The revision at the last failed join. A member with a higher incarnation was started since.
    pub(super) revision: u64,
}

/// A worker that has left the job on a signal whose cause is not known yet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Termination {
    pub(super) worker: WorkerId,
    /// The worker's first rank, if it had joined.
    pub(super) rank: Option<Rank>,
    pub(super) since: Timestamp,
}

impl MembershipState {
    /// Rises with every change, so that an agent can ignore the directives of a stale driver.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// The current or last membership.
    pub fn membership_id(&self) -> MembershipId {
        self.membership_id
    }

    /// The current or last attempt.
    pub fn attempt(&self) -> Attempt {
        self.attempt
    }

    /// Whether the job's processes have ever been started.
    pub fn has_started(&self) -> bool {
        self.attempt > Attempt(0)
    }

    /// Where the job stands.
    pub fn stage(&self) -> Stage {
        self.stage
    }

    /// The members in rank order. There are none while the job waits for workers.
    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// The workers whose processes run, but which have not been admitted as members.
    pub fn joiners(&self) -> &[Member] {
        self.elastic_run().map_or(&[], |run| &run.joiners)
    }

    /// The workers that train on in an older membership until its next commit.
    pub fn leavers(&self) -> &[Member] {
        self.elastic_run().map_or(&[], |run| &run.leavers)
    }

    /// The members, then the joiners, then the leavers.
    pub fn everyone(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().chain(self.joiners()).chain(self.leavers())
    }

    /// Whether the worker of this name is a member, a joiner or a leaver.
    pub fn includes(&self, worker: &str) -> bool {
        self.everyone().any(|known| known.worker.0 == worker)
    }

    /// The workers of [`everyone`](Self::everyone), each with the rank of its first slot. Only a
    /// member's rank is real.
    pub fn ranked(&self) -> impl Iterator<Item = (Rank, &Member)> {
        self.everyone().scan(0, |next, member| {
            let first = Rank(*next);
            *next += member.slots() as u32;
            Some((first, member))
        })
    }

    /// How many ranks the membership has.
    pub fn world_size(&self) -> usize {
        count_ranks(&self.members)
    }

    /// Whether the current attempt began as that of an elastic job.
    pub fn is_elastic(&self) -> bool {
        self.initial_workers().is_some()
    }

    /// How many workers were desired when the current attempt began, if it is elastic.
    pub fn initial_workers(&self) -> Option<usize> {
        match &self.elasticity {
            Elasticity::Fixed => None,
            Elasticity::NotEntered { initial_workers } => Some(*initial_workers),
            Elasticity::Entered(run) => Some(run.initial_workers),
        }
    }

    /// Whether the current attempt's script has entered `elastic.run`.
    pub fn is_in_elastic_run(&self) -> bool {
        self.elastic_run().is_some()
    }

    /// Whether the processes run, and go on when workers come and go.
    pub fn is_adapting(&self) -> bool {
        self.stage == Stage::Running && self.is_in_elastic_run()
    }

    /// Whether the members of an elastic job wait, because they are too few.
    pub fn is_below_minimum(&self) -> bool {
        self.elastic_run().is_some_and(|run| run.quorum == Quorum::BelowMinimum)
    }

    /// Memberships before this one have lost a member, so ranks must leave them at once.
    pub fn min_valid_id(&self) -> MembershipId {
        self.elastic_run().map(|run| run.min_valid_id).unwrap_or_default()
    }

    /// When a worker last came or went without a restart, if one has in this attempt.
    pub fn changed_at(&self) -> Option<Timestamp> {
        self.elastic_run()?.changed_at
    }

    /// The program's failures that count against the back-off limit.
    pub fn failures(&self) -> u32 {
        self.failures.counted
    }

    /// The program's failures that no longer count.
    pub fn expired_failures(&self) -> u32 {
        self.failures.expired
    }

    /// How often in a row newcomers have been started, and ended before they had the state.
    pub fn failed_joins(&self) -> u32 {
        self.failed_joins.map_or(0, |joins| joins.count)
    }

    /// The end of the last back-off, before which no worker's processes are started.
    pub fn backoff_until(&self) -> Option<Timestamp> {
        self.backoff_until
    }

    /// The workers that got SIGTERM, and whose blame is still to be decided.
    pub fn terminating(&self) -> impl Iterator<Item = &WorkerId> {
        self.terminations.iter().map(|termination| &termination.worker)
    }

    /// The step of the job's last checkpoint.
    pub fn saved_step(&self) -> Option<u64> {
        self.saved_step
    }

    pub(super) fn elastic_run(&self) -> Option<&ElasticRun> {
        match &self.elasticity {
            Elasticity::Entered(run) => Some(run),
            Elasticity::Fixed | Elasticity::NotEntered { .. } => None,
        }
    }

    /// Forgets what belongs to one attempt.
    pub(super) fn end_attempt(&mut self) {
        self.members.clear();
        self.elasticity = Elasticity::Fixed;
        self.failed_joins = None;
    }
}

pub(super) fn count_ranks(members: &[Member]) -> usize {
    members.iter().map(Member::slots).sum()
}
