//! The job's progress, from what its rank 0 reports and what its membership goes through.

use std::time::Duration;

use crate::event::{Event, EventType};
use roundel_api::{HorovodJobStatus, Phase, Progress};
use roundel_membership::machine::{MembershipState, Stage, StopCause};
use roundel_membership::{Throughput, Timestamp};

use super::report::{counted, event};
use super::{Observed, clock};

/// Workers report less often than this. One that does not cannot flood the API server.
const LEAST_BETWEEN_UPDATES: Duration = Duration::from_secs(2);
/// The rate is 0 once no step has ended for this long, and for three times as long as a step took.
const STANDSTILL: Duration = Duration::from_secs(30);
/// Steps that took less than this in all give no rate.
const MIN_SECONDS_FOR_RATE: f64 = 1.0;

/// Brings `status.progress` up to date. `status.phase` must be so already.
pub fn update(
    status: &mut HorovodJobStatus,
    before: &MembershipState,
    after: &MembershipState,
    observed: &Observed,
) -> Option<Event> {
    if after.attempt().0 == 0 {
        return None;
    }
    let (progress, now) = (status.progress.get_or_insert_default(), observed.now);
    let updated = progress.update_time.as_ref().map(|time| clock::moment(time.0));
    let may_update =
        after.stage() != Stage::Running || updated.is_none_or(|at| at + LEAST_BETWEEN_UPDATES <= now);
    let throughput = observed
        .processes()
        .filter_map(|process| process.throughput)
        .max_by_key(|throughput| (throughput.membership_id, throughput.step));
    let notice = throughput
        .filter(|throughput| {
            throughput.membership_id <= after.membership_id()
                && (throughput.membership_id.0, throughput.step) > (progress.epoch, progress.step)
        })
        .filter(|throughput| may_update || throughput.membership_id.0 > progress.epoch)
        .and_then(|throughput| take_in(progress, throughput, before, now));
    follow_membership(progress, before, after, now);

    if matches!(status.phase, Phase::Paused | Phase::Suspended) {
        count_time(progress, now);
        (progress.update_time, progress.fault_time) = (None, None);
    } else if progress.update_time.is_none() && after.stage() == Stage::Running {
        count_time(progress, now);
    }
    if after.stage() != Stage::Running
        || after.is_below_minimum()
        || standstill_at(progress).is_some_and(|at| at <= now)
    {
        progress.steps_per_second = 0.0;
    }
    notice
}

pub fn kept_work(status: &HorovodJobStatus) -> Duration {
    Duration::from_secs(status.progress.as_ref().map_or(0, |progress| progress.training_seconds).into())
}

/// When the rate falls to 0, unless more steps are reported.
pub fn standstill_at(progress: &Progress) -> Option<Timestamp> {
    let three_steps = Duration::try_from_secs_f64(3.0 / progress.steps_per_second).ok()?;
    Some(clock::moment(progress.update_time.as_ref()?.0) + three_steps.max(STANDSTILL))
}

fn count_time(progress: &mut Progress, now: Timestamp) {
    if let Some(last) = progress.update_time.replace(clock::micro_time(now)) {
        progress.elapsed_seconds =
            rounded(progress.elapsed_seconds + clock::moment(last.0).until(now).as_secs_f64());
    }
}

fn take_in(
    progress: &mut Progress,
    throughput: Throughput,
    ledger: &MembershipState,
    now: Timestamp,
) -> Option<Event> {
    // After a restart no process remembers a rollback, but the step has gone back.
    let went_back = (progress.step + 1).saturating_sub(throughput.step);
    let lost =
        if throughput.membership_id.0 > progress.epoch { throughput.rolled_back.max(went_back) } else { 0 };
    let kept = throughput.training_milliseconds as f64 / 1000.0;
    // An epoch's first report spans one step, or a part of one. The mean of all steps stands in for it.
    let rate = match throughput.membership_id.0 > progress.epoch {
        true if kept < MIN_SECONDS_FOR_RATE => 0.0,
        true => throughput.step as f64 / kept,
        false => throughput.steps_per_hour as f64 / 3600.0,
    };
    count_time(progress, now);
    (progress.epoch, progress.step) = (throughput.membership_id.0, throughput.step.min(i64::MAX as u64));
    progress.steps_lost = progress.steps_lost.saturating_add(lost).min(i64::MAX as u64);
    progress.steps_per_second = rounded(rate);
    progress.training_seconds = (throughput.training_milliseconds / 1000).min(i32::MAX as u64) as u32;
    progress.goodput = rounded(kept / progress.elapsed_seconds.max(kept).max(0.001));
    if throughput.membership_id < ledger.membership_id()
        || ledger.members().is_empty()
        || matches!(ledger.stage(), Stage::Stopping { .. })
    {
        return None;
    }
    if let Some(fault) = progress.fault_time.take() {
        progress.last_recovery_seconds = Some(rounded(clock::moment(fault.0).until(now).as_secs_f64()));
    }
    let pod = progress.leaving_pod.take().filter(|_| lost > 0)?;
    let note = format!(
        "Pod {pod} was gone before the next commit, which lost {}. Commit more often, or raise terminationGracePeriodSeconds.",
        counted(lost as usize, "step")
    );
    Some(event(EventType::Warning, "NoticeMissed", &note))
}

fn follow_membership(
    progress: &mut Progress,
    before: &MembershipState,
    after: &MembershipState,
    now: Timestamp,
) {
    let ranks = after.world_size() as u32;
    if ranks > 0 {
        progress.resizes += u32::from(![0, ranks].contains(&progress.ranks));
        progress.ranks = ranks;
    }
    let is_stopping = |ledger: &MembershipState| matches!(ledger.stage(), Stage::Stopping { cause, .. } if cause != StopCause::Resize);
    if after.min_valid_id() > before.min_valid_id() || (is_stopping(after) && !is_stopping(before)) {
        progress.fault_time.get_or_insert(clock::micro_time(now));
    }
    if after.membership_id() != before.membership_id() {
        let remaining: std::collections::HashSet<_> = after.everyone().map(|member| &member.worker).collect();
        let new_leaver = after.leavers().last().filter(|last| !before.leavers().contains(last));
        if after.attempt() != before.attempt()
            || before.members().iter().any(|old| !remaining.contains(&old.worker))
        {
            // Whatever is lost now is due to the member that went without notice.
            progress.leaving_pod = None;
        } else if let Some(leaver) = new_leaver {
            progress.leaving_pod = Some(leaver.worker.0.clone());
        }
    }
}

/// Short numbers come back from the API server exactly as they were sent.
fn rounded(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}
