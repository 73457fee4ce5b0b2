//! What this crate's commands share: their logging, their async runtime, and their last words.

use std::fmt::Display;
use std::io::{self, Write};

use roundel_config::{Environment, logging};

/// Starts logging. A bad setting is no reason to refuse a job, so it gets a warning and the defaults.
pub(crate) fn init_logging(environment: &Environment) {
    if let Err(error) = logging::init(environment) {
        let _ = logging::init(&Environment::default());
        tracing::warn!("{error}");
    }
}

/// Writes a line of a command's own output to stderr. Unlike a log event, it shows at every level and
/// always has the same form. A closed stderr is no reason to stop training.
pub(crate) fn print_to_stderr(line: impl Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Turns a command's error into a message and exit code 1.
pub(crate) fn exit_code(name: &str, result: io::Result<u8>) -> u8 {
    result.unwrap_or_else(|error| {
        print_to_stderr(format_args!("{name}: {error}"));
        1
    })
}

/// Prints what clap has to say, which may be the help, and returns the exit code for it.
pub(crate) fn print_usage(error: &clap::Error) -> u8 {
    let _ = error.print();
    error.exit_code() as u8
}

/// Runs a command, and all tasks that it spawns, on this thread.
pub(crate) fn block_on(command: impl Future<Output = io::Result<u8>>) -> io::Result<u8> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(command);
    // A DNS look-up may still be blocking one of the runtime's threads.
    runtime.shutdown_background();
    result
}
