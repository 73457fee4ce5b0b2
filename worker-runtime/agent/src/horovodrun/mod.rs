//! `horovodrun`: workers on this machine and on others, with the state machine beside them.

mod crew;
mod driver;
mod files;
mod hosts;
mod in_job;
mod offers;
mod options;
pub(crate) mod ssh;
mod variables;

use std::ffi::OsString;
use std::io;

use options::Options;

/// Runs `horovodrun` with these arguments, the program's name first, and returns its exit code.
/// `None` means that the report of `--check-build` is asked for, which takes Python.
///
/// `remote_command` runs `roundel-agent remote` on another host.
pub fn horovodrun(arguments: &[OsString], remote_command: Vec<String>) -> Option<u8> {
    let options = match Options::read(arguments) {
        Ok(options) if options.check_build => return None,
        Ok(options) => options,
        Err(error) => return Some(crate::usage(&error)),
    };
    match in_job::is_superfluous(&options) {
        Ok(true) => return Some(in_job::become_the_command(options)),
        Ok(false) => {}
        Err(problem) => return Some(crate::usage(&options::invalid(problem))),
    }
    if let Err(problem) = options.check() {
        return Some(crate::usage(&options::invalid(problem)));
    }
    let call_folder = options.call_folder.clone();
    Some(crate::run_main("horovodrun", async {
        driver::run(options, remote_command).await.inspect_err(|error| {
            let name = if error.kind() == io::ErrorKind::InvalidInput { "invalid" } else { "failed" };
            call_folder.iter().for_each(|folder| _ = std::fs::write(folder.join(name), error.to_string()));
        })
    }))
}

/// What `horovodrun` would find wrong with these arguments, if anything.
pub fn check_horovodrun(arguments: &[OsString]) -> Option<String> {
    let problem =
        Options::read(arguments).and_then(|options| options.check().map_err(options::invalid)).err()?;
    Some(problem.to_string().lines().next()?.trim_start_matches("error: ").into())
}
