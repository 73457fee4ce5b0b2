//! Finds the kubeconfig as kubectl does. The client's own reader has no limit on a file's size.

use std::env;
use std::path::{Path, PathBuf};

use kube::config::Kubeconfig;

use crate::error::{Error, Result};
use crate::input;

const MAX_KUBECONFIG_BYTES: usize = 16 << 20;

/// The given file, or else those in `KUBECONFIG`, or else `~/.kube/config`.
pub fn read(given: Option<&Path>) -> Result<Kubeconfig> {
    let listed = env::var_os("KUBECONFIG").unwrap_or_default();
    let mut paths: Vec<PathBuf> = match given {
        Some(path) => vec![path.into()],
        None => env::split_paths(&listed).filter(|path| !path.as_os_str().is_empty()).collect(),
    };
    if paths.is_empty() {
        paths.push(env::home_dir().unwrap_or_default().join(".kube/config"));
    }
    paths.iter().try_fold(Kubeconfig::default(), |merged, path| {
        let text = input::read_file(path, MAX_KUBECONFIG_BYTES)?;
        // Only `read_from` resolves the relative paths in a file, but a pipe cannot be read twice.
        let config = if path.is_file() { Kubeconfig::read_from(path) } else { Kubeconfig::from_yaml(&text) };
        config
            .and_then(|config| merged.merge(config))
            .map_err(|error| Error::Refused(format!("{}: {error}", path.display())))
    })
}
