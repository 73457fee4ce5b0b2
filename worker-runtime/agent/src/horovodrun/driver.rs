//! Runs the state machine for the launcher's workers, as the operator does for pods.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use roundel_membership::machine::{
    self, AbortCause, Cause, DesiredWorkers, FailureCause, Incident, Inputs, MembershipState, RestartPolicy,
    Size, Stage,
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
    state: MembershipState,
    secret: String,
    /// Since when the job has had too few processes.
    short_since: Option<Timestamp>,
    /// The changes of membership that let in a newcomer in vain, or let it out again.
    futile_resets: u32,
    last_failure: Option<Incident>,
    last_loss: Option<String>,
    /// Why the launcher ends the job, once it does.
    abort: Option<Abort>,
}

/// Why the launcher ends a job that the state machine would go on with.
enum Abort {
    /// No host is left, or one that the job cannot do without has gone. The last failure or loss says why.
    NoWorkers,
    /// A host of a job that is not elastic could not be started. The text says which, and why.
    CannotStart(String),
    /// The job has had too few slots for so many seconds.
    ElasticTimeout(u64),
    /// The membership has changed more often than this.
    ResetLimit(u32),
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
        state: MembershipState::default(),
        secret: local::secret()?,
        short_since: None,
        futile_resets: 0,
        last_failure: None,
        last_loss: None,
        abort: None,
        options,
    };
    // Each supervisor hears these too, and passes them on.
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let signalled = loop {
        let wake_at = driver.decide(&offers.borrow_and_update())?;
        if driver.state.stage().is_final() {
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
    match signalled {
        Some(signal) => Ok(Ending::Signalled(signal).exit_code()),
        None if driver.state.stage() == Stage::Complete => Ok(0),
        None => Err(io::Error::other(explain_failure(driver.abort, driver.last_failure, driver.last_loss))),
    }
}

fn explain_failure(
    abort: Option<Abort>,
    last_failure: Option<Incident>,
    last_loss: Option<String>,
) -> String {
    match (abort, last_failure) {
        (Some(Abort::CannotStart(loss)), _) => loss,
        (Some(Abort::ElasticTimeout(seconds)), _) => {
            format!("too few slots for {seconds} s, which is the --elastic-timeout")
        }
        (Some(Abort::ResetLimit(limit)), _) => {
            format!("the membership has changed more often than the --reset-limit of {limit}")
        }
        (_, Some(Incident { cause: cause @ Cause::ResetLoop(_), .. })) => format!("a rank {cause}"),
        (_, Some(Incident { rank, cause, .. })) => {
            let who = rank.map_or_else(|| "A new process".into(), |rank| format!("Rank {rank}"));
            format!(
                "Horovod detected that one or more processes exited with non-zero status. {who} failed first: it {cause}."
            )
        }
        (_, None) => last_loss.unwrap_or_else(|| "the job has failed".into()),
    }
}

impl Driver {
    /// Steps the state machine until it rests. Returns when to do so again.
    fn decide(&mut self, offers: &[Offer]) -> io::Result<Option<Timestamp>> {
        loop {
            let (now, revision) = (roundel_rendezvous::now(), self.state.revision());
            self.count_losses(now);
            self.crew.follow(offers, &self.state, now)?;
            let wake_at = self.step(now);
            let give_up_at = self.enforce_limits(offers, now);
            if self.abort.is_some() && !self.state.stage().is_final() {
                // The next step fails the job, so no worker may be told to enter this membership.
                self.step(now);
            }
            self.crew.direct(
                &self.state,
                &MembershipKey::derive(self.secret.as_bytes(), "local", self.state.membership_id()),
            );
            if self.state.revision() == revision || self.state.stage().is_final() {
                return Ok([wake_at, give_up_at, self.crew.next_pardon(now)].into_iter().flatten().min());
            }
        }
    }

    fn count_losses(&mut self, now: Timestamp) {
        while let Some((host, cause)) = self.crew.take_loss(now) {
            let has_started = self.state.has_started();
            let loss = format!("{} {host}: {cause}.", if has_started { "lost" } else { "cannot start on" });
            if self.options.is_elastic() {
                say(format_args!("horovodrun: going on without {host}: {cause}."));
            } else if !has_started {
                self.abort = Some(Abort::CannotStart(loss.clone()));
            }
            self.last_loss = Some(loss);
        }
    }

    fn step(&mut self, now: Timestamp) -> Option<Timestamp> {
        let options = &self.options;
        let min_ranks = if self.state.has_started() { options.least() } else { options.at_start() };
        let inputs = Inputs {
            workers: &self.crew.workers(),
            size: Size {
                desired: DesiredWorkers::AllPresent,
                min_workers: options.is_elastic().then_some(1),
                min_ranks: Some(min_ranks.into()),
                max_workers: None,
            },
            restart_policy: RestartPolicy::Never,
            kept_work: Duration::ZERO,
            saved_step: None,
            stall: None,
            abort: self.abort.as_ref().map(|_| AbortCause::LauncherFailed),
            listening_since: Timestamp(0),
            now,
        };
        let step = machine::step(&self.state, &inputs);
        self.state = step.state;
        let has_failed = self.state.stage() == Stage::Failed { cause: FailureCause::NeverRestarted };
        for worker in &step.dropped {
            self.crew.give_up_on(worker);
        }
        for incident in step.incidents.into_iter().filter(Incident::is_failure) {
            match &incident.cause {
                Cause::JoinFailure(_) => self.excuse(&incident, now),
                Cause::ResetLoop(_) => self.last_failure = Some(incident),
                cause => {
                    if let Some(host) = self.crew.ban(&incident.worker, now).filter(|_| !has_failed) {
                        say(format_args!("horovodrun: going on without {host}, where a process {cause}."));
                    }
                    self.last_failure = Some(incident);
                }
            }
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
        let mut newcomers = self.state.members().iter().filter(|member| member.incarnation > 0);
        let is_admitting = newcomers
            .any(|member| workers.iter().any(|worker| worker.id == member.worker && !worker.holds_state()));
        self.state.membership_id().0.saturating_sub(1 + self.futile_resets + u32::from(is_admitting))
    }

    /// Returns when the job will have waited too long for processes.
    fn enforce_limits(&mut self, offers: &[Offer], now: Timestamp) -> Option<Timestamp> {
        let Options { elastic_timeout, reset_limit, .. } = *self.options;
        let is_waiting =
            self.state.is_below_minimum() || matches!(self.state.stage(), Stage::WaitingForWorkers { .. });
        if is_waiting && self.crew.has_banned_all(offers) {
            self.abort.get_or_insert(Abort::NoWorkers);
            return None;
        }
        // Other hosts take a moment to answer, and have a time limit of their own for that.
        let is_short =
            is_waiting && (self.state.has_started() || !self.crew.has_slots(self.options.at_start()));
        if is_short && self.short_since.is_none() {
            say(format_args!("horovodrun: too few slots. Waiting up to {elastic_timeout} s for more hosts."));
        }
        self.short_since = is_short.then(|| self.short_since.unwrap_or(now));
        let give_up_at = self.short_since.map(|since| since + Duration::from_secs(elastic_timeout.into()));
        if give_up_at.is_some_and(|due| due <= now) {
            self.abort.get_or_insert(Abort::ElasticTimeout(elastic_timeout.into()));
        } else if let Some(limit) = reset_limit.filter(|limit| self.resets() > *limit) {
            self.abort.get_or_insert(Abort::ResetLimit(limit));
        } else if self.crew.has_lost_a_supervisor() {
            self.abort.get_or_insert(Abort::NoWorkers);
        }
        give_up_at
    }
}
