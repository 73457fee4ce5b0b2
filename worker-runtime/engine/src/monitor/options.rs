//! What the environment asks of the monitor.

use std::path::PathBuf;
use std::time::Duration;

use super::straggler::WINDOWS;
use crate::settings::flag;
use crate::{Error, Result};

const WARN_AFTER: Duration = Duration::from_secs(60);
const SLOW_AFTER: Duration = Duration::from_secs(60);
const SHORTEST_TICK: Duration = Duration::from_millis(50);
const LONGEST_TICK: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Options {
    pub(super) timeline: Option<PathBuf>,
    pub(super) mark_cycles: bool,
    /// `None` turns the stall check off.
    pub(super) warn_after: Option<Duration>,
    pub(super) shut_down_after: Option<Duration>,
    /// `None` names no stragglers.
    pub(super) slow_after: Option<Duration>,
    pub(super) in_pod: bool,
}

impl Options {
    pub(crate) fn from_environment() -> Result<Self> {
        let warn_after = number("HOROVOD_STALL_CHECK_TIME_SECONDS")?.unwrap_or(WARN_AFTER).max(SHORTEST_TICK);
        let timeline = std::env::var_os("HOROVOD_TIMELINE");
        Ok(Self {
            timeline: timeline.filter(|path| !path.is_empty() && path != "DYNAMIC").map(Into::into),
            mark_cycles: flag("HOROVOD_TIMELINE_MARK_CYCLES")?.unwrap_or(false),
            warn_after: (flag("HOROVOD_STALL_CHECK_DISABLE")? != Some(true)).then_some(warn_after),
            shut_down_after: number("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS")?
                .filter(|time| *time >= warn_after),
            slow_after: Some(number("ROUNDEL_STRAGGLER_SECONDS")?.unwrap_or(SLOW_AFTER))
                .filter(|time| !time.is_zero()),
            in_pod: std::env::var_os("ROUNDEL_JOB_UID").is_some(),
        })
    }

    /// How often a busy rank is looked at.
    pub(super) fn tick(&self) -> Duration {
        let times = [self.warn_after.map(|time| time / 4), self.slow_after.map(|time| time / WINDOWS / 4)];
        times.into_iter().flatten().fold(LONGEST_TICK, Duration::min).max(SHORTEST_TICK)
    }
}

fn number(variable: &str) -> Result<Option<Duration>> {
    match std::env::var(variable).as_deref().map(str::trim) {
        Ok("") | Err(_) => Ok(None),
        Ok(text) => {
            let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
            let problem = || Error::Invalid(format!("{variable} must be a number from 0 up, not {text:?}"));
            time.map(Some).ok_or_else(problem)
        }
    }
}
