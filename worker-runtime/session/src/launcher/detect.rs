//! Which launcher has started this process, by the variables that it set.

use std::time::Duration;

use roundel_config::Environment;
use roundel_mpi::Abi;
use roundel_rendezvous::local::TOKEN_VARIABLE;

use crate::{Error, Result};

/// Slurm numbers the batch script, and the shell of salloc, as steps from here up.
const MIN_SPECIAL_SLURM_STEP: usize = 0xFFFF_FFF0;
const DEFAULT_START_TIMEOUT_SECONDS: usize = 1800;
const MAX_START_TIMEOUT_SECONDS: usize = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Launcher {
    /// No launcher, so the process is rank 0 of 1.
    None,
    /// `horovodrun` or a `HorovodJob`.
    Agent,
    Mpirun(Abi),
    /// `torchrun`, or anything that sets its variables.
    Torchrun,
    Srun,
}

/// What a process's launcher has told it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    pub(super) launcher: Launcher,
    pub(super) rank: usize,
    /// How many processes the launcher has started.
    pub size: usize,
    /// Whether the launcher says that all are on this machine.
    pub(super) one_machine: bool,
}

impl Launch {
    /// Launchers nest, as torchrun or mpirun within srun. The innermost one counts.
    pub fn detect(environment: &Environment) -> Result<Self> {
        let has = |name| environment.text(name).is_some();
        let read = |launcher, names| Self::read(environment, launcher, names);
        let torchrun = || read(Launcher::Torchrun, ["RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"]);
        let is_in_step = has("SLURM_STEP_NUM_TASKS") && slurm_step(environment)? < MIN_SPECIAL_SLURM_STEP;
        // An agent that protects trainers sets torchrun's id too, to that of its own run.
        let is_agents_id = has(TOKEN_VARIABLE)
            && environment.text("TORCHELASTIC_RUN_ID") == environment.text("ROUNDEL_RUN_ID");
        if has("TORCHELASTIC_RUN_ID") && !is_agents_id {
            torchrun()
        } else if has(TOKEN_VARIABLE) {
            Ok(Self {
                launcher: Launcher::Agent,
                rank: environment.count("HOROVOD_RANK")?.unwrap_or(0),
                size: environment.count("HOROVOD_SIZE")?.unwrap_or(1),
                one_machine: false,
            })
        } else if has("OMPI_COMM_WORLD_SIZE") {
            let names = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"];
            read(Launcher::Mpirun(Abi::OpenMpi), names)
        } else if has("MV2_COMM_WORLD_SIZE") {
            let names = ["MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"];
            read(Launcher::Mpirun(Abi::Mpich), names)
        } else if has("PMI_SIZE") && (has("MPI_LOCALNRANKS") || !is_in_step) {
            // srun may set PMI's variables too, with no MPI installed. Only mpirun adds the local ones.
            read(Launcher::Mpirun(Abi::Mpich), ["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"])
        } else if has("WORLD_SIZE") && ((has("RANK") && has("MASTER_ADDR")) || !is_in_step) {
            torchrun()
        } else if is_in_step {
            read(Launcher::Srun, ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"])
        } else if environment.count("HOROVOD_SIZE")?.is_some_and(|size| size > 1) {
            Err(Error::InvalidLaunch(
                "HOROVOD_SIZE is set, but not by Roundel's horovodrun, so each process would train alone. Start the \
                 script with horovodrun, mpirun, srun or torchrun."
                    .into(),
            ))
        } else {
            Ok(Self { launcher: Launcher::None, rank: 0, size: 1, one_machine: true })
        }
    }

    fn read(environment: &Environment, launcher: Launcher, names: [&str; 3]) -> Result<Self> {
        let [rank_name, size_name, local_size_name] = names;
        let size = environment.count(size_name)?.ok_or_else(|| missing(size_name))?;
        let rank = match environment.count(rank_name)? {
            None if size > 1 => {
                return Err(Error::InvalidLaunch(format!(
                    "{size_name} says that the job has {size} ranks, but {rank_name} is not set."
                )));
            }
            rank => rank.unwrap_or(0),
        };
        if rank >= size {
            return Err(Error::InvalidLaunch(format!(
                "{rank_name} is {rank}, but {size_name} is only {size}."
            )));
        }
        let one_machine = size == 1 || environment.text(local_size_name) == Some(size.to_string());
        Ok(Self { launcher, rank, size, one_machine })
    }

    /// The family of MPI libraries that goes with the launcher, if that is an `mpirun`.
    pub fn mpi_abi(&self) -> Option<Abi> {
        if let Launcher::Mpirun(abi) = self.launcher { Some(abi) } else { None }
    }
}

/// How long `init` waits for the other ranks.
pub(super) fn start_timeout(environment: &Environment) -> Result<Duration> {
    let seconds = environment.count("HOROVOD_START_TIMEOUT")?.unwrap_or(DEFAULT_START_TIMEOUT_SECONDS);
    Ok(Duration::from_secs(seconds.min(MAX_START_TIMEOUT_SECONDS) as u64))
}

pub(super) fn slurm_step(environment: &Environment) -> Result<usize> {
    Ok(environment.count("SLURM_STEP_ID")?.unwrap_or(0))
}

pub(super) fn missing(variable: &str) -> Error {
    Error::InvalidLaunch(format!("{variable} is not set, so the ranks cannot find each other."))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(variables: &str) -> Result<Launch> {
        Launch::detect(&variables.split(' ').filter_map(|pair| pair.split_once('=')).collect())
    }

    #[test]
    fn the_innermost_launcher_counts() {
        let step = "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 PMI_SIZE=2 PMI_RANK=1";
        for (variables, launcher) in [
            (step.into(), Launcher::Srun),
            (format!("{step} MPI_LOCALNRANKS=2"), Launcher::Mpirun(Abi::Mpich)),
            (format!("{step} WORLD_SIZE=8"), Launcher::Srun),
            (format!("{step} WORLD_SIZE=8 RANK=5 MASTER_ADDR=localhost"), Launcher::Torchrun),
            ("SLURM_STEP_NUM_TASKS=2 SLURM_STEP_ID=4294967290".into(), Launcher::None),
        ] {
            assert_eq!(detect(&variables).unwrap().launcher, launcher, "{variables}");
        }
    }

    #[test]
    fn variables_that_would_leave_a_rank_alone_are_refused() {
        for variables in ["WORLD_SIZE=2", "WORLD_SIZE=2 RANK=2", "HOROVOD_SIZE=2"] {
            assert!(matches!(detect(variables), Err(Error::InvalidLaunch(_))), "{variables}");
        }
    }
}
