//! Runs the membership state machine for the launcher's workers, as the operator does for pods, and
//! applies the launcher's own policies: its blacklist, `--elastic-timeout` and `--reset-limit`.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use roundel_membership::machine::{
    self, AbortCause, Cause, DesiredWorkers, FailureCause, Incident, Inputs, MembershipState, Size, Stage,
};
use roundel_membership::{MembershipKey, Timestamp};
use tracing::{info, warn};

use super::blacklist::Blacklist;
use super::discovery::HostSlots;
use super::failure::Failure;
use super::options::Options;
use super::pool::WorkerPool;
use super::restarts::Restarts;

/// Why the launcher ends a job that the state machine would go on with.
enum Abort {
    /// No host is left, or one that the job cannot do without has gone. The last failure or loss says why.
    NoWorkers,
    Because(Failure),
}

pub(super) struct Driver {
    options: Arc<Options>,
    state: MembershipState,
    /// The memberships' keys are derived from this.
    secret: String,
    blacklist: Blacklist,
    restarts: Restarts,
    /// Since when the job has had too few slots.
    short_since: Option<Timestamp>,
    /// The changes of membership that let in a newcomer which then failed, or let it out again.
    /// `--reset-limit` does not count them.
    uncounted_resets: u32,
    last_process_failure: Option<Failure>,
    last_host_loss: Option<Failure>,
    abort: Option<Abort>,
}

impl Driver {
    pub(super) fn new(options: Arc<Options>, restarts: Restarts, secret: String) -> Self {
        Self {
            restarts,
            state: MembershipState::default(),
            secret,
            blacklist: Blacklist::new(options.cooldown()),
            short_since: None,
            uncounted_resets: 0,
            last_process_failure: None,
            last_host_loss: None,
            abort: None,
            options,
        }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.state.stage().is_final()
    }

    /// Why the job has failed, unless it is complete.
    pub(super) fn into_failure(self) -> Option<Failure> {
        match (self.state.stage(), self.abort) {
            (Stage::Complete, _) => None,
            (_, Some(Abort::Because(failure))) => Some(failure),
            (_, Some(Abort::NoWorkers) | None) => {
                Some(self.last_process_failure.or(self.last_host_loss).unwrap_or(Failure::Unexplained))
            }
        }
    }

    /// Steps the state machine until it rests, and directs the workers. Returns when to do so again.
    pub(super) fn decide(
        &mut self,
        pool: &mut WorkerPool,
        hosts: &[HostSlots],
    ) -> io::Result<Option<Timestamp>> {
        loop {
            let now = roundel_rendezvous::now();
            let revision = self.state.revision();
            self.handle_losses(pool, now);
            pool.match_hosts(hosts, |host| !self.blacklist.excludes(host, now), &self.state)?;
            let wake_at = self.step(pool, now);
            let give_up_at = self.enforce_limits(pool, hosts, self.state.revision() == revision, now);
            if self.abort.is_some() && !self.is_finished() {
                // The next step fails the job, so no worker may be told to enter this membership.
                self.step(pool, now);
            }
            let key = MembershipKey::derive(self.secret.as_bytes(), "local", self.state.membership_id());
            pool.send_directives(&self.state, &key);
            if self.state.revision() == revision || self.is_finished() {
                let deadlines = [wake_at, give_up_at, self.blacklist.next_cooldown_end(now)];
                return Ok(deadlines.into_iter().flatten().min());
            }
        }
    }

    fn handle_losses(&mut self, pool: &mut WorkerPool, now: Timestamp) {
        for loss in pool.remove_lost() {
            self.blacklist.add(&loss.host, now);
            self.restarts.note_lost_host();
            if self.options.is_elastic() {
                warn!("going on without {}: {}.", loss.host, loss.reason);
            }
            if self.state.has_started() {
                self.last_host_loss = Some(Failure::Lost(loss));
            } else if self.options.is_elastic() {
                self.last_host_loss = Some(Failure::CannotStart(loss));
            } else {
                self.abort = Some(Abort::Because(Failure::CannotStart(loss)));
            }
        }
    }

    fn step(&mut self, pool: &WorkerPool, now: Timestamp) -> Option<Timestamp> {
        let options = &self.options;
        let min_ranks =
            if self.state.has_started() { options.min_processes() } else { options.initial_processes() };
        let workers = pool.workers();
        let inputs = Inputs {
            workers: &workers,
            size: Size {
                desired: DesiredWorkers::AllPresent,
                min_workers: options.is_elastic().then_some(1),
                min_ranks: Some(min_ranks.into()),
                max_workers: None,
            },
            restart_policy: self.restarts.policy(&self.state, &workers),
            kept_work: Duration::ZERO,
            saved_step: None,
            stall: None,
            abort: self.abort.as_ref().map(|_| AbortCause::LauncherFailed),
            listening_since: Timestamp(0),
            now,
        };
        let step = machine::step(&self.state, &inputs);
        if step.state.membership_id() != self.state.membership_id() {
            info!("membership {} has {} ranks", step.state.membership_id(), step.state.world_size());
            if let Some(sizes) = machine::usable_sizes(&workers)
                && step.state.world_size() < pool.slots().into()
            {
                warn!(
                    "using {} of {} slots. The trainer's global batch stays the same only at these sizes: {sizes:?}.",
                    step.state.world_size(),
                    pool.slots()
                );
            }
        }
        self.state = step.state;
        for worker in &step.dropped {
            pool.mark_silent(worker);
        }
        for incident in step.incidents.into_iter().filter(Incident::is_failure) {
            let host = pool.host_of(&incident.worker);
            match incident.cause {
                Cause::JoinFailure(_) => self.handle_join_failure(host, &incident, now),
                // All ranks have a part in this, so no host is blacklisted.
                Cause::ResetLoop(_) => self.last_process_failure = Some(Failure::Process(incident)),
                _ => self.handle_process_failure(host, incident, now),
            }
        }
        step.wake_at
    }

