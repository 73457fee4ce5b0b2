//! The command line, in all of Horovod's spellings.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{ArgAction, ArgGroup, CommandFactory, FromArgMatches, Parser, value_parser};

use super::hosts::MAX_SLOTS;
use super::variables;
use crate::program::Variables;

const VERSION: &str = concat!("0.28.1 (Roundel ", env!("CARGO_PKG_VERSION"), ")");
const ONE_DASH: [(&str, &str); 4] = [
    ("-np", "--num-proc"),
    ("-cb", "--check-build"),
    ("-hostfile", "--hostfile"),
    ("-prefix-timestamp", "--prefix-output-with-timestamp"),
];
const ELASTIC: &str = "Elastic jobs";

/// Run a Horovod training script as several processes, on this machine or on others through ssh.
#[derive(Parser)]
#[command(name = "horovodrun", version = VERSION, disable_version_flag = true, infer_long_args = true)]
#[command(args_override_self = true, group = ArgGroup::new("where"))]
#[command(override_usage = "horovodrun -np <N> [OPTIONS] <COMMAND>...\n       horovodrun --check-build")]
pub(super) struct Options {
    /// How many processes to start (also -np). An elastic job waits for this many
    #[arg(long, alias = "num", value_name = "N", allow_negative_numbers = true, value_parser = count())]
    pub(super) num_proc: Option<u16>,
    /// Hosts and their slots, as gpu1:4,gpu2:4. The default is this machine
    #[arg(short = 'H', long, group = "where")]
    pub(super) hosts: Option<String>,
    /// A file with `host slots=N` on each line (also -hostfile)
    #[arg(long, value_name = "FILE", group = "where")]
    pub(super) hostfile: Option<PathBuf>,
    /// The slots of a host for which none are given
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=MAX_SLOTS.into()))]
    pub(super) slots_per_host: u16,
    /// The port of the other hosts' sshd
    #[arg(short = 'p', long, value_name = "PORT", value_parser = count())]
    pub(super) ssh_port: Option<u16>,
    /// The private key for ssh
    #[arg(short = 'i', long, value_name = "FILE")]
    pub(super) ssh_identity_file: Option<PathBuf>,
    /// How long another host may take to answer
    #[arg(long, value_name = "SECONDS", env = "HOROVOD_START_TIMEOUT", default_value_t = 30)]
    pub(super) start_timeout: u32,
    /// The interfaces on which ranks reach each other, as ib0,eth0. Each host takes the first that it has
    #[arg(long, visible_alias = "network-interface", value_name = "NAMES")]
    pub(super) network_interfaces: Vec<String>,
    /// Also write each rank's output to FOLDER/rank.N/stdout and stderr
    #[arg(long, value_name = "FOLDER")]
    pub(super) output_filename: Option<PathBuf>,
    /// Put the time before each line of output (also -prefix-timestamp)
    #[arg(long)]
    pub(super) prefix_output_with_timestamp: bool,
    /// A YAML file with settings. Flags win over it
    #[arg(long, value_name = "FILE")]
    config_file: Option<PathBuf>,
    /// Say what is started, and where
    #[arg(long)]
    pub(super) verbose: bool,
    /// Say which frameworks and libraries this machine has (also -cb)
    #[arg(long)]
    pub(super) check_build: bool,
    /// Print the version
    #[arg(short, long, action = ArgAction::Version)]
    version: (),
    /// A command that prints host:slots or host on each line. It runs every second, and makes the job elastic
    #[arg(long, value_name = "COMMAND", group = "where", help_heading = ELASTIC)]
    pub(super) host_discovery_script: Option<OsString>,
    /// The fewest processes that the job trains on (-np). This makes the job elastic
    #[arg(long, visible_alias = "min-num-proc", value_name = "N", value_parser = count(), help_heading = ELASTIC)]
    min_np: Option<u16>,
    /// The most processes that the job trains on (no limit)
    #[arg(long, visible_alias = "max-num-proc", value_name = "N", value_parser = count(), help_heading = ELASTIC)]
    max_np: Option<u16>,
    /// How long the job waits for enough processes
    #[arg(long, value_name = "SECONDS", env = "HOROVOD_ELASTIC_TIMEOUT", default_value_t = 600, help_heading = ELASTIC)]
    pub(super) elastic_timeout: u32,
    /// Fail after more changes of membership than this
    #[arg(long, value_name = "N", help_heading = ELASTIC)]
    pub(super) reset_limit: Option<u32>,
    /// Use a host again after it failed. The wait doubles from LOW to HIGH seconds
    #[arg(long, num_args = 2, value_names = ["LOW", "HIGH"], action = ArgAction::Set, help_heading = ELASTIC)]
    #[arg(value_parser = value_parser!(u32).range(1..=3600))]
    pub(super) blacklist_cooldown_range: Vec<u32>,
    /// `horovod.run` puts its function here, and finds the results.
    #[arg(long = "roundel-call", hide = true)]
    pub(super) call_folder: Option<PathBuf>,
    /// The training command, such as: python train.py
    #[arg(required_unless_present = "check_build", trailing_var_arg = true)]
    pub(super) command: Vec<OsString>,
    /// What the other flags and the config file set.
    #[arg(skip)]
    pub(super) variables: Variables,
}

