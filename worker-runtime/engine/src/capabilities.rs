//! What each rank can do, and what follows from that for a process set.
//!
//! All ranks exchange their [`Capabilities`] once, when their engines start. Every conclusion is a pure
//! function of those, so the ranks of a set agree on it with no further message.

use std::sync::{Arc, Once};

use roundel_collectives::{BruckAllgather, Mesh, Overrides, Rank, Tuning};
use roundel_gpu::Device;
use roundel_gpu::nccl::{self, Version};
use roundel_mpi::Mpi;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::settings::Settings;
use crate::{codec, describe};

const RDMA_DEVICES: &str = "/sys/class/infiniband";
/// From this version on, `NCCL_MULTI_RANK_GPU_ENABLE` lets ranks share a GPU.
const MIN_VERSION_FOR_SHARED_GPUS: Version = Version(23_000);

/// What a rank tells the others of its settings and its libraries.
#[derive(Serialize, Deserialize)]
pub(crate) struct Capabilities {
    pub(crate) fusion_bytes: usize,
    pub(crate) overrides: Overrides,
    must_repeat: bool,
    pub(crate) frameworks: Vec<(String, String)>,
    pub(crate) nccl: NcclCapabilities,
    /// `None` unless an MPI launcher started the process.
    pub(crate) mpi: Option<MpiCapabilities>,
}

impl Capabilities {
    /// Gives those of all ranks, by rank. It takes one round.
    pub(crate) fn exchange(
        mesh: &mut Mesh,
        rounds: &mut BruckAllgather,
        settings: &Settings,
    ) -> Result<Arc<[Self]>> {
        let own = Self {
            fusion_bytes: settings.fusion_bytes,
            overrides: settings.overrides,
            must_repeat: settings.must_repeat(),
            frameworks: settings.frameworks.clone(),
            nccl: NcclCapabilities::detect(settings, None),
            mpi: MpiCapabilities::detect(settings)?,
        };
        rounds.start(&codec::encode(&own)?);
        rounds.advance(mesh, None)?;
        rounds.messages().map(|(_, message)| codec::decode(message)).collect()
    }
}

/// Two ranks have only one order in which to add, so they lose nothing by adapting.
pub(crate) fn tuning(all: &[Capabilities]) -> Tuning {
    if all.len() > 2 && all.iter().any(|rank| rank.must_repeat) {
        Tuning::Repeatable
    } else {
        Tuning::Adaptive
    }
}

/// Where a collective's tensors are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MemoryKind {
    Host,
    Gpu,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct MpiCapabilities {
    world_rank: usize,
    is_cuda_aware: bool,
    has_rdma: bool,
    /// `None` leaves the choice to the hardware.
    is_wanted_for_host: Option<bool>,
    is_wanted_for_gpu: bool,
}

impl MpiCapabilities {
    fn detect(settings: &Settings) -> Result<Option<Self>> {
        Ok(Mpi::running()?.map(|mpi| Self {
            world_rank: mpi.world_rank,
            is_cuda_aware: mpi.is_cuda_aware,
            has_rdma: std::fs::read_dir(RDMA_DEVICES).is_ok_and(|mut devices| devices.next().is_some()),
            is_wanted_for_host: settings.mpi_for_host_memory,
            is_wanted_for_gpu: settings.mpi_for_gpu_memory,
        }))
    }
}

/// If `members` send tensors in `memory` through MPI, their ranks in `MPI_COMM_WORLD`.
///
/// Unless a setting says otherwise, MPI takes host memory where it can use RDMA between hosts. It then
/// takes GPU memory too, if it is CUDA-aware and NCCL is missing.
pub(crate) fn mpi_world_ranks(
    all: &[Capabilities],
    members: &[Rank],
    memory: MemoryKind,
    spans_hosts: bool,
) -> Option<Vec<usize>> {
    let ranks: Vec<_> = members.iter().map(|rank| all[rank.0].mpi.as_ref()).collect::<Option<_>>()?;
    let wanted = ranks.iter().find_map(|mpi| mpi.is_wanted_for_host);
    let takes_host_memory = wanted.unwrap_or(spans_hosts && ranks.iter().all(|mpi| mpi.has_rdma));
    let is_used = match memory {
        MemoryKind::Host => takes_host_memory,
        MemoryKind::Gpu => {
            let lacks_nccl = members.iter().any(|rank| !all[rank.0].nccl.is_loaded());
            ranks.iter().all(|mpi| mpi.is_cuda_aware)
                && (ranks.iter().any(|mpi| mpi.is_wanted_for_gpu) || (takes_host_memory && lacks_nccl))
        }
    };
    is_used.then(|| ranks.iter().map(|mpi| mpi.world_rank).collect())
}

