//! Gang scheduling with only the default scheduler. A job's pods wait behind a scheduling gate until it
//! is its turn, and give their nodes up if too few find one in time.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use roundel_api::{Gang, GangState, HorovodJob, HorovodJobStatus};
use roundel_membership::Timestamp;
use roundel_membership::machine::{MembershipState, doubled};

use super::claim::{Claim, Pool};
use super::diagnosis::Obstacle;
use super::pod_state::{self, gates};
use super::{Observed, clock};
use crate::objects::GANG_GATE;

/// A refusal is known at once, but the pods that were made before it show a little later.
const CACHE_LAG: Duration = Duration::from_secs(3);
/// A gang that is not placed in this time lets others pass. It leaves them a few seconds of half a minute.
const OVERDUE_AFTER: Duration = Duration::from_secs(25);
const FIRST_BACKOFF: Duration = Duration::from_secs(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(600);

/// What the gang's state means for the rest of the plan.
#[derive(Default)]
pub struct Placement {
    pub gate_new_pods: bool,
    pub ungate: Vec<String>,
    pub backing_off: bool,
    /// It comes before any other obstacle.
    obstacle: Option<Obstacle>,
    /// For a pod that has no node, how the gang as a whole stands.
    summary: Option<String>,
    pub recheck_at: Option<Timestamp>,
}

impl Placement {
    /// The obstacle to report, given what the pods themselves show.
    pub fn explain(&mut self, seen: Option<Obstacle>) -> Option<Obstacle> {
        let with_summary = |seen: Obstacle| match &self.summary {
            Some(summary) if seen.reason == "Unschedulable" => {
                Obstacle::new(seen.reason, format!("{summary} {}", seen.message))
            }
            _ => seen,
        };
        self.obstacle.take().or(seen.map(with_summary))
    }
}

/// How many of the live pods on the roll there are, and how many are in each condition.
#[derive(Clone, Copy)]
struct Count {
    pods: usize,
    placed: usize,
    gated: usize,
    unschedulable: usize,
    /// A pod behind somebody else's gate could not use a turn.
    willing: usize,
    least: usize,
}

/// Brings `status.gang` up to date. To release the gang, it empties the roll.
pub fn advance(
    job: &HorovodJob,
    status: &mut HorovodJobStatus,
    ledger: &MembershipState,
    longest_turn: Option<Duration>,
    observed: &Observed,
) -> Placement {
    let on_roll = status.pods.iter().filter_map(|entry| observed.pods.get(&entry.name)).map(|pod| &**pod);
    let pods: Vec<&Pod> = on_roll
        .filter(|pod| !pod_state::has_ended(pod) && pod.metadata.deletion_timestamp.is_none())
        .collect();
    let gated = pods.iter().filter(|pod| gates(pod).any(|gate| gate == GANG_GATE));
    let gated: Vec<_> = gated.map(|pod| pod.name_any()).collect();
    let count = Count {
        pods: pods.len(),
        placed: pods.iter().filter(|pod| pod_state::node(pod).is_some()).count(),
        gated: gated.len(),
        unschedulable: pods.iter().filter(|pod| pod_state::is_unschedulable(pod)).count(),
        willing: pods.iter().filter(|pod| gates(pod).all(|gate| gate == GANG_GATE)).count(),
        least: job.spec.least_workers() as usize,
    };
    // Only then has the job been shown its rivals.
    let was_in_line = status.gang.as_ref().is_some_and(|gang| gang.state != GangState::Placed);
    let mut gang = status.gang.take().unwrap_or_default();
    if ledger.stage().is_final() || count.least == 0 {
        return Placement::default();
    }
    if Pool::of(job).is_none() {
        return Placement { ungate: gated, ..Placement::default() };
    }
    gang.priority = pods.iter().find_map(|pod| pod.spec.as_ref()?.priority).unwrap_or(gang.priority);
    follow_pods(&mut gang, &count, ledger, observed);

    let mut placement = Placement::default();
    let overdue_at = gang.time.as_ref().map(|since| clock::moment(since.0) + OVERDUE_AFTER);
    gang.overdue = gang.state == GangState::Placing && overdue_at.is_some_and(|due| due <= observed.now);
    gang.holds_nodes = gang.overdue && count.placed > 0;
    let claim = Claim::of(job, &gang);
    match (gang.state, claim.as_ref().and_then(|claim| claim.behind(&observed.rivals))) {
        (GangState::Waiting, Some(ahead)) => placement.obstacle = Some(waiting(job, ahead)),
        (GangState::Waiting, None) if was_in_line => {
            (gang.state, gang.time) = (GangState::Placing, Some(clock::micro_time(observed.now)))
        }
        (GangState::Placed, _) => (gang.releases, gang.release_cause, gang.release_time) = (0, None, None),
        _ => {}
    }
    let cause = match gang.state {
        GangState::Forming => placement.lacks_quota(&mut gang, &count, observed),
        GangState::Placing => placement.is_out_of_time(job, &gang, &count, longest_turn, observed),
        _ => None,
    };
    if let Some(cause) = cause {
        release(&mut gang, observed.now, cause);
        status.pods.clear();
    }

    match (gang.state, &gang.time) {
        (GangState::Placing | GangState::Placed, _) => placement.ungate = gated,
        (GangState::BackingOff, Some(until)) => {
            let (until, cause) = (clock::moment(until.0), gang.release_cause.as_deref().unwrap_or_default());
            let message = format!(
                "The job has given up its pods, and tries again at {}. {cause}",
                clock::time(until).0
            );
            (placement.obstacle, placement.backing_off) =
                (Some(Obstacle::new("GangReleased", message)), true);
            placement.recheck_at = Some(until);
        }
        _ => placement.gate_new_pods = true,
    }
    status.gang = Some(gang);
    placement
}

fn follow_pods(gang: &mut Gang, count: &Count, ledger: &MembershipState, observed: &Observed) {
    let is_early = gang.time.as_ref().is_some_and(|until| observed.now < clock::moment(until.0));
    let had_turn = observed.has_turn || count.gated < count.pods;
    (gang.state, gang.time) = match gang.state {
        _ if count.placed >= count.least || !ledger.members().is_empty() => (GangState::Placed, None),
        // A gang whose replacements find no room holds its other nodes no longer than a new one would.
        GangState::Placed if count.placed > 0 && count.unschedulable == 0 && observed.refusal.is_none() => {
            (GangState::Placed, None)
        }
        GangState::BackingOff if is_early => (GangState::BackingOff, gang.time.take()),
        GangState::Placing => (GangState::Placing, gang.time.take()),
        _ if had_turn && count.pods > 0 => (GangState::Placing, Some(clock::micro_time(observed.now))),
        _ if count.willing >= count.least => (GangState::Waiting, None),
        GangState::Forming => (GangState::Forming, gang.time.take().filter(|_| observed.refusal.is_some())),
        _ => (GangState::Forming, None),
    };
}

/// The two causes for a release.
impl Placement {
    fn lacks_quota(&mut self, gang: &mut Gang, count: &Count, observed: &Observed) -> Option<String> {
        let Count { pods, least, .. } = *count;
        let refusal = observed
            .refusal
            .as_ref()
            .filter(|refusal| (1..least).contains(&pods) && refusal.is_over_quota)?;
        let due = clock::moment(gang.time.get_or_insert(clock::micro_time(observed.now)).0) + CACHE_LAG;
        self.recheck_at = Some(due);
        (due <= observed.now)
            .then(|| format!("Its quota has room for only {pods} of {least} workers: {}.", refusal.message))
    }

    fn is_out_of_time(
        &mut self,
        job: &HorovodJob,
        gang: &Gang,
        count: &Count,
        longest_turn: Option<Duration>,
        observed: &Observed,
    ) -> Option<String> {
        let (Count { placed, least, .. }, claim) = (*count, Claim::of(job, gang)?);
        if observed.rivals.iter().any(|rival| claim.must_yield_to(rival)) {
            return Some(format!(
                "Only {placed} of {least} workers were placed, and an earlier gang needs their nodes."
            ));
        }
        let held_up = || {
            let rivals = observed.rivals.iter();
            rivals.filter(|rival| claim.holds_up(rival) || (placed > 0 && claim.competes_with(rival)))
        };
        let asked = Duration::from_secs(job.spec.placement_timeout_seconds().into());
        let allowed =
            longest_turn.filter(|_| held_up().any(|rival| rival.job.namespace != claim.job.namespace));
        let timeout = allowed.map_or(asked, |allowed| allowed.min(asked));
        let due = clock::moment(gang.time.as_ref()?.0) + timeout;
        // With nothing held and nobody waiting, its pods stay, so that an autoscaler goes on seeing them.
        let is_in_the_way = placed > 0 || held_up().next().is_some();
        let giving_way =
            if is_in_the_way { format!(" Giving way at {}.", clock::time(due).0) } else { String::new() };
        self.summary = Some(format!("{placed} of {least} workers placed.{giving_way}"));
        let overdue_at = clock::moment(gang.time.as_ref()?.0) + OVERDUE_AFTER;
        self.recheck_at = [due, overdue_at].into_iter().filter(|due| observed.now < *due).min();
        (is_in_the_way && due <= observed.now)
            .then(|| format!("Only {placed} of {least} workers were placed in {} s.", timeout.as_secs()))
    }
}

fn release(gang: &mut Gang, now: Timestamp, cause: String) {
    let backoff = doubled(FIRST_BACKOFF, gang.releases, LONGEST_BACKOFF);
    (gang.state, gang.time) = (GangState::BackingOff, Some(clock::micro_time(now + backoff)));
    gang.overdue = false;
    gang.holds_nodes = false;
    gang.releases += 1;
    (gang.release_cause, gang.release_time) = (Some(cause), Some(clock::micro_time(now)));
}

/// Another tenant's job is not named.
fn waiting(job: &HorovodJob, ahead: &Claim) -> Obstacle {
    let who = if job.namespace().as_ref() == Some(&ahead.job.namespace) {
        format!("job {}", ahead.job.name)
    } else {
        "a job in another namespace".into()
    };
    let why = if ahead.has_turn { "is being placed" } else { "comes first by priority and age" };
    Obstacle::new("WaitingForTurn", format!("Waiting for {who}, which wants the same nodes and {why}."))
}