fn count() -> impl clap::builder::TypedValueParser<Value = u16> {
    value_parser!(u16).range(1..=u16::MAX.into())
}

pub(super) fn invalid(problem: impl std::fmt::Display) -> clap::Error {
    clap::Error::raw(ErrorKind::ValueValidation, format!("{problem}\n"))
}

impl Options {
    /// The program's name comes first.
    pub(super) fn read(arguments: &[OsString]) -> Result<Self, clap::Error> {
        let parser = || Self::command().args(variables::flags());
        // Some long flags have one dash. Only a first reading tells which are the command's own.
        let mut respelt: Vec<_> = arguments.iter().map(with_two_dashes).collect();
        let first_reading = Self::from_arg_matches(&parser().try_get_matches_from(&respelt)?)?;
        let command_start = arguments.len() - first_reading.command.len();
        respelt[command_start..].clone_from_slice(&arguments[command_start..]);
        let matches = parser().try_get_matches_from(respelt)?;
        let mut options = Self::from_arg_matches(&matches)?;
        options.variables = variables::read(&matches, options.config_file.as_deref()).map_err(invalid)?;
        Ok(options)
    }

    pub(super) fn names_hosts(&self) -> bool {
        self.hosts.is_some() || self.hostfile.is_some() || self.host_discovery_script.is_some()
    }

    pub(super) fn is_elastic(&self) -> bool {
        self.min_np.is_some() || self.host_discovery_script.is_some()
    }

    pub(super) fn at_start(&self) -> u16 {
        self.num_proc.unwrap_or(1)
    }

    pub(super) fn least(&self) -> u16 {
        self.min_np.unwrap_or(self.at_start())
    }

    pub(super) fn most(&self) -> u16 {
        if self.is_elastic() { self.max_np.unwrap_or(u16::MAX) } else { self.at_start() }
    }

    /// What matters only if this `horovodrun` starts the processes.
    pub(super) fn check(&self) -> Result<(), &'static str> {
        match self.blacklist_cooldown_range[..] {
            _ if self.num_proc.is_none() => Err("say how many processes to start, with -np or --num-proc"),
            _ if self.least() > self.at_start() => Err("--min-np must not be greater than -np"),
            _ if self.max_np.is_some_and(|most| most < self.at_start()) => {
                Err("--max-np must not be less than -np")
            }
            [low, high] if low > high => Err("--blacklist-cooldown-range takes the lower bound first"),
            _ => Ok(()),
        }
    }
}

fn with_two_dashes(argument: &OsString) -> OsString {
    let respell = |(short, long): (&str, &str)| {
        let rest = argument.to_str()?.strip_prefix(short)?;
        let joint = if rest.starts_with(|first: char| first.is_ascii_digit()) { "=" } else { "" };
        Some(format!("{long}{joint}{rest}").into())
    };
    ONE_DASH.into_iter().find_map(respell).unwrap_or_else(|| argument.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_the_count_works_and_the_command_keeps_its_flags() {
        for count in [
            "-np 3",
            "-np=3",
            "-np3",
            "--num-proc 3",
            "--num=3",
            "--min-np 2 -np 3",
            "-H localhost:3 -np 3 --",
        ] {
            let line = format!("horovodrun {count} python train.py -np 5 -v");
            let options = Options::read(&line.split(' ').map(OsString::from).collect::<Vec<_>>()).unwrap();
            assert_eq!(
                (options.num_proc, options.command.join(" ".as_ref())),
                (Some(3), "python train.py -np 5 -v".into())
            );
        }
    }
}
