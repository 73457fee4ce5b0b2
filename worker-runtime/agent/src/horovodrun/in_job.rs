//! `horovodrun` in a `HorovodJob`, where an agent has started one process for each rank already.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

use roundel_rendezvous::local::TOKEN_VARIABLE;

use super::options::Options;
use super::variables;
use crate::output::say;
use crate::process::CANNOT_START;

fn job_size() -> Option<u16> {
    env::var_os("ROUNDEL_JOB_UID").and(env::var_os(TOKEN_VARIABLE))?;
    env::var("HOROVOD_SIZE").ok()?.parse().ok()
}

/// A job of one rank may use its pod as a plain machine, and start more processes on it.
pub(super) fn is_superfluous(options: &Options) -> Result<bool, String> {
    let Some(size) = job_size().filter(|_| options.call_folder.is_none()) else { return Ok(false) };
    let wants_more_here = options.at_start() > 1 && !options.names_hosts();
    Ok(variables::flag("HOROVOD_ELASTIC")? || size > 1 || !wants_more_here)
}

/// Returns only if the command cannot start.
pub(super) fn become_the_command(options: Options) -> u8 {
    if let Some((asked, size)) = options.num_proc.zip(job_size()).filter(|(asked, size)| asked != size)
        && env::var("HOROVOD_RANK").is_ok_and(|rank| rank == "0")
    {
        say(format_args!(
            "horovodrun: -np {asked} is ignored. The job's replicas and slotsPerWorker make {size}."
        ));
    }
    let error = Command::new(&options.command[0]).args(&options.command[1..]).envs(options.variables).exec();
    say(format_args!("horovodrun: cannot start {:?}: {error}", options.command[0]));
    CANNOT_START as u8
}
