//! Gang scheduling with only the default scheduler. A job's pods wait behind a scheduling gate until it
//! is its turn, and give their nodes up if too few find one in time.

use std::time::Duration;

use kube::ResourceExt;
use roundel_api::{Gang, GangState, HorovodJob, HorovodJobStatus};
use roundel_rendezvous::Moment;
use roundel_rendezvous::membership::Ledger;

use super::claim::{Claim, Pool};
use super::diagnosis::Obstacle;
use super::pod_state::{self, gates};
use super::{Observed, clock};
use crate::objects::GANG_GATE;

/// A refusal is known at once, but the pods that were made before it show a little later.
const CACHE_LAG: Duration = Duration::from_secs(3);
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
    pub recheck_at: Option<Moment>,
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

/// Brings `status.gang` up to date. To release the gang, it empties the roll.
pub fn advance(
    job: &HorovodJob,
    status: &mut HorovodJobStatus,
    ledger: &Ledger,
    observed: &Observed,
) -> Placement {
    let on_roll = status.pods.iter().filter_map(|entry| observed.pods.get(&entry.name)).map(|pod| &**pod);
    let pods: Vec<_> = on_roll
        .filter(|pod| !pod_state::has_ended(pod) && pod.metadata.deletion_timestamp.is_none())
        .collect();
    let gated: Vec<_> = pods
        .iter()
        .filter(|pod| gates(pod).any(|gate| gate == GANG_GATE))
        .map(|pod| pod.name_any())
        .collect();
    let least = job.spec.least_workers() as usize;
    // Only then has the job been shown its rivals.
    let was_in_line = status.gang.as_ref().is_some_and(|gang| gang.state != GangState::Placed);
    let mut gang = status.gang.take().unwrap_or_default();
    if ledger.stage.is_final() || least == 0 {
        return Placement::default();
    }
    if Pool::of(job).is_none() {
        return Placement { ungate: gated, ..Placement::default() };
    }

    let (now, time) = (observed.now, gang.time.as_ref().map(|time| clock::moment(time.0)));
    let placed = pods.iter().filter(|pod| pod_state::node(pod).is_some()).count();
    // A pod behind somebody else's gate could not use a turn.
    let willing = pods.iter().filter(|pod| gates(pod).all(|gate| gate == GANG_GATE)).count();
    gang.priority = pods.iter().find_map(|pod| pod.spec.as_ref()?.priority).unwrap_or(gang.priority);
    let had_turn = observed.has_turn || gated.len() < pods.len();
    (gang.state, gang.time) = match gang.state {
        _ if placed >= least || !ledger.members.is_empty() => (GangState::Placed, None),
        GangState::Placed if placed > 0 => (GangState::Placed, None),
        GangState::BackingOff if time.is_some_and(|until| now < until) => {
            (GangState::BackingOff, gang.time.take())
        }
        GangState::Placing => (GangState::Placing, gang.time.take()),
        _ if had_turn && !pods.is_empty() => (GangState::Placing, Some(clock::micro_time(now))),
        _ if willing >= least => (GangState::Waiting, None),
        GangState::Forming => (GangState::Forming, gang.time.take().filter(|_| observed.refusal.is_some())),
        _ => (GangState::Forming, None),
    };

    let mut placement = Placement::default();
    let claim = Claim::of(job, &gang);
    match (gang.state, claim.as_ref().and_then(|claim| claim.behind(&observed.rivals))) {
        (GangState::Waiting, Some(ahead)) => placement.obstacle = Some(waiting(job, ahead)),
        (GangState::Waiting, None) if was_in_line => {
            (gang.state, gang.time) = (GangState::Placing, Some(clock::micro_time(now)))
        }
        (GangState::Placed, _) => (gang.releases, gang.release_cause) = (0, None),
        _ => {}
    }

    let timeout = Duration::from_secs(job.spec.placement_timeout_seconds().into());
    let give_way_at = gang
        .time
        .as_ref()
        .filter(|_| gang.state == GangState::Placing)
        .map(|time| clock::moment(time.0) + timeout);
    // With nothing held and nobody waiting, its pods stay, so that an autoscaler goes on seeing them.
    let is_in_the_way =
        placed > 0 || claim.is_some_and(|claim| observed.rivals.iter().any(|rival| claim.holds_up(rival)));
    let summary = format!("{placed} of {least} workers placed.");
    let is_short = gang.state == GangState::Forming && (1..least).contains(&pods.len());
    let over_quota =
        observed.refusal.as_ref().filter(|refusal| is_short && refusal.contains("exceeded quota"));
    let short_since = over_quota.map(|_| clock::moment(gang.time.get_or_insert(clock::micro_time(now)).0));
    placement.recheck_at = short_since.map(|since| since + CACHE_LAG);
    if let Some(refusal) = over_quota.filter(|_| placement.recheck_at <= Some(now)) {
        release(
            &mut gang,
            status,
            now,
            format!("Its quota has room for only {} of {least} workers: {refusal}.", pods.len()),
        );
    } else if is_in_the_way && give_way_at.is_some_and(|due| due <= now) {
        release(
            &mut gang,
            status,
            now,
            format!("Only {placed} of {least} workers were placed in {} s.", timeout.as_secs()),
        );
    } else if let Some(due) = give_way_at {
        placement.recheck_at = Some(due).filter(|due| now < *due);
        placement.summary = Some(if is_in_the_way {
            format!("{summary} Giving way at {}.", clock::time(due).0)
        } else {
            summary
        });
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

fn release(gang: &mut Gang, status: &mut HorovodJobStatus, now: Moment, cause: String) {
    let backoff = LONGEST_BACKOFF.min(FIRST_BACKOFF.saturating_mul(2_u32.saturating_pow(gang.releases)));
    (gang.state, gang.time) = (GangState::BackingOff, Some(clock::micro_time(now + backoff)));
    (gang.releases, gang.release_cause) = (gang.releases + 1, Some(cause));
    status.pods.clear();
}

/// Another tenant's job is not named.
fn waiting(job: &HorovodJob, ahead: &Claim) -> Obstacle {
    let who = if job.namespace().as_ref() == Some(&ahead.namespace) {
        format!("job {}", ahead.name)
    } else {
        "a job in another namespace".into()
    };
    let why = if ahead.has_turn { "is being placed" } else { "comes first by priority and age" };
    Obstacle::new("WaitingForTurn", format!("Waiting for {who}, which wants the same nodes and {why}."))
}
