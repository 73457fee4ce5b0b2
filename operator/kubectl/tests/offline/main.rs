//! The commands that need no cluster, run as a user runs them.
#![cfg(test)]

mod convert;
mod run;

use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;

use serde_json::Value;

/// The printed objects and the standard error, or only the latter if the exit code is not 0.
fn horovod(folder: &Path, arguments: &[&str], input: &[u8]) -> Result<(Vec<Value>, String), String> {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input).and_then(|()| stdin.rewind()).unwrap();
    let output = plugin(folder).args(arguments).stdin(stdin).output().unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    if output.status.success() {
        return Ok((serde_saphyr::from_slice_multiple(&output.stdout).unwrap(), errors));
    }
    assert!(output.stdout.is_empty() && errors.starts_with("error: "), "{errors}");
    Err(errors)
}

fn plugin(folder: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kubectl-horovod"));
    command.current_dir(folder).env_clear().env("KUBECONFIG", "absent").env("FROM_HERE", "yes");
    command
}

#[track_caller]
fn assert_mentions(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

#[test]
fn a_closed_pipe_ends_the_command_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = plugin(Path::new("tests")).args(["convert", "mpijob.yaml"]).stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(141), vec![]));
}

#[test]
fn a_missing_kubeconfig_is_named() {
    let error = horovod(Path::new("."), &["status", "net", "--kubeconfig", "nowhere.conf"], b"").unwrap_err();
    assert_mentions(&error, "nowhere.conf");
}

#[test]
fn a_kubeconfig_with_no_end_is_refused() {
    let error = horovod(Path::new("."), &["status", "net", "--kubeconfig", "/dev/zero"], b"").unwrap_err();
    assert_mentions(&error, "/dev/zero is over the limit of 16 MiB");
}
