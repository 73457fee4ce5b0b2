//! `horovodrun` in a `HorovodJob`, where an agent has started one process for each rank already.

use std::os::unix::process::CommandExt;
use std::process::Command;

use roundel_config::{Environment, InvalidVariable};
use roundel_membership::supervisor::CANNOT_START;
use roundel_rendezvous::local::TOKEN_VARIABLE;
use tracing::warn;

use super::options::Options;
use crate::command::print_to_stderr;

/// The job whose agent has started this process.
pub(super) struct EnclosingJob {
    rank: Option<usize>,
    size: usize,
    is_elastic: bool,
}

impl EnclosingJob {
    pub(super) fn find(environment: &Environment) -> Result<Option<Self>, InvalidVariable> {
        if environment.text("ROUNDEL_JOB_UID").is_none() || environment.text(TOKEN_VARIABLE).is_none() {
            return Ok(None);
        }
        let Some(size) = environment.count("HOROVOD_SIZE")? else { return Ok(None) };
        let rank = environment.count("HOROVOD_RANK")?;
        let is_elastic = environment.flag("HOROVOD_ELASTIC")?.unwrap_or(false);
        Ok(Some(Self { rank, size, is_elastic }))
    }

    /// Whether `horovodrun` has nothing left to start. The exception is a fixed-size job of one rank,
    /// which may use its pod as a plain machine and start several processes on it.
    pub(super) fn has_started_the_ranks(&self, options: &Options) -> bool {
        let wants_several_here = options.initial_processes() > 1 && !options.names_hosts();
        self.is_elastic || self.size > 1 || !wants_several_here
    }

    /// Replaces this process with the training command. Returns an exit code only if it cannot.
    pub(super) fn exec_command(&self, options: Options) -> u8 {
        if let Some(asked) = options.num_proc
            && usize::from(asked) != self.size
            && self.rank == Some(0)
        {
            warn!("-np {asked} is ignored. The job's replicas and slotsPerWorker make {}.", self.size);
        }
        let Options { command, variables, .. } = options;
        let error = Command::new(&command[0]).args(&command[1..]).envs(variables).exec();
        print_to_stderr(format_args!("horovodrun: cannot start {:?}: {error}", command[0]));
        CANNOT_START as u8
    }
}
