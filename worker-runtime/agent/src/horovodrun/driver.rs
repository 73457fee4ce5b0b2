//! Runs the state machine for the launcher's workers, as the operator does for pods.

use std::io;
use std::time::Duration;

use roundel_rendezvous::membership::{self, Incident, Ledger, Presence, Situation, Stage, Weight};
use roundel_rendezvous::{EpochKey, Moment, local};
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use super::Options;
use super::crew::Crew;
use super::hosts::{self, Offer};
use crate::output::say;
use crate::supervisor::{Ending, Program};

const DISCOVERY_INTERVAL: Duration = Duration::from_secs(1);
const RUN_ID_VARIABLE: &str = "ROUNDEL_RUN_ID";

struct Driver {
    options: Options,
    crew: Crew,
    ledger: Ledger,
    secret: String,
    /// Since when the job has had too few processes.
    short_since: Option<Moment>,
    last_failure: Option<Incident>,
    /// Why the job has failed, if no process is to blame.
    verdict: Option<String>,
}

pub(super) async fn run(options: Options) -> io::Result<u8> {
    let mut offers = offers(&options).await.map_err(io::Error::other)?;
    let run_id = std::env::var_os(RUN_ID_VARIABLE).filter(|id| !id.is_empty());
    let program = Program {
        command: options.command.clone(),
        environment: vec![(
            RUN_ID_VARIABLE,
            run_id.unwrap_or(format!("local.{}", &local::secret()?[..8]).into()),
        )],
        tag_output: true,
        announce_starts: false,
    };
    let mut driver = Driver {
        crew: Crew::new(
            program,
            options.most(),
            options.hosts.is_some() || options.host_discovery_script.is_some(),
        ),
        ledger: Ledger::default(),
        secret: local::secret()?,
        short_since: None,
        last_failure: None,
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
            () = tokio::time::sleep(Moment::now().until(wake_at.unwrap_or_default())), if wake_at.is_some() => {}
        }
    };
    driver.crew.disband().await?;
    match (signalled, driver.verdict, driver.last_failure) {
        (Some(signal), ..) => Ok(Ending::Signalled(signal).exit_code()),
        _ if driver.ledger.stage == Stage::Complete => Ok(0),
        (None, None, Some(Incident { rank, cause, .. })) => {
            let who = rank.map_or_else(|| "A new process".into(), |rank| format!("Rank {rank}"));
            say(format_args!(
                "Horovod detected that one or more processes exited with non-zero status. {who} failed first: it {cause}."
            ));
            Ok(1)
        }
        (None, verdict, _) => Err(io::Error::other(verdict.unwrap_or_else(|| "the job has failed".into()))),
    }
}

/// The hosts on offer, now and whenever they change.
async fn offers(options: &Options) -> Result<watch::Receiver<Vec<Offer>>, String> {
    let Options { num_proc, slots_per_host, .. } = *options;
    let Some(script) = options.host_discovery_script.clone() else {
        let list = options.hosts.clone().unwrap_or_else(|| format!("localhost:{num_proc}"));
        let offers =
            hosts::parse(list.split(','), slots_per_host).map_err(|problem| format!("-H: {problem}"))?;
        let slots: usize = offers.iter().map(|offer| usize::from(offer.slots)).sum();
        if slots < num_proc.into() {
            return Err(format!(
                "Requested more processes ({num_proc}) than the hosts have slots ({slots})."
            ));
        }
        return Ok(watch::channel(offers).1);
    };
    let (sender, receiver) = watch::channel(hosts::discover(&script, slots_per_host).await?);
    tokio::spawn(async move {
        let mut last_problem = None;
        loop {
            tokio::time::sleep(DISCOVERY_INTERVAL).await;
            let found = hosts::discover(&script, slots_per_host).await;
            let problem = found.map(|offers| sender.send_replace(offers)).err();
            if let Some(new) = problem.as_ref().filter(|_| problem != last_problem) {
                say(format_args!("horovodrun: {new}. Going on with the last hosts."));
            }
            last_problem = problem;
        }
    });
    Ok(receiver)
}

impl Driver {
    /// Steps the state machine until it rests. Returns when to do so again.
    fn decide(&mut self, offers: &[Offer]) -> io::Result<Option<Moment>> {
        loop {
            let (now, revision) = (Moment::now(), self.ledger.revision);
            self.crew.follow(offers, &self.ledger, now)?;
            let wake_at = self.step(now);
            let give_up_at = self.enforce_limits(now);
            self.crew
                .direct(&self.ledger, &EpochKey::derive(self.secret.as_bytes(), "local", self.ledger.epoch));
            if self.ledger.revision == revision || self.ledger.stage.is_final() {
                return Ok([wake_at, give_up_at, self.crew.next_pardon(now)].into_iter().flatten().min());
            }
        }
    }

    fn step(&mut self, now: Moment) -> Option<Moment> {
        let (options, ledger, workers) = (&self.options, &self.ledger, self.crew.workers());
        let present = workers.iter().filter(|worker| worker.presence == Presence::Present).count();
        // A new host must not restart a script that has yet to reach `elastic.run`.
        let is_loading = ledger.is_elastic() && !ledger.elastic.active;
        let situation = Situation {
            workers: &workers,
            wanted: if is_loading { ledger.elastic.wanted_at_start } else { present.max(1) },
            least: options.is_elastic().then_some(1),
            least_ranks: if ledger.attempt.0 == 0 { options.num_proc } else { options.least() }.into(),
            most: usize::MAX,
            backoff_limit: 0,
            weigh: &|_| Weight::Free,
            listening_since: Moment(0),
            now,
        };
        let step = membership::step(ledger, &situation);
        // With nobody left to hand the state on, the job ends instead of starting again.
        let has_failed = matches!(ledger.stage, Stage::Stopping { planned: false, .. })
            && step.ledger.stage != ledger.stage;
        self.ledger = step.ledger;
        for incident in step.incidents.into_iter().filter(Incident::is_failure) {
            let cooldown = &self.options.blacklist_cooldown_range;
            if let Some(host) = self.crew.ban(&incident.worker, cooldown, now).filter(|_| !has_failed) {
                say(format_args!("horovodrun: going on without {host}, where a process {}.", incident.cause));
            }
            self.last_failure = Some(incident);
        }
        if has_failed {
            self.fail(None);
        }
        step.wake_at
    }

    /// Returns when the job will have waited too long for processes.
    fn enforce_limits(&mut self, now: Moment) -> Option<Moment> {
        let Options { elastic_timeout, reset_limit, .. } = self.options;
        let is_short = self.ledger.elastic.held || matches!(self.ledger.stage, Stage::Gathering { .. });
        if is_short && self.short_since.is_none() {
            say(format_args!("horovodrun: too few slots. Waiting up to {elastic_timeout} s for more hosts."));
        }
        self.short_since = is_short.then(|| self.short_since.unwrap_or(now));
        let give_up_at = self.short_since.map(|since| since + Duration::from_secs(elastic_timeout.into()));
        if give_up_at.is_some_and(|due| due <= now) {
            self.fail(Some(format!("too few slots for {elastic_timeout} s, which is the --elastic-timeout")));
        } else if let Some(limit) = reset_limit.filter(|limit| self.ledger.epoch.0.saturating_sub(1) > *limit)
        {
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
