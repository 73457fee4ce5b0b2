//! Runs the state machine for the launcher's workers, as the operator does for pods.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use roundel_membership::machine::{
    self, Cause, FailurePolicy, Incident, Inputs, MIN_BACKOFF, MembershipState, Stage, StopCause,
    WorkerHealth,
};
use roundel_membership::{MembershipKey, Timestamp};
use roundel_rendezvous::local;
use roundel_rendezvous::network::INTERFACE_VARIABLE;
use rustix::process::{Signal, getpid, kill_process};
use tokio::signal::unix::{SignalKind, signal};

use super::crew::Crew;
use super::offers::{self, Offer};
use super::options::Options;
use super::ssh::launcher::Ssh;
use crate::console::Console;
use crate::output::say;
use crate::program::Program;
use crate::supervisor::Ending;

const RUN_ID_VARIABLE: &str = "ROUNDEL_RUN_ID";

struct Driver {
    options: Arc<Options>,
    crew: Crew,
    ledger: MembershipState,
    secret: String,
    /// Since when the job has had too few processes.
    short_since: Option<Timestamp>,
    /// The changes of membership that let in a newcomer in vain, or let it out again.
    futile_resets: u32,
    last_failure: Option<Incident>,
    last_loss: Option<String>,
    /// Why the job has failed, if no process is to blame.
    verdict: Option<String>,
}

fn program(options: &Options) -> io::Result<Program> {
    if let Some(folder) = &options.output_filename {
        std::fs::create_dir_all(folder).map_err(|error| {
            io::Error::other(format!("cannot make the folder {}: {error}", folder.display()))
        })?;
    }
    let console = Console {
        tags: true,
        timestamps: options.prefix_output_with_timestamp,
        copies: options.output_filename.clone(),
        results: options.call_folder.clone(),
        ..Console::default()
    };
    let call = options.call_folder.as_ref().map(|folder| std::fs::read(folder.join("call"))).transpose()?;
    let mut program = Program {
        command: options.command.clone(),
        environment: options.variables.clone(),
        hostname: None,
        call: call.map(Arc::from),
        outlet: Arc::new(console),
    };
    if program.variable(RUN_ID_VARIABLE).is_none_or(|id| id.is_empty()) {
        program.set(RUN_ID_VARIABLE, format!("local.{}", &local::secret()?[..8]));
    }
    Ok(program)
}

/// The caller of `horovod.run` holds our standard input open for as long as it lives.
fn end_with_caller() -> io::Result<()> {
    let watch = || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        let _ = kill_process(getpid(), Signal::TERM);
    };
    std::thread::Builder::new().spawn(watch).map(drop)
}

pub(super) async fn run(options: Options, remote_command: Vec<String>) -> io::Result<u8> {
    if options.call_folder.is_some() {
        end_with_caller()?;
    }
    let (mut offers, program) = (offers::watch(&options).await?, program(&options)?);
    let interfaces =
        [options.network_interfaces.join(","), std::env::var(INTERFACE_VARIABLE).unwrap_or_default()];
    let ssh = Ssh::new(&options, remote_command, interfaces.into_iter().find(|names| !names.is_empty()));
    let options = Arc::new(options);
    let mut driver = Driver {
        crew: Crew::new(program, options.clone(), ssh),
        ledger: MembershipState::default(),
        secret: local::secret()?,
        short_since: None,
        futile_resets: 0,
        last_failure: None,
        last_loss: None,
        verdict: None,
        options,
    };
    // Each supervisor hears these too, and passes them on.
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let signalled = loop {
        let wake_at = driver.decide(&offers.borrow_and_update())?;
        if driver.ledger.stage.is_final() {
            break None;
        }
        tokio::select! {
            biased;
            _ = terminate.recv() => break Some(Signal::TERM),
            _ = interrupt.recv() => break Some(Signal::INT),
            () = driver.crew.changed.notified() => {}
            Ok(()) = offers.changed() => {}
            () = tokio::time::sleep(roundel_rendezvous::now().until(wake_at.unwrap_or_default())), if wake_at.is_some() => {}
        }
    };
    driver.crew.disband().await?;
    match (signalled, driver.verdict, driver.last_failure) {
        (Some(signal), ..) => Ok(Ending::Signalled(signal).exit_code()),
        _ if driver.ledger.stage == Stage::Complete => Ok(0),
        (None, None, Some(Incident { rank, cause, .. })) => {
            let who = rank.map_or_else(|| "A new process".into(), |rank| format!("Rank {rank}"));
            Err(io::Error::other(format!(
                "Horovod detected that one or more processes exited with non-zero status. {who} failed first: it {cause}."
            )))
        }
        (None, verdict, _) => {
            Err(io::Error::other(verdict.or(driver.last_loss).unwrap_or_else(|| "the job has failed".into())))
        }
    }
}

impl Driver {
    /// Steps the state machine until it rests. Returns when to do so again.
    fn decide(&mut self, offers: &[Offer]) -> io::Result<Option<Timestamp>> {
        loop {
            let (now, revision) = (roundel_rendezvous::now(), self.ledger.revision);
            self.count_losses(now);
            self.crew.follow(offers, &self.ledger, now)?;
            let wake_at = self.step(now);
            let give_up_at = self.enforce_limits(offers, now);
            self.crew.direct(
                &self.ledger,
                &MembershipKey::derive(self.secret.as_bytes(), "local", self.ledger.membership_id),
            );
            if self.ledger.revision == revision || self.ledger.stage.is_final() {
                return Ok([wake_at, give_up_at, self.crew.next_pardon(now)].into_iter().flatten().min());
            }
        }
    }

