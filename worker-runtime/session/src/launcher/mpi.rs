//! This process's use of MPI: the launcher's library, or the one that mpi4py has loaded.

use std::sync::OnceLock;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use roundel_config::Environment;
use roundel_mpi::{Abi, Mpi};

use super::detect::Launch;
use crate::{Error, Result};

const REMINDER_INTERVAL: Duration = Duration::from_secs(60);

/// MPI can start only once in a process, so this is a static.
static STARTED: OnceLock<Started> = OnceLock::new();

struct Started {
    /// A forked child must leave its parent's MPI alone.
    process: u32,
    multithreaded: bool,
}

/// Whether there is a library that goes with `launch`, or any if that is no `mpirun`.
pub fn is_installed(launch: &Launch) -> bool {
    match launch.mpi_abi() {
        Some(abi) => roundel_mpi::is_installed(abi),
        None => [Abi::OpenMpi, Abi::Mpich].into_iter().any(roundel_mpi::is_installed),
    }
}

/// Whether threads may call MPI at once, or `None` if `init` has not used MPI.
pub fn is_multithreaded() -> Option<bool> {
    STARTED.get().map(|started| started.multithreaded)
}

/// Finalizes MPI if `init` has started it in this process. That waits for all ranks.
pub fn finish() -> Result<()> {
    if STARTED.get().is_some_and(|started| started.process == std::process::id()) {
        Mpi::finish()?;
    }
    Ok(())
}

fn record_start(multithreaded: bool) {
    STARTED.get_or_init(|| Started { process: std::process::id(), multithreaded });
}

pub(super) fn start(abi: Abi, launch: &Launch, environment: &Environment, timeout: Duration) -> Result<()> {
    let multithreaded = environment.flag("HOROVOD_MPI_THREADS_DISABLE")? != Some(true);
    let mpi = with_watchdog(launch.rank, timeout, || Ok(Mpi::start(abi, multithreaded)?))?;
    let world = mpi.world()?;
    if (world.rank, world.size) != (launch.rank, launch.size) {
        return Err(Error::InvalidLaunch(format!(
            "mpirun started this process as rank {} of {}, but {} takes it for rank {} of {}. Set \
             ROUNDEL_MPI_LIBRARY to the library that goes with that mpirun.",
            launch.rank, launch.size, mpi.origin, world.rank, world.size
        )));
    }
    record_start(world.multithreaded);
    Ok(())
}

/// For an MPI that the script has started itself.
pub(super) fn adopt(launch: &Launch, multithreaded: bool) {
    record_start(multithreaded);
    // The ranks find each other without this. It lets the engine send tensors through the same library.
    if let Some(abi) = launch.mpi_abi()
        && let Err(error) = Mpi::start(abi, true)
    {
        tracing::info!("collectives will not go through MPI: {error}");
    }
}

/// Gives each of `ranks` the message of the first.
pub(super) fn broadcast(abi: Abi, ranks: &[usize], message: String) -> Result<String> {
    let received = Mpi::start(abi, true)?.share(ranks, message.into())?;
    Ok(String::from_utf8_lossy(&received).into())
}

/// A call of MPI waits in silence, and cannot be interrupted. So a thread logs for it, and ends the
/// process after `timeout`.
pub(super) fn with_watchdog<T>(
    rank: usize,
    timeout: Duration,
    call: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (_calling, returned) = mpsc::channel::<()>();
    let deadline = Instant::now() + timeout;
    let watch = move || {
        let next_wait = || REMINDER_INTERVAL.min(deadline.saturating_duration_since(Instant::now()));
        while returned.recv_timeout(next_wait()) == Err(RecvTimeoutError::Timeout) {
            if Instant::now() >= deadline {
                let seconds = timeout.as_secs();
                tracing::error!(
                    "rank {rank} gives up: some rank did not call hvd.init() within {seconds} s (HOROVOD_START_TIMEOUT)."
                );
                // Exit handlers would call into the MPI that hangs.
                signal_hook::low_level::exit(1);
            }
            tracing::warn!("rank {rank} is still waiting in MPI for the other ranks to call hvd.init().");
        }
    };
    std::thread::Builder::new().name("roundel-start".into()).spawn(watch)?;
    call()
}
