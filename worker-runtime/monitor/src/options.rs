//! What the environment asks of the monitor.

use std::path::PathBuf;
use std::time::Duration;

use roundel_config::{Environment, InvalidVariable};

use crate::straggler::SLOW_WINDOWS;

const DEFAULT_WARN_AFTER: Duration = Duration::from_secs(60);
const DEFAULT_SLOW_AFTER: Duration = Duration::from_secs(60);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(5);

/// The monitor's settings. All ranks should have the same.
#[derive(Clone, Debug)]
pub struct Options {
    pub(crate) timeline: Option<PathBuf>,
    pub(crate) mark_cycles: bool,
    /// The age at which an operation is overdue. `None` turns the stall check off.
    pub(crate) warn_after: Option<Duration>,
    /// The age at which a stall stops the engine. `None` stands for never.
    pub(crate) shut_down_after: Option<Duration>,
    /// How long a rank must lag to be called a straggler. `None` names no stragglers.
    pub(crate) slow_after: Option<Duration>,
    /// Whether `kubectl horovod timeline` may ask for a timeline.
    pub(crate) serves_timelines: bool,
    /// Says which variable is set and has no effect.
    pub(crate) warning: Option<String>,
}

impl Options {
    /// The options that variables give, with defaults for the rest.
    pub fn parse(environment: &Environment) -> Result<Self, InvalidVariable> {
        let warn_after =
            environment.seconds("HOROVOD_STALL_CHECK_TIME_SECONDS")?.unwrap_or(DEFAULT_WARN_AFTER);
        let warn_after = warn_after.max(MIN_POLL_INTERVAL);
        let checks_stalls = environment.flag("HOROVOD_STALL_CHECK_DISABLE")? != Some(true);
        let mut shut_down_after =
            environment.seconds("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS")?.filter(|time| !time.is_zero());
        let too_early = shut_down_after.take_if(|time| *time < warn_after);
        let warning = too_early.filter(|_| checks_stalls).map(|time| {
            format!(
                "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS ({}) is ignored, because it is below \
                 HOROVOD_STALL_CHECK_TIME_SECONDS ({}). Raise the first or lower the second.",
                time.as_secs_f64(),
                warn_after.as_secs_f64()
            )
        });
        let slow_after = environment.seconds("ROUNDEL_STRAGGLER_SECONDS")?.unwrap_or(DEFAULT_SLOW_AFTER);
        Ok(Self {
            timeline: environment.path("HOROVOD_TIMELINE").filter(|path| path != "DYNAMIC"),
            mark_cycles: environment.flag("HOROVOD_TIMELINE_MARK_CYCLES")?.unwrap_or(false),
            warn_after: checks_stalls.then_some(warn_after),
            shut_down_after,
            slow_after: (!slow_after.is_zero()).then_some(slow_after),
            serves_timelines: environment.text("ROUNDEL_JOB_UID").is_some(),
            warning,
        })
    }

    /// How often the ranks' status is polled while they are busy.
    pub(crate) fn poll_interval(&self) -> Duration {
        let periods = [self.warn_after, self.slow_after.map(|time| time / SLOW_WINDOWS)];
        let intervals = periods.into_iter().flatten().map(|period| period / 4);
        intervals.fold(MAX_POLL_INTERVAL, Duration::min).max(MIN_POLL_INTERVAL)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_shutdown_time_between_zero_and_the_warning_time_is_warned_of() {
        for (seconds, effect, is_warned_of) in
            [("0", None, false), ("59", None, true), ("60", Some(60), false)]
        {
            let environment = [("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", seconds)].into_iter().collect();
            let options = Options::parse(&environment).unwrap();
            assert_eq!(options.shut_down_after, effect.map(Duration::from_secs));
            assert_eq!(options.warning.is_some(), is_warned_of);
        }
    }
}
