//! The process's one MPI, from its start to its end.

use std::ffi::c_int;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use crate::abi::Abi;
use crate::calls::{self, Calls};
use crate::communicator::Communicator;
use crate::error::{Error, Result};
use crate::search;

const THREAD_SERIALIZED: c_int = 2;
const THREAD_MULTIPLE: c_int = 3;

static LOADED: Mutex<Option<Mpi>> = Mutex::new(None);

/// This process among all that the launcher started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct World {
    /// Its rank.
    pub rank: usize,
    /// How many there are.
    pub size: usize,
    /// Whether several threads may call MPI at once.
    pub multithreaded: bool,
}

/// What the engine needs to know of an MPI that it can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Running {
    /// This process's rank in `MPI_COMM_WORLD`.
    pub world_rank: usize,
    /// Whether the library takes a GPU's memory.
    pub is_cuda_aware: bool,
}

/// The process's MPI library.
pub struct Mpi {
    calls: Box<dyn Calls>,
    /// Whoever starts MPI ends it.
    started_here: bool,
    /// Where the library was found, for people.
    pub origin: String,
}

impl Mpi {
    /// Loads and starts MPI, unless that has been done. Starting waits for every rank.
    pub fn start(abi: Abi, multithreaded: bool) -> Result<MappedMutexGuard<'static, Self>> {
        let mut loaded = LOADED.lock();
        let found = loaded.take().map_or_else(|| Self::load(abi), Ok)?;
        let mut mpi = MutexGuard::map(loaded, |loaded| loaded.insert(found));
        if mpi.calls.is_finalized()? {
            return Err(Error::Finalized);
        }
        if !mpi.calls.is_initialized()? {
            mpi.calls.initialize(if multithreaded { THREAD_MULTIPLE } else { THREAD_SERIALIZED })?;
            mpi.started_here = true;
        }
        Ok(mpi)
    }

    fn load(abi: Abi) -> Result<Self> {
        let (library, origin) = search::load(abi)?;
        let calls = calls::bind(library, abi)
            .map_err(|_| Error::Unusable(origin.clone(), "it lacks a function of MPI 3".into()))?;
        tracing::info!("using the {abi} library {origin}");
        Ok(Self { calls, started_here: false, origin })
    }

    /// Ends MPI for good, if it was started here. That may wait for every rank.
    pub fn finish() -> Result<()> {
        match &*LOADED.lock() {
            Some(mpi) if mpi.started_here && !mpi.calls.is_finalized()? => mpi.calls.finalize(),
            _ => Ok(()),
        }
    }

    /// Gives `None` unless MPI runs and any thread may call it.
    pub fn running() -> Result<Option<Running>> {
        match &*LOADED.lock() {
            Some(mpi) if !mpi.calls.is_finalized()? && mpi.calls.thread_level()? >= THREAD_SERIALIZED => {
                Ok(Some(Running { world_rank: mpi.world()?.rank, is_cuda_aware: mpi.calls.is_cuda_aware() }))
            }
            _ => Ok(None),
        }
    }

    /// Makes a communicator of `ranks`. Only they call this. This process is at `position` among them.
    pub fn communicator(ranks: &[usize], position: usize) -> Result<Communicator> {
        let ranks: Vec<_> = ranks.iter().map(|rank| *rank as c_int).collect();
        let calls = match &*LOADED.lock() {
            Some(mpi) if !mpi.calls.is_finalized()? => mpi.calls.communicator(&ranks)?,
            _ => return Err(Error::Finalized),
        };
        Ok(Communicator { calls, position, size: ranks.len() })
    }

    /// This process's place.
    pub fn world(&self) -> Result<World> {
        let (rank, size) = self.calls.rank_and_size()?;
        let multithreaded = self.calls.thread_level()? == THREAD_MULTIPLE;
        Ok(World { rank: rank as usize, size: size as usize, multithreaded })
    }

    /// Gives the `message` of the first of `ranks` to all of them. Only they call this.
    pub fn share(&self, ranks: &[usize], mut message: Vec<u8>) -> Result<Vec<u8>> {
        let ranks: Vec<_> = ranks.iter().map(|rank| *rank as c_int).collect();
        self.calls.broadcast(&ranks, &mut message).map(|()| message)
    }
}
