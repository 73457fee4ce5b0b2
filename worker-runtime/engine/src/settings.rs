//! What the environment asks of the engine.

use std::time::Duration;

use roundel_collectives::{Algorithm, Choices};

use crate::{Error, Result};

const MAX_TIMEOUT_SECONDS: usize = 86_400;

/// How the engine works.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Small allreduces that are ready together are fused up to this size. Which are ready
    /// together depends on timing, so 0 gives the same bits on every run. Equal on all ranks.
    pub fusion_bytes: usize,
    /// Whether the ranks of a worker may share memory.
    pub share_memory: bool,
    /// How to allreduce, as far as that is not left to the cost model. On GPUs two levels must be asked for.
    pub choices: Choices,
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
            choices: Choices::default(),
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
    pub(crate) fn from_environment() -> Result<Self> {
        let defaults = Self::default();
        Ok(Self {
            fusion_bytes: number("HOROVOD_FUSION_THRESHOLD")?.unwrap_or(defaults.fusion_bytes),
            share_memory: flag("ROUNDEL_SHARED_MEMORY")?.unwrap_or(defaults.share_memory),
            choices: Choices {
                algorithm: algorithm()?,
                hierarchical: flag("HOROVOD_HIERARCHICAL_ALLREDUCE")?,
            },
            require_nccl: flag("ROUNDEL_REQUIRE_NCCL")?.unwrap_or(defaults.require_nccl),
            async_completion: flag("HOROVOD_ENABLE_ASYNC_COMPLETION")?.unwrap_or(defaults.async_completion),
            gpu_abort_timeout: timeout("ROUNDEL_GPU_ABORT_TIMEOUT_SECONDS")?
                .unwrap_or(defaults.gpu_abort_timeout),
            ..defaults
        })
    }
}

/// `None` if the variable is not set. An empty one is false.
pub(crate) fn flag(variable: &str) -> Result<Option<bool>> {
    let Some(value) = std::env::var_os(variable) else { return Ok(None) };
    let text = value.to_string_lossy();
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(Some(true)),
        "0" | "false" | "no" | "off" | "" => Ok(Some(false)),
        _ => Err(Error::Invalid(format!(
            "{variable} must be 1, true, yes or on, or else 0, false, no or off, not {text:?}"
        ))),
    }
}

fn algorithm() -> Result<Option<Algorithm>> {
    match std::env::var("ROUNDEL_ALGORITHM").unwrap_or_default().trim().to_lowercase().as_str() {
        "" => Ok(None),
        "ring" => Ok(Some(Algorithm::Ring)),
        "halving-doubling" => Ok(Some(Algorithm::HalvingDoubling)),
        "recursive-doubling" => Ok(Some(Algorithm::RecursiveDoubling)),
        other => Err(Error::Invalid(format!(
            "ROUNDEL_ALGORITHM must be ring, halving-doubling or recursive-doubling, not {other:?}"
        ))),
    }
}

fn timeout(variable: &str) -> Result<Option<Duration>> {
    match number(variable)? {
        Some(seconds) if !(1..=MAX_TIMEOUT_SECONDS).contains(&seconds) => {
            Err(Error::Invalid(format!("{variable} must be from 1 to {MAX_TIMEOUT_SECONDS}, not {seconds}")))
        }
        seconds => Ok(seconds.map(|seconds| Duration::from_secs(seconds as u64))),
    }
}

fn number(variable: &str) -> Result<Option<usize>> {
    match std::env::var(variable).as_deref().map(str::trim) {
        Ok("") | Err(_) => Ok(None),
        Ok(text) => text
            .parse()
            .map(Some)
            .map_err(|_| Error::Invalid(format!("{variable} must be a whole number, not {text:?}"))),
    }
}
