//! Reads what a user hands over, up to a limit. A pipe or a device has no size to check first.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::error::{Error, Result, refuse};

pub fn read_file(path: &Path, max_bytes: usize) -> Result<String> {
    let name = path.display().to_string();
    read(File::open(path).map_err(|error| unreadable(&name, &error))?, &name, max_bytes)
}

/// The text is in UTF-8, or in whatever a byte order mark says.
pub fn read(source: impl Read, name: &str, max_bytes: usize) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(max_bytes as u64 + 1).read_to_end(&mut bytes).map_err(|error| unreadable(name, &error))?;
    if bytes.len() > max_bytes {
        refuse!("{name} is over the limit of {} MiB", max_bytes >> 20);
    }
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        refuse!("{name} is not valid {}. Save it as UTF-8.", encoding.name());
    }
    Ok(text.into_owned())
}

fn unreadable(name: &str, error: &io::Error) -> Error {
    Error::Refused(format!("cannot read {name}: {error}"))
}
