//! Gang scheduling with only the default scheduler. A job's pods wait behind a scheduling gate until the
//! gang is admitted, and give their nodes up if too few find one in time.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use roundel_api::HorovodJob;
use roundel_membership::Timestamp;
use roundel_membership::machine::doubled;

use super::pod_list;
use crate::actions::Actions;
use crate::clock;
use crate::gang_queue::{NodePool, QueueEntry};
use crate::objects::GANG_GATE;
use crate::observed::Observed;
use crate::pod_status::{self, gates};
use crate::state::{Gang, GangStage, Placement, Requeue, State};
use crate::wait::{Wait, WaitReason};

/// A rejection is known at once, but the pods that were made before it show a little later.
const CACHE_LAG: Duration = Duration::from_secs(3);
/// A gang that is not placed in this time lets others pass, so none waits half a minute for it.
const OVERDUE_AFTER: Duration = Duration::from_secs(25);
const MIN_BACKOFF: Duration = Duration::from_secs(10);
const MAX_BACKOFF: Duration = Duration::from_secs(600);

/// What the gang's place in the queue means for the job's pods.
pub enum GangDecision {
    /// New pods get the gate. The wait names a gang that is ahead.
    Gated(Option<Wait>),
    /// The scheduler may see the pods.
    Open {
        /// The pods that still have the gate.
        gated: Vec<String>,
        /// While the gang is being placed, how that stands.
        summary: Option<String>,
    },
    /// No pods are made.
    BackingOff(Wait),
}

impl GangDecision {
    /// The wait to report, given the one that the pods themselves show.
    pub fn explain(&self, of_pods: Option<Wait>) -> Option<Wait> {
        match (self, of_pods) {
            (Self::Gated(Some(wait)) | Self::BackingOff(wait), _) => Some(wait.clone()),
            (Self::Open { summary: Some(summary), .. }, Some(wait))
                if wait.reason == WaitReason::Unschedulable =>
            {
                Some(Wait::new(wait.reason, format!("{summary} {}", wait.message)))
            }
            (_, of_pods) => of_pods,
        }
    }

    pub fn gates_new_pods(&self) -> bool {
        matches!(self, Self::Gated(_))
    }

    pub fn is_backing_off(&self) -> bool {
        matches!(self, Self::BackingOff(_))
    }

    /// The pods whose gate is to be removed.
    pub fn into_ungated(self) -> Vec<String> {
        match self {
            Self::Open { gated, .. } => gated,
            Self::Gated(_) | Self::BackingOff(_) => Vec::new(),
        }
    }
}

/// How many of the job's current pods are alive, and how many of those are in each condition.
#[derive(Clone, Copy)]
struct PodCounts {
    live: usize,
    placed: usize,
    gated: usize,
    unschedulable: usize,
    /// Those behind nobody else's gate. Only they could use an admission.
    admissible: usize,
    /// How many the job needs to start.
    min: usize,
}

/// Brings the job's place in the queue up to date. A gang that is requeued gives up all its pods.
pub fn advance(
    job: &HorovodJob,
    state: &mut State,
    max_placement_timeout: Option<Duration>,
    observed: &Observed,
    actions: &mut Actions,
) -> GangDecision {
    let is_live = |pod: &&Pod| !pod_status::has_ended(pod) && pod.metadata.deletion_timestamp.is_none();
    let pods: Vec<_> = observed.existing(&state.pods).filter(is_live).collect();
    let gated = pods.iter().filter(|pod| gates(pod).any(|gate| gate == GANG_GATE));
    let gated: Vec<_> = gated.map(|pod| pod.name_any()).collect();
    let counts = PodCounts {
        live: pods.len(),
        placed: pods.iter().filter(|pod| pod_status::node(pod).is_some()).count(),
        gated: gated.len(),
        unschedulable: pods.iter().filter(|pod| pod_status::is_unschedulable(pod)).count(),
        admissible: pods.iter().filter(|pod| gates(pod).all(|gate| gate == GANG_GATE)).count(),
        min: job.spec.min_workers() as usize,
    };
    // Competing gangs are listed only for a job that was queued already, so no other may be admitted yet.
    let knows_competitors = state.is_queued();
    let mut gang = state.gang.take().unwrap_or_default();
    if counts.min == 0 {
        return GangDecision::Open { gated: Vec::new(), summary: None };
    }
    if NodePool::of(job).is_none() {
        return GangDecision::Open { gated, summary: None };
    }
    gang.priority = pods.iter().find_map(|pod| pod.spec.as_ref()?.priority).unwrap_or(gang.priority);
    gang.stage = follow_pods(gang.stage, counts, !state.membership.members().is_empty(), observed);
    let entry = QueueEntry::new(job, &gang);
    let ahead = entry.as_ref().and_then(|entry| entry.just_ahead(&observed.competitors));
    if gang.stage == GangStage::Waiting && ahead.is_none() && knows_competitors {
        gang.stage = placing(observed.now, counts, observed.now);
    }

    let outcome = match gang.stage {
        GangStage::Forming { ref mut over_quota_since } => {
            check_quota(over_quota_since, counts, observed, actions).map(|()| GangDecision::Gated(None))
        }
        GangStage::Waiting => Ok(GangDecision::Gated(ahead.map(|ahead| waiting_behind(job, ahead)))),
        GangStage::Placing { since, .. } => {
            check_placement(job, &gang, since, counts, max_placement_timeout, observed, actions)
                .map(|summary| GangDecision::Open { gated, summary })
        }
        GangStage::Placed => {
            gang.requeue = None;
            Ok(GangDecision::Open { gated, summary: None })
        }
        GangStage::BackingOff { until } => Ok(back_off(&gang, until, observed.now, actions)),
    };
    let decision = outcome.unwrap_or_else(|MustRequeue(explanation)| {
        pod_list::give_up_all(state);
        let earlier = gang.requeue.as_ref().map_or(0, |requeue| requeue.count);
        let until = observed.now + doubled(MIN_BACKOFF, earlier, MAX_BACKOFF);
        gang.stage = GangStage::BackingOff { until };
        gang.requeue = Some(Requeue { count: earlier + 1, at: observed.now, explanation });
        back_off(&gang, until, observed.now, actions)
    });
    state.gang = Some(gang);
    decision
}