    fn count_losses(&mut self, now: Timestamp) {
        while let Some((host, cause)) = self.crew.take_loss(now) {
            let has_started = self.ledger.attempt.0 > 0;
            let loss = format!("{} {host}: {cause}.", if has_started { "lost" } else { "cannot start on" });
            if self.options.is_elastic() {
                say(format_args!("horovodrun: going on without {host}: {cause}."));
            } else if !has_started {
                self.fail(Some(loss.clone()));
            }
            self.last_loss = Some(loss);
        }
    }

    fn step(&mut self, now: Timestamp) -> Option<Timestamp> {
        let (options, ledger, workers) = (&self.options, &self.ledger, self.crew.workers());
        let present = workers.iter().filter(|worker| worker.presence == WorkerHealth::Present).count();
        // A new host must not restart a script that has yet to reach `elastic.run`.
        let is_loading = ledger.is_elastic() && !ledger.elastic.active;
        let situation = Inputs {
            workers: &workers,
            wanted: if is_loading { ledger.elastic.wanted_at_start } else { present.max(1) },
            least: options.is_elastic().then_some(1),
            least_ranks: if ledger.attempt.0 == 0 { options.at_start() } else { options.least() }.into(),
            most: usize::MAX,
            backoff_limit: 0,
            // Each host has a back-off of its own, so that a bad one holds up no other.
            max_backoff: MIN_BACKOFF,
            weigh: &|_| FailurePolicy::Free,
            kept_work: Duration::ZERO,
            stall: None,
            listening_since: Timestamp(0),
            now,
        };
        let step = machine::step(ledger, &situation);
        // With nobody left to hand the state on, the job ends instead of starting again.
        let has_failed = matches!(ledger.stage, Stage::Stopping { cause: StopCause::Fault, .. })
            && step.ledger.stage != ledger.stage;
        self.ledger = step.ledger;
        step.dropped.iter().for_each(|worker| self.crew.give_up_on(worker));
        for incident in step.incidents.into_iter().filter(Incident::is_failure) {
            match &incident.cause {
                Cause::JoinFailure(_) => self.excuse(&incident, now),
                Cause::ResetLoop(_) => self.verdict = Some(format!("a rank {}", incident.cause)),
                cause => {
                    if let Some(host) = self.crew.ban(&incident.worker, now).filter(|_| !has_failed) {
                        say(format_args!("horovodrun: going on without {host}, where a process {cause}."));
                    }
                    self.last_failure = Some(incident);
                }
            }
        }
        if has_failed {
            self.fail(None);
        }
        step.wake_at
    }

    /// The job trains on without a newcomer that has failed, and tries its host again later.
    fn excuse(&mut self, incident: &Incident, now: Timestamp) {
        self.futile_resets += if incident.rank.is_some() { 2 } else { 0 };
        let Some((host, wait)) = self.crew.back_off(&incident.worker, now) else { return };
        let last_lines =
            incident.exit().map(|exit| exit.last_lines.trim_end()).filter(|lines| !lines.is_empty());
        say(format_args!(
            "horovodrun: going on without {host}, where a process {}. Trying it again in {} s.{}",
            incident.cause,
            wait.as_secs(),
            last_lines.map(|lines| format!(" Its last lines:\n{lines}")).unwrap_or_default()
        ));
    }

    /// The changes of membership that `--reset-limit` limits. An admission counts once it has worked.
    fn resets(&self) -> u32 {
        let workers = self.crew.workers();
        let mut newcomers = self.ledger.members.iter().filter(|member| member.incarnation > 0);
        let is_admitting = newcomers
            .any(|member| workers.iter().any(|worker| worker.id == member.worker && !worker.holds_state()));
        self.ledger.membership_id.0.saturating_sub(1 + self.futile_resets + u32::from(is_admitting))
    }

    /// Returns when the job will have waited too long for processes.
    fn enforce_limits(&mut self, offers: &[Offer], now: Timestamp) -> Option<Timestamp> {
        let Options { elastic_timeout, reset_limit, .. } = *self.options;
        let is_waiting = self.ledger.elastic.held || matches!(self.ledger.stage, Stage::Gathering { .. });
        if is_waiting && self.crew.has_banned_all(offers) {
            self.fail(None);
            return None;
        }
        // Other hosts take a moment to answer, and have a time limit of their own for that.
        let is_short =
            is_waiting && (self.ledger.attempt.0 > 0 || !self.crew.has_slots(self.options.at_start()));
        if is_short && self.short_since.is_none() {
            say(format_args!("horovodrun: too few slots. Waiting up to {elastic_timeout} s for more hosts."));
        }
        self.short_since = is_short.then(|| self.short_since.unwrap_or(now));
        let give_up_at = self.short_since.map(|since| since + Duration::from_secs(elastic_timeout.into()));
        if give_up_at.is_some_and(|due| due <= now) {
            self.fail(Some(format!("too few slots for {elastic_timeout} s, which is the --elastic-timeout")));
        } else if let Some(limit) = reset_limit.filter(|limit| self.resets() > *limit) {
            self.fail(Some(format!(
                "the membership has changed more often than the --reset-limit of {limit}"
            )));
        } else if self.crew.has_lost_a_supervisor() {
            self.fail(None);
        }
        give_up_at
    }

    fn fail(&mut self, verdict: Option<String>) {
        (self.ledger.stage, self.verdict) = (Stage::Failed, verdict);
        self.ledger.revision += 1;
    }
}
