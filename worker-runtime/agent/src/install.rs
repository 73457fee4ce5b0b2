//! `roundel-agent install`, with which the init container injects the runtime. Its image has no `cp`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::python_shim::{self, INTERPRETERS};

/// The agent is `horovodrun` too, when it is called by that name.
pub(crate) const HOROVODRUN: &str = "horovodrun";
const COMMANDS_FOLDER: &str = "bin";

pub(crate) fn is_horovodrun(command: &[OsString]) -> bool {
    command.first().and_then(|program| Path::new(program).file_name()).is_some_and(|name| name == HOROVODRUN)
}

/// The folder with only `horovodrun` and `horovod-checkpoint`, if this program has been installed by [`install`].
pub(crate) fn commands_folder() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.with_file_name(COMMANDS_FOLDER))
        .filter(|folder| folder.join(HOROVODRUN).is_symlink())
}

/// Copies the folder that holds this program, the Python package included, into `target`.
pub(crate) fn install(target: &Path) -> io::Result<()> {
    let program = std::env::current_exe()?;
    let (folder, name) = program.parent().zip(program.file_name()).ok_or(io::ErrorKind::NotFound)?;
    let install = || {
        copy_tree(folder, target)?;
        link(&target.join(COMMANDS_FOLDER), HOROVODRUN, &Path::new("..").join(name))?;
        INTERPRETERS.into_iter().try_for_each(|interpreter| {
            link(&python_shim::folder(target, interpreter), interpreter, &Path::new("../..").join(name))
        })
    };
    install().map_err(|error| {
        io::Error::other(format!("cannot copy the runtime to {}: {error}", target.display()))
    })
}

fn link(folder: &Path, name: &str, agent: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    match std::os::unix::fs::symlink(agent, folder.join(name)) {
        // An init container may run again.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result,
    }
}

fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            copy_tree(&entry.path(), &to.join(entry.file_name()))?;
        } else {
            fs::copy(entry.path(), to.join(entry.file_name()))?;
        }
    }
    Ok(())
}