    fn handle_process_failure(&mut self, host: Option<&str>, incident: Incident, now: Timestamp) {
        if let Stage::WaitingForWorkers { .. } = self.state.stage() {
            // The host is not blacklisted, since it may have the only snapshot.
            self.restarts.count_failure();
            warn!(
                "restarting all ranks, because a process on {} {}.",
                host.unwrap_or("a lost host"),
                incident.cause
            );
        } else if let Some(host) = host {
            self.blacklist.add(host, now);
            if self.state.stage() != (Stage::Failed { cause: FailureCause::NeverRestarted }) {
                warn!("going on without {host}, where a process {}.", incident.cause);
            }
        }
        self.last_process_failure = Some(Failure::Process(incident));
    }

    /// The job trains on without a newcomer that has failed, and tries its host again later.
    fn handle_join_failure(&mut self, host: Option<&str>, incident: &Incident, now: Timestamp) {
        // A newcomer with a rank had been admitted: one membership let it in, and the next lets it out.
        if incident.rank.is_some() {
            self.uncounted_resets += 2;
        }
        let Some(host) = host else { return };
        let wait = self.blacklist.add_temporarily(host, now);
        let last_lines =
            incident.exit().map(|exit| exit.last_lines.trim_end()).filter(|lines| !lines.is_empty());
        warn!(
            "going on without {host}, where a process {}. Trying it again in {} s.{}",
            incident.cause,
            wait.as_secs(),
            last_lines.map(|lines| format!(" Its last lines:\n{lines}")).unwrap_or_default()
        );
    }

    /// The changes of membership that `--reset-limit` limits. An admission counts once it has worked.
    fn resets(&self, pool: &WorkerPool) -> u32 {
        let workers = pool.workers();
        let mut newcomers = self.state.members().iter().filter(|member| member.incarnation > 0);
        let is_admitting = newcomers
            .any(|member| workers.iter().any(|worker| worker.id == member.worker && !worker.holds_state()));
        self.state.membership_id().0.saturating_sub(1 + self.uncounted_resets + u32::from(is_admitting))
    }

    /// Aborts a job that is over a limit. Returns when it will have waited too long for slots. Until the
    /// state machine is at rest, a job that waits may only be between two attempts.
    fn enforce_limits(
        &mut self,
        pool: &WorkerPool,
        hosts: &[HostSlots],
        is_at_rest: bool,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let Options { elastic_timeout, reset_limit, .. } = *self.options;
        let is_waiting =
            self.state.is_below_minimum() || matches!(self.state.stage(), Stage::WaitingForWorkers { .. });
        let is_excluded = |host: &HostSlots| self.blacklist.excludes_permanently(&host.name);
        if is_waiting && pool.is_empty() && !hosts.is_empty() && hosts.iter().all(is_excluded) {
            self.abort.get_or_insert(Abort::NoWorkers);
            return None;
        }
        // At the start, hosts that have yet to answer count too. They have the --start-timeout for that.
        let is_short = is_waiting
            && if self.state.has_started() {
                is_at_rest
            } else {
                pool.slots() < self.options.initial_processes()
            };
        if is_short
            && !self.options.is_elastic()
            && let Some(sizes) = machine::usable_sizes(&pool.workers())
        {
            self.abort.get_or_insert(Abort::Because(Failure::UnusableSize(sizes.into())));
            return None;
        }
        if is_short && self.short_since.is_none() {
            let sizes = machine::usable_sizes(&pool.workers()).map(|sizes| {
                format!(" The trainer's global batch stays the same only at these sizes: {sizes:?}.")
            });
            warn!(
                "too few slots. Waiting up to {elastic_timeout} s for more hosts.{}",
                sizes.unwrap_or_default()
            );
        }
        self.short_since = is_short.then(|| self.short_since.unwrap_or(now));
        let give_up_at = self.short_since.map(|since| since + Duration::from_secs(elastic_timeout.into()));
        if give_up_at.is_some_and(|due| due <= now) {
            self.abort.get_or_insert(Abort::Because(Failure::ElasticTimeout(elastic_timeout)));
        } else if let Some(limit) = reset_limit.filter(|limit| self.resets(pool) > *limit) {
            self.abort.get_or_insert(Abort::Because(Failure::ResetLimit(limit)));
        } else if pool.has_local_error() {
            self.abort.get_or_insert(Abort::NoWorkers);
        }
        give_up_at
    }
}
