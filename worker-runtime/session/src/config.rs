//! What the environment asks of a process.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, RandomState};

use roundel_checkpoint::LaunchContext;
use roundel_config::{Environment, InvalidVariable, logging};
use roundel_rendezvous::local::TOKEN_VARIABLE;

pub(crate) const COMPARE_REPLICAS: &str = "ROUNDEL_COMPARE_REPLICAS";

/// The settings that hold from `init` to `shutdown`, in every membership.
///
/// Those of checkpoints are not among them, since a script may set them after `init`. See
/// [`Runtime::checkpoint_settings`](crate::Runtime::checkpoint_settings).
pub(crate) struct Config {
    pub(crate) engine: roundel_engine::Settings,
    pub(crate) monitor: roundel_monitor::Options,
    pub(crate) compares_replicas: bool,
    /// Set if an agent has started the process.
    pub(crate) agent_token: Option<String>,
}

impl Config {
    /// Starts logging too. `frameworks` has the name and the version of each that the script has loaded.
    pub(crate) fn load(
        environment: &Environment,
        frameworks: Vec<(String, String)>,
    ) -> Result<Self, InvalidVariable> {
        logging::init(environment)?;
        Ok(Self {
            engine: roundel_engine::Settings { frameworks, ..roundel_engine::Settings::parse(environment)? },
            monitor: roundel_monitor::Options::parse(environment)?,
            compares_replicas: environment.flag(COMPARE_REPLICAS)?.unwrap_or(true),
            agent_token: environment.text(TOKEN_VARIABLE),
        })
    }
}

/// This process's folder and variables as they are now, with the id of its launch. That is
/// new, unless `horovodrun` has named one.
pub fn launch_context() -> LaunchContext {
    let environment = Environment::of_process();
    let shared = environment
        .text("ROUNDEL_LAUNCH")
        .map(|name| BuildHasherDefault::<DefaultHasher>::default().hash_one(name));
    LaunchContext {
        environment,
        folder: std::env::current_dir().unwrap_or_default(),
        // The ranks agree on it through a maximum of signed numbers.
        id: shared.unwrap_or_else(|| RandomState::new().hash_one(std::process::id())) >> 1,
    }
}
