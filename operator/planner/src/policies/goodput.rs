//! Measures the job's progress, from what its rank 0 reports and what its membership goes through.

use std::collections::HashSet;
use std::num::NonZeroU64;
use std::time::Duration;

use roundel_api::Phase;
use roundel_membership::machine::{MembershipState, Stage, StopCause};
use roundel_membership::{Throughput, Timestamp};

use crate::actions::Actions;
use crate::event::EventReason;
use crate::observed::Observed;
use crate::state::{Progress, State};
use crate::text::counted;

/// Workers report less often than this. One that does not cannot flood the API server.
const MIN_UPDATE_INTERVAL: Duration = Duration::from_secs(2);
/// The rate is 0 once no step has ended for this long, and for three times as long as a step took.
const STANDSTILL_TIMEOUT: Duration = Duration::from_secs(30);
/// Steps that took less than this in all give no rate.
const MIN_SECONDS_FOR_RATE: f64 = 1.0;
/// The API server takes no larger number.
const MAX_STEP: u64 = i64::MAX as u64;

/// `before` is the membership that the pass began with.
pub fn update(state: &mut State, before: &MembershipState, observed: &Observed, actions: &mut Actions) {
    let after = &state.membership;
    if !after.has_started() {
        return;
    }
    let now = observed.now;
    let progress = state.observations.progress.get_or_insert_default();
    if let Some(throughput) = new_throughput(progress, after, observed) {
        let lost = count_steps(progress, throughput, now);
        progress.lost_since_notice =
            NonZeroU64::new(lost.saturating_add(progress.lost_since_notice.map_or(0, u64::from)));
        let is_stopping = matches!(before.stage(), Stage::Stopping { .. });
        if throughput.membership_id >= before.membership_id() && !before.members().is_empty() && !is_stopping
        {
            end_recovery(progress, now, actions);
        }
    }
    follow_membership(progress, before, after, now);

    let is_running = after.stage() == Stage::Running;
    if matches!(state.phase, Phase::Paused | Phase::Suspended) {
        count_time(progress, now);
        progress.updated_at = None;
        progress.fault_at = None;
    } else if progress.updated_at.is_none() && is_running {
        count_time(progress, now);
    }
    if !is_running || after.is_below_minimum() || actions.is_due(standstill_at(progress), now) {
        progress.steps_per_second = 0.0;
    }
}

/// The time that went into the steps behind the job's present training state.
pub fn kept_work(state: &State) -> Duration {
    Duration::from_secs(state.observations.progress.as_ref().map_or(0, |progress| progress.training_seconds))
}

/// The latest report, if it is news and the last one has been shown for long enough.
fn new_throughput(
    progress: &Progress,
    membership: &MembershipState,
    observed: &Observed,
) -> Option<Throughput> {
    let position = |throughput: &Throughput| (throughput.membership_id, throughput.step);
    let latest = observed.processes().filter_map(|process| process.throughput).max_by_key(position)?;
    let is_news = latest.membership_id <= membership.membership_id()
        && position(&latest) > (progress.membership_id, progress.step);
    let is_due = membership.stage() != Stage::Running
        || latest.membership_id > progress.membership_id
        || progress.updated_at.is_none_or(|at| at + MIN_UPDATE_INTERVAL <= observed.now);
    (is_news && is_due).then_some(latest)
}

/// When the rate falls to 0, unless more steps are reported.
fn standstill_at(progress: &Progress) -> Option<Timestamp> {
    let three_steps = Duration::try_from_secs_f64(3.0 / progress.steps_per_second).ok()?;
    Some(progress.updated_at? + three_steps.max(STANDSTILL_TIMEOUT))
}

fn count_time(progress: &mut Progress, now: Timestamp) {
    if let Some(last) = progress.updated_at.replace(now) {
        progress.elapsed_seconds = rounded(progress.elapsed_seconds + last.until(now).as_secs_f64());
    }
}

/// Returns how many steps were lost on the way to `throughput`.
fn count_steps(progress: &mut Progress, throughput: Throughput, now: Timestamp) -> u64 {
    let kept_seconds = throughput.training_milliseconds as f64 / 1000.0;
    let (lost, rate) = if throughput.membership_id > progress.membership_id {
        // After a restart no process remembers a rollback, but the step has gone back.
        let went_back = (progress.step + 1).saturating_sub(throughput.step);
        // A membership's first report spans one step, or a part of one. The mean of all steps stands in for it.
        let mean =
            if kept_seconds < MIN_SECONDS_FOR_RATE { 0.0 } else { throughput.step as f64 / kept_seconds };
        let unseen = throughput.earlier_rollback.filter(|each| each.membership_id > progress.membership_id);
        let rolled_back = throughput.rolled_back.saturating_add(unseen.map_or(0, |each| each.steps));
        (rolled_back.max(went_back), mean)
    } else {
        (0, throughput.steps_per_hour as f64 / 3600.0)
    };
    count_time(progress, now);
    progress.membership_id = throughput.membership_id;
    progress.step = throughput.step.min(MAX_STEP);
    progress.steps_lost = progress.steps_lost.saturating_add(lost).min(MAX_STEP);
    progress.steps_per_second = rounded(rate);
    progress.training_seconds = throughput.training_milliseconds / 1000;
    progress.goodput = rounded(kept_seconds / progress.elapsed_seconds.max(kept_seconds).max(0.001));
    lost
}

/// The current membership has made a step.
fn end_recovery(progress: &mut Progress, now: Timestamp, actions: &mut Actions) {
    if let Some(fault_at) = progress.fault_at.take() {
        progress.last_recovery_seconds = Some(rounded(fault_at.until(now).as_secs_f64()));
    }
    if let (Some(pod), Some(lost)) = (progress.leaving_pod.take(), progress.lost_since_notice.take()) {
        let note = format!(
            "Pod {pod} was gone before the next commit, which lost {}. Commit more often, or raise terminationGracePeriodSeconds.",
            counted(lost.get() as usize, "step")
        );
        actions.emit(EventReason::NoticeMissed, &note);
    }
}

fn follow_membership(
    progress: &mut Progress,
    before: &MembershipState,
    after: &MembershipState,
    now: Timestamp,
) {
    let ranks = after.world_size();
    if ranks > 0 {
        progress.resizes += u32::from(progress.ranks.is_some_and(|old| old != ranks));
        progress.ranks = Some(ranks);
    }
    let is_faulty = |membership: &MembershipState| matches!(membership.stage(), Stage::Stopping { cause, .. } if cause != StopCause::Resize);
    if after.min_valid_id() > before.min_valid_id() || (is_faulty(after) && !is_faulty(before)) {
        progress.fault_at.get_or_insert(now);
    }
    if after.membership_id() != before.membership_id() {
        let remaining: HashSet<_> = after.everyone().map(|member| &member.worker).collect();
        if after.attempt() != before.attempt()
            || before.members().iter().any(|old| !remaining.contains(&old.worker))
        {
            // Whatever is lost now is due to the member that went without notice.
            progress.leaving_pod = None;
        } else if let Some(leaver) = after.leavers().last().filter(|last| !before.leavers().contains(last)) {
            progress.leaving_pod = Some(leaver.worker.0.clone());
            progress.lost_since_notice = None;
        }
    }
}

/// A short number is parsed back exactly as it was stored, so a job at rest causes no write.
fn rounded(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}
