//! The list from which back ends are chosen.

use std::sync::Arc;

use roundel_collectives::{AbortSignal, Mesh};
use roundel_gpu::HostWait;

use super::host::Host;
use super::interface::Backend;
use super::mpi::{CudaAwareMpi, HostMpi};
use super::nccl::Nccl;
use super::staged::Staged;
use crate::capabilities::{Capabilities, tuning};
use crate::error::Result;
use crate::settings::Settings;
use crate::tracker::OpTracker;

/// All back ends, the most preferred first. Those for GPU memory come before those for host memory,
/// because [`Staged`] hands its copies to the ones after it. Every rank must call this at the same point.
pub(crate) fn priority_list(
    mesh: &Mesh,
    settings: &Settings,
    capabilities: Arc<[Capabilities]>,
    abort_signal: Arc<AbortSignal>,
    tracker: Arc<OpTracker>,
) -> Result<Vec<Box<dyn Backend>>> {
    let wait = HostWait { abort_signal: abort_signal.clone(), abort_timeout: settings.gpu_abort_timeout };
    let host = Host::new(mesh, settings, tuning(&capabilities));
    Ok(vec![
        Box::new(CudaAwareMpi::new(mesh, capabilities.clone(), wait.clone())?),
        Box::new(Nccl::new(settings.clone(), abort_signal, tracker)),
        Box::new(Staged::new(wait)),
        Box::new(HostMpi::new(mesh, capabilities, settings)?),
        Box::new(host),
    ])
}
