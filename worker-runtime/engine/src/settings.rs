//! What the environment asks of the engine.

use std::time::Duration;

use roundel_collectives::{Algorithm, Overrides};
use roundel_config::{Environment, InvalidVariable};

const MAX_TIMEOUT_SECONDS: u64 = 86_400;
const ALGORITHMS: [(&str, Algorithm); 3] = [
    ("ring", Algorithm::Ring),
    ("halving-doubling", Algorithm::HalvingDoubling),
    ("recursive-doubling", Algorithm::RecursiveDoubling),
];

/// How the engine works.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Small allreduces that are ready together are fused up to this size. Which are ready
    /// together depends on timing, so 0 gives the same bits on every run. Equal on all ranks.
    pub fusion_bytes: usize,
    /// Whether the ranks of a worker may share memory.
    pub share_memory: bool,
    /// How to allreduce, as far as that is not left to the cost model. On GPUs two levels must be asked for.
    pub overrides: Overrides,
    /// How many ranks each worker has, if all have equally many.
    pub slots: Option<usize>,
    /// Whether the job can change its membership.
    pub is_elastic: bool,
    /// Whether to fail rather than take GPU tensors through host memory.
    pub require_nccl: bool,
    /// Whether a collective on the GPU is handed back once it is queued, and not once it has run.
    pub async_completion: bool,
    /// How long aborting the GPU's collectives may take before the GPU is given up.
    pub gpu_abort_timeout: Duration,
    /// The name and the version of each framework in the process.
    pub frameworks: Vec<(String, String)>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            fusion_bytes: usize::MAX,
            share_memory: true,
            overrides: Overrides::default(),
            slots: None,
            is_elastic: false,
            require_nccl: false,
            async_completion: false,
            gpu_abort_timeout: Duration::from_secs(30),
            frameworks: Vec::new(),
        }
    }
}

impl Settings {
    /// The settings that variables give, with defaults for the rest.
    pub fn parse(environment: &Environment) -> Result<Self, InvalidVariable> {
        let defaults = Self::default();
        let abort_timeout = environment.parse(
            "ROUNDEL_GPU_ABORT_TIMEOUT_SECONDS",
            &format!("from 1 to {MAX_TIMEOUT_SECONDS}"),
            |text| text.parse().ok().filter(|seconds| (1..=MAX_TIMEOUT_SECONDS).contains(seconds)),
        )?;
        Ok(Self {
            fusion_bytes: environment.count("HOROVOD_FUSION_THRESHOLD")?.unwrap_or(defaults.fusion_bytes),
            share_memory: environment.flag("ROUNDEL_SHARED_MEMORY")?.unwrap_or(defaults.share_memory),
            overrides: Overrides {
                algorithm: environment.choice("ROUNDEL_ALGORITHM", &ALGORITHMS)?,
                hierarchical: environment.flag("HOROVOD_HIERARCHICAL_ALLREDUCE")?,
            },
            require_nccl: environment.flag("ROUNDEL_REQUIRE_NCCL")?.unwrap_or(defaults.require_nccl),
            async_completion: environment
                .flag("HOROVOD_ENABLE_ASYNC_COMPLETION")?
                .unwrap_or(defaults.async_completion),
            gpu_abort_timeout: abort_timeout.map_or(defaults.gpu_abort_timeout, Duration::from_secs),
            ..defaults
        })
    }
}
