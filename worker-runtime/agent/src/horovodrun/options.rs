//! The command line, in all of Horovod's spellings.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{ArgAction, ArgGroup, CommandFactory, FromArgMatches, Parser, value_parser};

use super::blacklist::Cooldown;
use super::hosts::MAX_SLOTS;
use super::variables;
use crate::program::Variables;

const VERSION: &str = concat!("0.28.1 (Roundel ", env!("CARGO_PKG_VERSION"), ")");
/// Horovod's long flags that have one dash, which clap cannot read, and their spellings with two.
const ONE_DASH_FLAGS: [(&str, &str); 4] = [
    ("-np", "--num-proc"),
    ("-cb", "--check-build"),
    ("-hostfile", "--hostfile"),
    ("-prefix-timestamp", "--prefix-output-with-timestamp"),
];
const ELASTIC_HEADING: &str = "Elastic jobs";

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
    #[arg(long, value_name = "COMMAND", group = "where", help_heading = ELASTIC_HEADING)]
    pub(super) host_discovery_script: Option<OsString>,
    /// The fewest processes that the job trains on (-np). This makes the job elastic
    #[arg(long, visible_alias = "min-num-proc", value_name = "N", value_parser = count(), help_heading = ELASTIC_HEADING)]
    min_np: Option<u16>,
    /// The most processes that the job trains on (no limit)
    #[arg(long, visible_alias = "max-num-proc", value_name = "N", value_parser = count(), help_heading = ELASTIC_HEADING)]
    max_np: Option<u16>,
    /// How long the job waits for enough processes
    #[arg(long, value_name = "SECONDS", env = "HOROVOD_ELASTIC_TIMEOUT", default_value_t = 600, help_heading = ELASTIC_HEADING)]
    pub(super) elastic_timeout: u32,
    /// Fail after more changes of membership than this
    #[arg(long, value_name = "N", help_heading = ELASTIC_HEADING)]
    pub(super) reset_limit: Option<u32>,
    /// Use a host again after it failed. The wait doubles from LOW to HIGH seconds
    #[arg(long, num_args = 2, value_names = ["LOW", "HIGH"], action = ArgAction::Set, help_heading = ELASTIC_HEADING)]
    #[arg(value_parser = value_parser!(u32).range(1..=3600))]
    blacklist_cooldown_range: Vec<u32>,
    /// `horovod.run` puts its function here, and finds the results.
    #[arg(long = "roundel-call", hide = true)]
    pub(super) call_folder: Option<PathBuf>,
    /// The training command, such as: python train.py
    #[arg(required_unless_present = "check_build", trailing_var_arg = true)]
    pub(super) command: Vec<OsString>,
    /// The variables that the other flags and the config file set.
    #[arg(skip)]
    pub(super) variables: Variables,
    /// Horovod skips the keys of a config file that it does not know, so they get only a warning.
    #[arg(skip)]
    pub(super) unknown_config_keys: Vec<String>,
}

fn count() -> impl clap::builder::TypedValueParser<Value = u16> {
    value_parser!(u16).range(1..=u16::MAX.into())
}

pub(super) fn invalid(problem: impl std::fmt::Display) -> clap::Error {
    clap::Error::raw(ErrorKind::ValueValidation, format!("{problem}\n"))
}

impl Options {
    /// Parses the arguments, the program's name first, and the config file that they name.
    pub(super) fn read(arguments: &[OsString]) -> Result<Self, clap::Error> {
        let parser = || Self::command().args(variables::flags());
        // The training command's own flags must keep their spelling, and only a first reading tells where
        // that command begins.
        let mut respelt: Vec<_> = arguments.iter().map(with_two_dashes).collect();
        let first_reading = Self::from_arg_matches(&parser().try_get_matches_from(&respelt)?)?;
        let command_start = arguments.len() - first_reading.command.len();
        respelt[command_start..].clone_from_slice(&arguments[command_start..]);
        let matches = parser().try_get_matches_from(respelt)?;
        let mut options = Self::from_arg_matches(&matches)?;
        if let Some(file) = &options.config_file {
            let config = variables::from_config_file(file).map_err(invalid)?;
            options.variables = config.variables;
            options.unknown_config_keys = config.unknown_keys;
        }
        // The flags' variables come last, so that they win.
        options.variables.extend(variables::from_flags(&matches).map_err(invalid)?);
        Ok(options)
    }

    pub(super) fn names_hosts(&self) -> bool {
        self.hosts.is_some() || self.hostfile.is_some() || self.host_discovery_script.is_some()
    }

    pub(super) fn is_elastic(&self) -> bool {
        self.min_np.is_some() || self.host_discovery_script.is_some()
    }

    pub(super) fn initial_processes(&self) -> u16 {
        self.num_proc.unwrap_or(1)
    }

    pub(super) fn min_processes(&self) -> u16 {
        self.min_np.unwrap_or(self.initial_processes())
    }

    pub(super) fn max_processes(&self) -> u16 {
        if self.is_elastic() { self.max_np.unwrap_or(u16::MAX) } else { self.initial_processes() }
    }

    /// How long a failed host is left out, if it is ever used again.
    pub(super) fn cooldown(&self) -> Option<Cooldown> {
        let seconds = |seconds: u32| Duration::from_secs(seconds.into());
        match self.blacklist_cooldown_range[..] {
            [min, max] if self.is_elastic() => Some(Cooldown { min: seconds(min), max: seconds(max) }),
            _ => None,
        }
    }

    /// The checks that matter only if this `horovodrun` starts the processes itself.
    pub(super) fn check(&self) -> Result<(), clap::Error> {
        if self.num_proc.is_none() {
            Err(invalid("say how many processes to start, with -np or --num-proc"))
        } else if self.min_processes() > self.initial_processes() {
            Err(invalid("--min-np must not be greater than -np"))
        } else if self.max_np.is_some_and(|max| max < self.initial_processes()) {
            Err(invalid("--max-np must not be less than -np"))
        } else if !self.blacklist_cooldown_range.is_sorted() {
            Err(invalid("--blacklist-cooldown-range takes the lower bound first"))
        } else {
            Ok(())
        }
    }
}

fn with_two_dashes(argument: &OsString) -> OsString {
    let respell = |(short, long): (&str, &str)| {
        let rest = argument.to_str()?.strip_prefix(short)?;
        let joint = if rest.starts_with(|first: char| first.is_ascii_digit()) { "=" } else { "" };
        Some(format!("{long}{joint}{rest}").into())
    };
    ONE_DASH_FLAGS.into_iter().find_map(respell).unwrap_or_else(|| argument.clone())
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
