//! Checks, when the engines start, that the ranks' settings and libraries fit together.

use std::collections::BTreeMap;
use std::sync::Once;

use roundel_collectives::Rank;

use crate::capabilities::{Capabilities, NcclObstacle};
use crate::describe;
use crate::error::{Error, Result};
use crate::settings::Settings;

/// Fails on every rank or on none. Only rank 0 warns.
pub(crate) fn check(all: &[Capabilities], me: Rank, settings: &Settings) -> Result<()> {
    check_equal_settings(all, me)?;
    if me.0 == 0 {
        warn_of_unused_mpi(all, settings);
        warn_of_framework_versions(all);
    }
    if let Some(obstacle) = NcclObstacle::find((0..).map(Rank).zip(all.iter().map(|rank| &rank.nccl))) {
        if all.iter().any(|rank| rank.nccl.is_required) {
            return Err(Error::Invalid(obstacle.refusal()));
        }
        // Where no rank has NCCL, the job may well have no GPUs. Its first GPU tensor warns.
        if me.0 == 0 && all.iter().any(|rank| rank.nccl.is_loaded()) {
            obstacle.warn_once();
        }
    }
    Ok(())
}

/// Ranks that fused or reduced differently would silently mix up their tensors.
fn check_equal_settings(all: &[Capabilities], me: Rank) -> Result<()> {
    let mine = &all[me.0];
    for (other, theirs) in all.iter().enumerate() {
        let differences = [
            ("HOROVOD_FUSION_THRESHOLD", theirs.fusion_bytes != mine.fusion_bytes),
            ("HOROVOD_HIERARCHICAL_ALLREDUCE", theirs.overrides.hierarchical != mine.overrides.hierarchical),
            ("ROUNDEL_ALGORITHM", theirs.overrides.algorithm != mine.overrides.algorithm),
        ];
        if let Some((variable, _)) = differences.iter().find(|(_, differs)| *differs) {
            return Err(Error::Invalid(format!(
                "{variable} differs between ranks {me} and {other}. Set it alike on all."
            )));
        }
    }
    Ok(())
}

fn warn_of_unused_mpi(all: &[Capabilities], settings: &Settings) {
    static WARNED: Once = Once::new();
    if settings.mpi_for_host_memory == Some(true) && all.len() > 1 && all[0].mpi.is_none() {
        WARNED.call_once(|| {
            tracing::warn!(
                "HOROVOD_CPU_OPERATIONS is mpi, but mpirun did not start the script, so MPI is not used."
            );
        });
    }
}

fn warn_of_framework_versions(all: &[Capabilities]) {
    let mut by_framework = BTreeMap::<_, Vec<_>>::new();
    for (rank, capabilities) in all.iter().enumerate() {
        for (framework, version) in &capabilities.frameworks {
            by_framework.entry(framework).or_default().push((Rank(rank), version.clone()));
        }
    }
    for (framework, versions) in by_framework {
        if let Some(versions) = describe::variants(versions.into_iter()) {
            tracing::warn!(
                "the versions of {framework} differ: {versions}. The ranks' weights may drift apart, so install one version everywhere."
            );
        }
    }
}
