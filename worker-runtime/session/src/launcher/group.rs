//! Which of a launcher's processes make up the job, and by which means they find each other.

use std::collections::HashSet;

use roundel_checkpoint::InterruptCheck;
use roundel_config::Environment;
use roundel_rendezvous::bootstrap::{Bootstrapped, Participant};

use super::address_exchange::{AddressExchange, OpenStore};
use super::detect::{Launch, Launcher, start_timeout};
use super::mpi;
use crate::agent::RankSource;
use crate::{Error, Result};

/// The processes that make up a job: the `comm` of `hvd.init`.
pub enum Group {
    /// These of the launcher's ranks, in this order. With none named, all take part.
    Ranks(Vec<i64>),
    /// Those of a communicator of the script's.
    Communicator(Communicator),
}

/// A communicator of an MPI that the script has started.
pub struct Communicator {
    /// This process's rank in it.
    pub rank: usize,
    /// Each member's rank in `COMM_WORLD`.
    pub world_ranks: Vec<usize>,
    /// Whether threads may call that MPI at once.
    pub multithreaded: bool,
    /// Gives every member the message of the first.
    pub broadcast: Box<dyn Fn(String) -> Result<String> + Send>,
}

/// How this process comes by its rank, and which of the launcher's ranks take part. That list is empty if all do.
pub(crate) fn find_ranks(
    group: Group,
    environment: &Environment,
    open_store: OpenStore<'_>,
    interrupt: InterruptCheck,
) -> Result<(RankSource, Vec<usize>)> {
    let launch = Launch::detect(environment)?;
    if launch.launcher == Launcher::None
        && let Some(tasks @ 2..) = environment.count("SLURM_NTASKS")?
    {
        tracing::warn!(
            "rank 0 runs alone, in a Slurm job of {tasks} tasks. To use them all, start it with srun."
        );
    }
    match group {
        Group::Communicator(communicator) => {
            let bootstrapped = bootstrap_communicator(&communicator, &launch, environment, interrupt)?;
            Ok((RankSource::Bootstrap(bootstrapped), communicator.world_ranks))
        }
        Group::Ranks(named) => {
            // MPI starts on all ranks together, so it comes before an error that only some would raise.
            if let Some(abi) = launch.mpi_abi()
                && (launch.size > 1 || mpi::is_installed(&launch))
            {
                mpi::start(abi, &launch, environment, start_timeout(environment)?)?;
            }
            let ranks = validate(&named, &launch, environment)?;
            Ok((rank_source(&ranks, &launch, environment, open_store, interrupt)?, ranks))
        }
    }
}

fn bootstrap_communicator(
    Communicator { rank, world_ranks, multithreaded, broadcast }: &Communicator,
    launch: &Launch,
    environment: &Environment,
    interrupt: InterruptCheck,
) -> Result<Bootstrapped> {
    mpi::adopt(launch, *multithreaded);
    let size = world_ranks.len();
    // A launcher that is not known has no say on where the ranks are.
    let one_machine = size == 1 || (launch.one_machine && launch.size > 1);
    let participant = Participant { rank: *rank, size, one_machine, interrupted: interrupt.0 };
    let timeout = start_timeout(environment)?;
    AddressExchange { participant, members: world_ranks, environment, timeout }
        .by_broadcast(|message| mpi::with_watchdog(launch.rank, timeout, || broadcast(message)))
}

fn rank_source(
    ranks: &[usize],
    launch: &Launch,
    environment: &Environment,
    open_store: OpenStore<'_>,
    interrupt: InterruptCheck,
) -> Result<RankSource> {
    let members = if ranks.is_empty() { (0..launch.size).collect() } else { ranks.to_vec() };
    let participant = Participant {
        rank: members.iter().take_while(|rank| **rank != launch.rank).count(),
        size: members.len(),
        one_machine: launch.one_machine || members.len() == 1,
        interrupted: interrupt.0,
    };
    let exchange =
        AddressExchange { participant, members: &members, environment, timeout: start_timeout(environment)? };
    let bootstrapped = match launch.launcher {
        Launcher::None | Launcher::Agent => return Ok(RankSource::Agent(ranks.to_vec())),
        _ if members.len() == 1 => exchange.by_broadcast(Ok),
        Launcher::Mpirun(abi) => exchange.by_broadcast(|message| {
            mpi::with_watchdog(launch.rank, exchange.timeout, || mpi::broadcast(abi, &members, message))
        }),
        Launcher::Torchrun => match environment.flag("TORCHELASTIC_USE_AGENT_STORE")? {
            Some(true) => exchange.by_store(open_store),
            _ => exchange.by_master_address(),
        },
        Launcher::Srun => exchange.by_slurm_step(),
    };
    bootstrapped.map(RankSource::Bootstrap)
}

/// Gives an empty list if `named` stands for all ranks in their own order.
fn validate(named: &[i64], launch: &Launch, environment: &Environment) -> Result<Vec<usize>> {
    let all = 0..launch.size as i64;
    if named.is_empty() || named.iter().copied().eq(all.clone()) {
        return Ok(Vec::new());
    }
    let distinct: HashSet<_> = named.iter().filter(|rank| all.contains(rank)).collect();
    let problem = if distinct.len() < named.len() {
        format!("comm must name distinct ranks from 0 to {}, not {named:?}.", all.end - 1)
    } else if !named.contains(&(launch.rank as i64)) {
        format!("Rank {} is not in comm={named:?}. Give each rank a list that holds it.", launch.rank)
    } else if launch.launcher == Launcher::Agent && environment.flag("HOROVOD_ELASTIC")? == Some(true) {
        "An elastic job takes no comm, because its ranks change.".into()
    } else {
        return Ok(named.iter().map(|rank| *rank as usize).collect());
    };
    Err(Error::InvalidLaunch(problem))
}