/// NCCL refuses two ranks for which this is equal.
#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
struct GpuId {
    uuid: [u8; 16],
    host_id: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct NcclCapabilities {
    /// The version of the rank's NCCL, or why it has none.
    version: std::result::Result<String, String>,
    /// `None` if the rank's GPU is not known yet, or may be shared.
    gpu: Option<GpuId>,
    pub(crate) is_required: bool,
}

impl NcclCapabilities {
    /// Without a CUDA driver, NCCL is not even loaded.
    pub(crate) fn detect(settings: &Settings, device: Option<&Device>) -> Self {
        let version =
            roundel_gpu::driver_version().and_then(|_| nccl::library()).map(|library| library.version);
        let may_share = settings.nccl_may_share_gpus
            && version.as_ref().is_ok_and(|version| *version >= MIN_VERSION_FOR_SHARED_GPUS);
        let gpu_id = |device: &Device| GpuId { uuid: device.uuid, host_id: settings.nccl_host_id.clone() };
        Self {
            version: version.map(|version| version.to_string()).map_err(|error| error.to_string()),
            gpu: device.filter(|_| !may_share).map(gpu_id),
            is_required: settings.require_nccl,
        }
    }

    pub(crate) fn is_loaded(&self) -> bool {
        self.version.is_ok()
    }
}

/// Why some ranks cannot use NCCL together. It is the same on all of them.
#[derive(Debug, thiserror::Error)]
pub(crate) enum NcclObstacle {
    #[error("ranks {0} and {1} share a GPU. To give each its own, choose it by hvd.local_rank()")]
    SharedGpu(Rank, Rank),
    #[error("rank {0} has no NCCL: {1}")]
    Missing(Rank, String),
    #[error("the versions of NCCL differ: {0}")]
    VersionsDiffer(String),
}

impl NcclObstacle {
    pub(crate) fn find<'a>(
        ranks: impl Iterator<Item = (Rank, &'a NcclCapabilities)> + Clone,
    ) -> Option<Self> {
        let mut users = FxHashMap::default();
        for (rank, nccl) in ranks.clone() {
            if let Some(first) = nccl.gpu.as_ref().and_then(|gpu| users.insert(gpu, rank)) {
                return Some(Self::SharedGpu(first, rank));
            }
        }
        let mut versions = Vec::new();
        for (rank, nccl) in ranks {
            match &nccl.version {
                Ok(version) => versions.push((rank, version.clone())),
                Err(cause) => return Some(Self::Missing(rank, cause.clone())),
            }
        }
        describe::variants(versions.into_iter()).map(Self::VersionsDiffer)
    }

    /// The error's text where a rank requires NCCL.
    pub(crate) fn refusal(&self) -> String {
        format!("ROUNDEL_REQUIRE_NCCL is set, but {self}.")
    }

    pub(crate) fn warn_once(&self) {
        static WARNED: Once = Once::new();
        WARNED.call_once(|| {
            tracing::warn!("GPU tensors go through host memory, which is slow, because {self}.")
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(world_rank: usize, change: impl FnOnce(&mut MpiCapabilities)) -> Capabilities {
        let mut mpi = MpiCapabilities {
            world_rank,
            is_cuda_aware: true,
            has_rdma: true,
            is_wanted_for_host: None,
            is_wanted_for_gpu: false,
        };
        change(&mut mpi);
        Capabilities {
            must_repeat: false,
            fusion_bytes: 0,
            overrides: Overrides::default(),
            frameworks: Vec::new(),
            nccl: NcclCapabilities { version: Ok("2.27.3".into()), gpu: None, is_required: false },
            mpi: Some(mpi),
        }
    }

    #[test]
    fn a_set_uses_mpi_for_host_memory_if_its_own_members_have_rdma_between_hosts() {
        let all = [rank(4, |_| {}), rank(5, |mpi| mpi.has_rdma = false), rank(6, |_| {})];
        let ranks = |members: [usize; 2], spans_hosts| {
            mpi_world_ranks(&all, &members.map(Rank), MemoryKind::Host, spans_hosts)
        };
        assert_eq!(ranks([0, 2], true), Some(vec![4, 6]));
        assert_eq!(ranks([0, 2], false), None);
        assert_eq!(ranks([0, 1], true), None);
    }

    #[test]
    fn mpi_takes_gpu_memory_if_it_is_asked_to_or_nccl_is_missing() {
        let is_used =
            |all: &[Capabilities]| mpi_world_ranks(all, &[Rank(0), Rank(1)], MemoryKind::Gpu, true).is_some();
        let asking = || rank(1, |mpi| mpi.is_wanted_for_gpu = true);
        let mut without_nccl = rank(1, |_| {});
        without_nccl.nccl.version = Err("absent".into());
        assert!(!is_used(&[rank(0, |_| {}), rank(1, |_| {})]));
        assert!(is_used(&[rank(0, |_| {}), asking()]));
        assert!(is_used(&[rank(0, |_| {}), without_nccl]));
        assert!(!is_used(&[rank(0, |mpi| mpi.is_cuda_aware = false), asking()]));
    }
}
