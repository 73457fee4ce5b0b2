//! `horovodrun`: workers on this machine, with the state machine beside them.

mod crew;
mod driver;
mod hosts;

use std::ffi::OsString;

use clap::{ArgAction, Parser, value_parser};

const MOST_PROCESSES: u16 = 256;
const VERSION: &str = concat!("0.28.1 (Roundel ", env!("CARGO_PKG_VERSION"), ")");

/// Run a Horovod training script as several processes on this machine.
#[derive(Parser)]
#[command(name = "horovodrun", version = VERSION, disable_version_flag = true, infer_long_args = true)]
#[command(override_usage = "horovodrun -np <N> <COMMAND>...\n       horovodrun --check-build")]
struct Options {
    /// How many processes to start, 1 to 256 (also -np). An elastic job waits for this many
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = count())]
    num_proc: u16,
    /// Workers and their slots, as localhost:2,127.0.0.1:2
    #[arg(short = 'H', long, conflicts_with = "host_discovery_script")]
    hosts: Option<String>,
    /// A command that prints host:slots or host on each line. It runs every second, and makes the job elastic
    #[arg(long, value_name = "COMMAND")]
    host_discovery_script: Option<OsString>,
    /// The slots of a host for which none are given
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count())]
    slots_per_host: u16,
    /// The fewest processes that the job trains on (-np). This makes the job elastic
    #[arg(long, visible_alias = "min-num-proc", value_name = "N", value_parser = count())]
    min_np: Option<u16>,
    /// The most processes that an elastic job trains on (256)
    #[arg(long, visible_alias = "max-num-proc", value_name = "N", value_parser = count())]
    max_np: Option<u16>,
    /// How long an elastic job waits for enough processes
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    elastic_timeout: u32,
    /// Fail after more changes of membership than this
    #[arg(long, value_name = "N")]
    reset_limit: Option<u32>,
    /// Use a host again after it failed. The wait doubles from LOW to HIGH seconds
    #[arg(long, num_args = 2, value_names = ["LOW", "HIGH"], value_parser = value_parser!(u32).range(1..=3600))]
    blacklist_cooldown_range: Vec<u32>,
    /// Print the version
    #[arg(short, long, action = ArgAction::Version)]
    version: (),
    /// The training command, such as: python train.py
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn count() -> impl clap::builder::TypedValueParser<Value = u16> {
    value_parser!(u16).range(1..=i64::from(MOST_PROCESSES))
}

impl Options {
    fn is_elastic(&self) -> bool {
        self.min_np.is_some() || self.host_discovery_script.is_some()
    }

    fn least(&self) -> u16 {
        self.min_np.unwrap_or(self.num_proc)
    }

    fn most(&self) -> u16 {
        if self.is_elastic() { self.max_np.unwrap_or(MOST_PROCESSES) } else { self.num_proc }
    }

    fn check(&self) -> Result<(), &'static str> {
        match self.blacklist_cooldown_range[..] {
            _ if self.least() > self.num_proc => Err("--min-np must not be greater than -np"),
            _ if self.max_np.is_some_and(|most| most < self.num_proc) => {
                Err("--max-np must not be less than -np")
            }
            [low, high] if low > high => Err("--blacklist-cooldown-range takes the lower bound first"),
            _ => Ok(()),
        }
    }
}

/// Runs `horovodrun` with these arguments, the program's name first, and returns its exit code.
pub fn horovodrun(arguments: Vec<OsString>) -> u8 {
    match parse(arguments) {
        Ok(options) => crate::run_main("horovodrun", driver::run(options)),
        Err(error) => crate::usage(&error),
    }
}

fn parse(arguments: Vec<OsString>) -> Result<Options, clap::Error> {
    // Horovod spells -np with one dash. Only a first reading tells which are the command's own.
    let mut respelt: Vec<_> = arguments.iter().map(with_two_dashes).collect();
    let command_length = Options::try_parse_from(&respelt)?.command.len();
    let command_start = arguments.len() - command_length;
    respelt[command_start..].clone_from_slice(&arguments[command_start..]);
    let options = Options::try_parse_from(respelt)?;
    let conflict =
        |problem| clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, format!("{problem}\n"));
    options.check().map_err(conflict).map(|()| options)
}

fn with_two_dashes(argument: &OsString) -> OsString {
    let rest = argument.to_str().and_then(|flag| flag.strip_prefix("-np"));
    rest.map_or_else(|| argument.clone(), |rest| format!("--num-proc{rest}").into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_the_count_works_and_the_command_keeps_its_flags() {
        for count in
            ["-np 3", "-np=3", "--num-proc 3", "--num=3", "--min-np 2 -np 3", "-H localhost:3 -np 3 --"]
        {
            let line = format!("horovodrun {count} python train.py -np 5 -v");
            let options = parse(line.split(' ').map(OsString::from).collect()).unwrap();
            assert_eq!(
                (options.num_proc, options.command.join(" ".as_ref())),
                (3, "python train.py -np 5 -v".into())
            );
        }
    }
}
