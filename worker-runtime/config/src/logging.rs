//! Writes `tracing` events to stderr, each in one write so that the lines of threads do not mix.

use std::fmt;
use std::sync::OnceLock;

use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;

use crate::{Environment, InvalidVariable};

/// The target of messages that get no prefix, because users search their logs for Horovod's wording.
pub const VERBATIM: &str = "roundel_verbatim";

/// Horovod's levels. What is fatal is reported as an exception or an exit code, and not logged.
const LEVELS: [(&str, LevelFilter); 6] = [
    ("TRACE", LevelFilter::TRACE),
    ("DEBUG", LevelFilter::DEBUG),
    ("INFO", LevelFilter::INFO),
    ("WARNING", LevelFilter::WARN),
    ("ERROR", LevelFilter::ERROR),
    ("FATAL", LevelFilter::OFF),
];

/// Starts logging at `HOROVOD_LOG_LEVEL`. Only a process's first call has an effect.
pub fn init(environment: &Environment) -> Result<(), InvalidVariable> {
    static STARTED: OnceLock<()> = OnceLock::new();
    let level = environment.choice("HOROVOD_LOG_LEVEL", &LEVELS)?.unwrap_or(LevelFilter::WARN);
    let hides_time = environment.flag("HOROVOD_LOG_HIDE_TIME")?.unwrap_or(level <= LevelFilter::WARN);
    STARTED.get_or_init(|| {
        let lines = tracing_subscriber::fmt::layer()
            .event_format(LineFormat { hides_time })
            .with_writer(std::io::stderr)
            .log_internal_errors(false);
        // Libraries' events are left out: they speak of retries that the runtime reports in its own words.
        let own_events = Targets::new().with_target("roundel", level).with_target("_roundel", level);
        let _ = tracing::subscriber::set_global_default(
            tracing_subscriber::registry().with(lines).with(own_events),
        );
    });
    Ok(())
}

struct LineFormat {
    hides_time: bool,
}

impl<S, N> FormatEvent<S, N> for LineFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let metadata = event.metadata();
        if !self.hides_time {
            SystemTime.format_time(&mut line)?;
            line.write_char(' ')?;
        }
        if metadata.target() != VERBATIM {
            line.write_str("roundel: ")?;
        }
        if *metadata.level() > Level::WARN {
            write!(line, "{}: ", metadata.level().as_str().to_lowercase())?;
        }
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
