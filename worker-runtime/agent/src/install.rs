//! The init container's work. Its image has no shell and no `cp`.

use std::path::Path;
use std::{fs, io};

/// Copies the folder that holds this program, the Python package included, into `target`.
pub(crate) fn install(target: &Path) -> io::Result<()> {
    let program = std::env::current_exe()?;
    copy_tree(program.parent().ok_or(io::ErrorKind::NotFound)?, target).map_err(|error| {
        io::Error::other(format!("cannot copy the runtime to {}: {error}", target.display()))
    })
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
