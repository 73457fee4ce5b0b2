//! A secret that only this user's processes can read, on every node that shares the home folder.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use roundel_net::random_secret;

use crate::{Error, Result};

pub(super) const KEY_ADVICE: &str =
    "Set HOROVOD_SECRET_KEY to the same secret on every rank, if the nodes share no home folder.";
const GROUP_AND_OTHERS: u32 = 0o077;

/// The first process to ask makes the key.
pub(super) fn user_key() -> Result<String> {
    let folder = std::env::home_dir().unwrap_or_else(|| "/".into()).join(".roundel");
    let path = folder.join("key");
    read_or_create(&folder, &path).map_err(|error| {
        Error::InvalidLaunch(format!(
            "The ranks' key in {} cannot be used: {error}. {KEY_ADVICE}",
            path.display()
        ))
    })
}

fn read_or_create(folder: &Path, path: &Path) -> io::Result<String> {
    if !path.exists() {
        unless_it_exists(DirBuilder::new().mode(0o700).create(folder))?;
        // A link appears whole and only once, on NFS too.
        let draft = folder.join(format!("key.{}", random_secret()?));
        let linked = write_key(&draft).and_then(|()| unless_it_exists(fs::hard_link(&draft, path)));
        let _ = fs::remove_file(draft);
        linked?;
    }
    if path.metadata()?.permissions().mode() & GROUP_AND_OTHERS != 0 {
        return Err(io::Error::other("others may read or change it, so delete it"));
    }
    fs::read_to_string(path)
}

fn write_key(path: &Path) -> io::Result<()> {
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all((random_secret()? + &random_secret()?).as_bytes())?;
    file.sync_all()
}

/// Another rank may have been quicker.
fn unless_it_exists(created: io::Result<()>) -> io::Result<()> {
    match created {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        created => created,
    }
}
