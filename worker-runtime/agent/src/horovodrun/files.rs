//! Reads the files that a user names, up to a limit. A pipe or a device has no size to check first.

use std::fs::File;
use std::io::Read;
use std::path::Path;

/// Reads a file as UTF-8, or in the encoding that its byte order mark gives.
pub(super) fn read_text(path: &Path, max_bytes: usize) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(max_bytes as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    if bytes.len() > max_bytes {
        return Err(format!("{} is over the limit of {} MiB", path.display(), max_bytes >> 20));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
