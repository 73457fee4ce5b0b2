//! From `horovodrun`'s arguments to its exit code.

use std::ffi::OsString;
use std::io;
use std::path::Path;

use roundel_config::Environment;
use tracing::warn;

use super::in_job::EnclosingJob;
use super::launch;
use super::options::{self, Options};
use crate::command::{block_on, exit_code, init_logging, print_usage};
use crate::program::environment_with;

/// Runs `horovodrun` with these arguments, the program's name first, and returns its exit code.
/// `None` means that the report of `--check-build` is asked for, which takes Python.
///
/// `remote_command` runs `roundel-agent remote` on another host.
pub fn horovodrun(arguments: &[OsString], remote_command: Vec<String>) -> Option<u8> {
    match Options::read(arguments) {
        Ok(options) if options.check_build => None,
        Ok(options) => Some(run(options, remote_command).unwrap_or_else(|error| print_usage(&error))),
        Err(error) => Some(print_usage(&error)),
    }
}

/// What `horovodrun` would find wrong with these arguments, if anything.
pub fn check_horovodrun(arguments: &[OsString]) -> Option<String> {
    let error = Options::read(arguments).and_then(|options| options.check()).err()?;
    Some(error.to_string().lines().next()?.trim_start_matches("error: ").into())
}

fn run(options: Options, remote_command: Vec<String>) -> Result<u8, clap::Error> {
    init_logging(&log_settings(&options));
    for key in &options.unknown_config_keys {
        warn!("{key} in the config file is no setting, and is ignored.");
    }
    let environment = Environment::of_process();
    // `horovod.run` always starts processes of its own.
    if options.call_folder.is_none()
        && let Some(job) = EnclosingJob::find(&environment).map_err(options::invalid)?
        && job.has_started_the_ranks(&options)
    {
        return Ok(job.exec_command(options));
    }
    options.check()?;
    let call_folder = options.call_folder.clone();
    let result = block_on(launch::run(options, remote_command, &environment));
    if let (Err(error), Some(folder)) = (&result, &call_folder) {
        leave_error_for_caller(folder, error);
    }
    Ok(exit_code("horovodrun", result))
}

/// The launcher logs as its processes do, but `--verbose` raises its own default level.
fn log_settings(options: &Options) -> Environment {
    const LEVEL_VARIABLE: &str = "HOROVOD_LOG_LEVEL";
    let mut variables = options.variables.clone();
    if options.verbose && environment_with(&variables).text(LEVEL_VARIABLE).is_none() {
        variables.push((LEVEL_VARIABLE.into(), "INFO".into()));
    }
    environment_with(&variables)
}

/// `horovod.run` raises the text, as the exception that the file's name stands for.
fn leave_error_for_caller(call_folder: &Path, error: &io::Error) {
    let name = if error.kind() == io::ErrorKind::InvalidInput { "invalid" } else { "failed" };
    let _ = std::fs::write(call_folder.join(name), error.to_string());
}