/// The gang must give up its pods. The text says why.
struct MustRequeue(String);

/// The stage that the pods show, whatever was stored.
fn follow_pods(stage: GangStage, counts: PodCounts, has_members: bool, observed: &Observed) -> GangStage {
    let was_admitted = observed.is_admitted || counts.gated < counts.live;
    let is_rejected = observed.pod_rejection.is_some();
    match stage {
        _ if counts.placed >= counts.min || has_members => GangStage::Placed,
        // A gang whose replacements find no room holds its other nodes no longer than a new one would.
        GangStage::Placed if counts.placed > 0 && counts.unschedulable == 0 && !is_rejected => stage,
        GangStage::BackingOff { until } if observed.now < until => stage,
        GangStage::Placing { since, .. } => placing(since, counts, observed.now),
        _ if was_admitted && counts.live > 0 => placing(observed.now, counts, observed.now),
        _ if counts.admissible >= counts.min => GangStage::Waiting,
        GangStage::Forming { .. } if is_rejected => stage,
        _ => GangStage::Forming { over_quota_since: None },
    }
}

fn placing(since: Timestamp, counts: PodCounts, now: Timestamp) -> GangStage {
    let placement = match counts.placed {
        _ if now < since + OVERDUE_AFTER => Placement::OnTime,
        0 => Placement::Overdue,
        _ => Placement::OverdueWithNodes,
    };
    GangStage::Placing { since, placement }
}

/// A gang whose quota has room for only some of its pods must not keep that room from others.
fn check_quota(
    since: &mut Option<Timestamp>,
    counts: PodCounts,
    observed: &Observed,
    actions: &mut Actions,
) -> Result<(), MustRequeue> {
    let PodCounts { live, min, .. } = counts;
    if let Some(rejection) = &observed.pod_rejection
        && rejection.is_over_quota
        && (1..min).contains(&live)
        && actions.is_due(*since.get_or_insert(observed.now) + CACHE_LAG, observed.now)
    {
        return Err(MustRequeue(format!(
            "Its quota has room for only {live} of {min} workers: {}.",
            rejection.message
        )));
    }
    Ok(())
}

/// Returns how the placement stands, unless the gang is in another's way and out of time.
fn check_placement(
    job: &HorovodJob,
    gang: &Gang,
    since: Timestamp,
    counts: PodCounts,
    max_timeout: Option<Duration>,
    observed: &Observed,
    actions: &mut Actions,
) -> Result<Option<String>, MustRequeue> {
    let PodCounts { placed, min, .. } = counts;
    let Some(entry) = QueueEntry::new(job, gang) else { return Ok(None) };
    if observed.competitors.iter().any(|other| entry.must_yield_to(other)) {
        return Err(MustRequeue(format!(
            "Only {placed} of {min} workers were placed, and an earlier gang needs their nodes."
        )));
    }
    let blocked = || {
        observed
            .competitors
            .iter()
            .filter(|other| entry.blocks(other) || (placed > 0 && entry.competes_with(other)))
    };
    let asked = Duration::from_secs(job.spec.placement_timeout_seconds().into());
    let allowed = max_timeout.filter(|_| blocked().any(|other| other.job.namespace != entry.job.namespace));
    let timeout = allowed.map_or(asked, |allowed| allowed.min(asked));
    let is_out_of_time = actions.is_due(since + timeout, observed.now);
    actions.wake_by(since + OVERDUE_AFTER, observed.now);
    let summary = format!("{placed} of {min} workers placed.");
    if placed == 0 && blocked().next().is_none() {
        // With nothing held and nobody waiting, the pods stay, so that an autoscaler goes on seeing them.
        Ok(Some(summary))
    } else if is_out_of_time {
        Err(MustRequeue(format!("Only {placed} of {min} workers were placed in {} s.", timeout.as_secs())))
    } else {
        Ok(Some(format!("{summary} Giving way at {}.", clock::time(since + timeout).0)))
    }
}

fn back_off(gang: &Gang, until: Timestamp, now: Timestamp, actions: &mut Actions) -> GangDecision {
    actions.wake_by(until, now);
    let explanation = gang.requeue.as_ref().map_or("", |requeue| &requeue.explanation);
    let message =
        format!("The job has given up its pods, and tries again at {}. {explanation}", clock::time(until).0);
    GangDecision::BackingOff(Wait::new(WaitReason::GangReleased, message))
}

/// A job of another namespace is not named.
fn waiting_behind(job: &HorovodJob, ahead: &QueueEntry) -> Wait {
    let who = if job.namespace().as_ref() == Some(&ahead.job.namespace) {
        format!("job {}", ahead.job.name)
    } else {
        "a job in another namespace".into()
    };
    let why = if ahead.is_admitted() { "is being placed" } else { "comes first by priority and age" };
    Wait::new(WaitReason::WaitingForTurn, format!("Waiting for {who}, which wants the same nodes and {why}."))
}
