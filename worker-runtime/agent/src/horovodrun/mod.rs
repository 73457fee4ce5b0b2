//! `horovodrun`: one worker on this machine, with the state machine beside it.

use std::convert::Infallible;
use std::ffi::OsString;
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use clap::{ArgAction, Parser};
use roundel_rendezvous::membership::{self, Cause, Incident, Ledger, Presence, Situation, Weight, Worker};
use roundel_rendezvous::{EpochKey, Heard, Moment, Uplink, WorkerId, local};

use crate::output::say;
use crate::supervisor::{Ending, Program, Supervisor, Termination};

const VERSION: &str = concat!("0.28.1 (Roundel ", env!("CARGO_PKG_VERSION"), ")");

/// Run a Horovod training script as several processes on this machine.
#[derive(Parser)]
#[command(name = "horovodrun", version = VERSION, disable_version_flag = true, infer_long_args = true)]
#[command(override_usage = "horovodrun -np <N> <COMMAND>...")]
struct Options {
    /// How many processes to start, 1 to 256 (also -np)
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(u16).range(1..=256))]
    num_proc: u16,
    /// Print the version
    #[arg(short, long, action = ArgAction::Version)]
    version: (),
    /// The training command, such as: python train.py
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Runs `horovodrun` with these arguments, the program's name first, and returns its exit code.
pub fn horovodrun(arguments: Vec<OsString>) -> u8 {
    match Options::try_parse_from(with_two_dashes(arguments)) {
        Ok(options) => crate::run_main("horovodrun", run(options)),
        Err(error) => crate::usage(&error),
    }
}

/// Horovod spells this long flag with one dash. The command's own arguments are left alone.
fn with_two_dashes(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let flags =
        arguments.iter_mut().skip(1).take_while(|argument| argument.as_encoded_bytes().starts_with(b"-"));
    for flag in flags {
        if let Some(rest) = flag.to_str().and_then(|flag| flag.strip_prefix("-np")) {
            *flag = format!("--num-proc{rest}").into();
        }
    }
    arguments
}

async fn run(options: Options) -> io::Result<u8> {
    let program = Program {
        command: options.command,
        environment: Vec::new(),
        tag_output: true,
        announce_starts: false,
    };
    let (supervisor, uplink) =
        Supervisor::new(program, Ipv4Addr::LOCALHOST.into(), options.num_proc, Termination::Prompt)?;
    let secret = local::secret()?;
    let mut incident = None;
    let ending = tokio::select! {
        ending = supervisor.run() => ending?,
        never = host(uplink, &secret, &mut incident) => match never {},
    };
    match (ending, incident) {
        (Ending::Failed(_), Some(Incident { rank: Some(rank), cause: cause @ Cause::Failure(_), .. })) => {
            say(format_args!(
                "Horovod detected that one or more processes exited with non-zero status. Rank {rank} failed first: it {cause}."
            ));
            Ok(1)
        }
        (ending, _) => Ok(ending.exit_code()),
    }
}

async fn host(mut uplink: Uplink, secret: &str, incident: &mut Option<Incident>) -> Infallible {
    let id = WorkerId("localhost".into());
    let mut ledger = Ledger::default();
    loop {
        let heard =
            Some(Heard { report: Arc::new(uplink.reports.borrow_and_update().clone()), connected: true });
        let workers = [Worker { id: id.clone(), presence: Presence::Present, heard }];
        // The only agent is in this process and always answers, so no deadline needs a clock.
        let now = Moment(0);
        let step = membership::step(
            &ledger,
            &Situation {
                workers: &workers,
                wanted: 1,
                least: None,
                most: 1,
                backoff_limit: 0,
                weigh: &|_| Weight::Fatal,
                listening_since: now,
                now,
            },
        );
        *incident = incident.take().or(step.incidents.into_iter().next());
        if step.ledger != ledger {
            ledger = step.ledger;
            uplink.direct(ledger.directive(&id, &EpochKey::derive(secret.as_bytes(), "local", ledger.epoch)));
        } else if uplink.reports.changed().await.is_err() {
            return std::future::pending().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_the_count_works_and_the_command_keeps_its_flags() {
        for count in ["-np 3", "-np=3", "--num-proc 3", "--num=3"] {
            let line = format!("horovodrun {count} python train.py -np 5 -v");
            let options =
                Options::try_parse_from(with_two_dashes(line.split(' ').map(OsString::from).collect()))
                    .unwrap();
            assert_eq!(
                (options.num_proc, options.command.join(" ".as_ref())),
                (3, "python train.py -np 5 -v".into())
            );
        }
    }
}
