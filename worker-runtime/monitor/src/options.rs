//! What the environment asks of the monitor.

use std::path::PathBuf;
use std::time::Duration;

use super::straggler::WINDOWS;
use roundel_config::{Environment, InvalidVariable};

const WARN_AFTER: Duration = Duration::from_secs(60);
const SLOW_AFTER: Duration = Duration::from_secs(60);
const SHORTEST_TICK: Duration = Duration::from_millis(50);
const LONGEST_TICK: Duration = Duration::from_secs(5);

/// How the monitor works.
#[derive(Clone)]
pub struct Options {
    pub(crate) timeline: Option<PathBuf>,
    pub(crate) mark_cycles: bool,
    /// `None` turns the stall check off.
    pub(crate) warn_after: Option<Duration>,
    pub(crate) shut_down_after: Option<Duration>,
    /// `None` names no stragglers.
    pub(crate) slow_after: Option<Duration>,
    pub(crate) in_pod: bool,
}

impl Options {
    /// The options that variables give, with defaults for the rest.
    pub fn parse(environment: &Environment) -> Result<Self, InvalidVariable> {
        let warn_after =
            environment.seconds("HOROVOD_STALL_CHECK_TIME_SECONDS")?.unwrap_or(WARN_AFTER).max(SHORTEST_TICK);
        let timeline = environment.path("HOROVOD_TIMELINE");
        Ok(Self {
            timeline: timeline.filter(|path| path != "DYNAMIC"),
            mark_cycles: environment.flag("HOROVOD_TIMELINE_MARK_CYCLES")?.unwrap_or(false),
            warn_after: (environment.flag("HOROVOD_STALL_CHECK_DISABLE")? != Some(true))
                .then_some(warn_after),
            shut_down_after: environment
                .seconds("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS")?
                .filter(|time| *time >= warn_after),
            slow_after: Some(environment.seconds("ROUNDEL_STRAGGLER_SECONDS")?.unwrap_or(SLOW_AFTER))
                .filter(|time| !time.is_zero()),
            in_pod: environment.text("ROUNDEL_JOB_UID").is_some(),
        })
    }

    /// How often a busy rank is looked at.
    pub(crate) fn tick(&self) -> Duration {
        let times = [self.warn_after.map(|time| time / 4), self.slow_after.map(|time| time / WINDOWS / 4)];
        times.into_iter().flatten().fold(LONGEST_TICK, Duration::min).max(SHORTEST_TICK)
    }
}
