//! A command such as `sh -c 'PYTHONPATH=/code python train.py'` drops the injected package from the
//! path. So a link to the agent, a shim, is `python` on the shell's PATH, and puts the package back.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use roundel_config::Environment;
use roundel_membership::supervisor::CANNOT_START;

use crate::command::print_to_stderr;
use crate::program::PACKAGE_VARIABLE;
use crate::protection;

/// Each shim has a folder of its own, so that a shell finds only those that the image has.
pub(crate) const INTERPRETERS: [&str; 2] = ["python", "python3"];

/// The folder with the link that is called `interpreter`.
pub(crate) fn folder(runtime: &Path, interpreter: &str) -> PathBuf {
    runtime.join("shims").join(interpreter)
}

/// The interpreter that `command` runs, if it runs one.
pub(crate) fn interpreter(command: &[OsString]) -> Option<&'static str> {
    let name = Path::new(command.first()?).file_name()?;
    INTERPRETERS.into_iter().find(|each| name == *each)
}

/// The installed shims, each with its folder.
fn shims() -> Vec<(&'static str, PathBuf)> {
    let Ok(agent) = env::current_exe() else { return Vec::new() };
    let folders =
        agent.parent().into_iter().flat_map(|runtime| INTERPRETERS.map(|name| (name, folder(runtime, name))));
    folders.filter(|(name, folder)| folder.join(name).is_symlink()).collect()
}

fn find(interpreter: &str, path: &OsStr) -> Option<PathBuf> {
    let is_program = |file: &PathBuf| {
        file.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    env::split_paths(path).map(|folder| folder.join(interpreter)).find(is_program)
}

/// The shims' folders to put before `path`: those of the interpreters that it has.
pub(crate) fn folders_for(path: &OsStr) -> impl Iterator<Item = PathBuf> {
    shims().into_iter().filter(|(name, _)| find(name, path).is_some()).map(|(_, folder)| folder)
}

/// Replaces this process with the image's own `interpreter`. Returns an exit code only if it cannot.
pub(crate) fn run(interpreter: &str, arguments: &[OsString], environment: &Environment) -> u8 {
    let Err(error) = exec(interpreter, arguments, environment);
    print_to_stderr(format_args!("roundel: cannot start {interpreter}: {error}"));
    CANNOT_START as u8
}

fn exec(
    interpreter: &str,
    arguments: &[OsString],
    environment: &Environment,
) -> io::Result<std::convert::Infallible> {
    // The shims are taken off the PATH, or a wrapper such as pyenv's could find them again without end.
    let shims = shims();
    let path = environment.path("PATH").unwrap_or_default();
    let others = env::split_paths(&path).filter(|folder| shims.iter().all(|(_, shim)| shim != folder));
    let path = env::join_paths(others).map_err(io::Error::other)?;
    let mut command = Command::new(find(interpreter, &path).ok_or(io::ErrorKind::NotFound)?);
    if let Some(package) = environment.path(PACKAGE_VARIABLE) {
        let old_path: Vec<_> = environment.path("PYTHONPATH").iter().flat_map(env::split_paths).collect();
        let hook =
            environment.path(protection::SNAPSHOTS_VARIABLE).map(|_| protection::hook_folder(&package));
        let missing = hook.into_iter().chain([package]).filter(|folder| !old_path.contains(folder));
        let new_path = env::join_paths(missing.chain(old_path.iter().cloned())).map_err(io::Error::other)?;
        command.env("PYTHONPATH", new_path);
    }
    Err(command.args(arguments).env("PATH", path).exec())
}
