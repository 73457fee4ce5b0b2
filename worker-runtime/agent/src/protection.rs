//! What a worker gives the scripts of a job that restarts as a whole: torchrun's variables, the hook
//! that attaches to their trainers, and memory and pipes that outlive their processes.
//!
//! A process opens those through `/proc`, so they reach it through any wrapper that keeps its variables.

use std::ffi::OsString;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use roundel_membership::{Attempt, Directive, Order, RankAssignment};

use crate::program::{PACKAGE_VARIABLE, Program, Variables, environment_with};

/// The switch that turns all this off.
const SWITCH: &str = "ROUNDEL_PROTECT";
/// Its presence tells the hook, and a shim, that the job is protected.
pub(crate) const SNAPSHOTS_VARIABLE: &str = "ROUNDEL_SNAPSHOTS";
/// How many ranks a trainer's global batch is meant for.
pub(crate) const NOMINAL_SIZE_VARIABLE: &str = "ROUNDEL_NOMINAL_SIZE";

/// The folder with the `sitecustomize` module, within the folder that has the `horovod` package.
pub(crate) fn hook_folder(packages: &Path) -> PathBuf {
    packages.join("horovod/_startup")
}

/// Whether the user has left protection on.
pub(crate) fn is_enabled(program: &Program) -> io::Result<bool> {
    Ok(environment_with(&program.variables).flag(SWITCH).map_err(io::Error::other)?.unwrap_or(true))
}

pub(crate) fn has_checkpoints(program: &Program) -> bool {
    program.variable("ROUNDEL_CHECKPOINT").is_some()
}

/// A reader sees its end when it is dropped, and when the agent dies.
struct Lifetime {
    reader: PipeReader,
    _writer: PipeWriter,
}

impl Lifetime {
    fn new() -> io::Result<Self> {
        io::pipe().map(|(reader, writer)| Self { reader, _writer: writer })
    }
}

pub(crate) struct Protector {
    /// A kill may tear the one that is being written.
    snapshots: [OwnedFd; 2],
    worker: Lifetime,
    attempt: Option<(Attempt, Lifetime)>,
}

impl Protector {
    /// There is none if the user has turned protection off, or the system lacks what it needs.
    pub(crate) fn new(program: &Program) -> io::Result<Option<Self>> {
        if !is_enabled(program)? {
            return Ok(None);
        }
        let (Some(first), Some(second)) = (anonymous_file()?, anonymous_file()?) else { return Ok(None) };
        Ok(Some(Self { snapshots: [first, second], worker: Lifetime::new()?, attempt: None }))
    }

    /// Ends what was to last for an attempt, once that is over.
    pub(crate) fn follow(&mut self, directive: &Directive) {
        self.attempt.take_if(
            |(current, _)| !matches!(directive.order, Order::Run { attempt, .. } if attempt == *current),
        );
    }

    /// What a process gets on top of its other variables. That is nothing in a job that is neither elastic
    /// nor has checkpoints.
    pub(crate) fn variables_for(
        &mut self,
        program: &Program,
        assignment: &RankAssignment,
        attempt: Attempt,
    ) -> io::Result<Variables> {
        let elastic = assignment.membership.elastic;
        let packages = program.variable(PACKAGE_VARIABLE);
        let Some(packages) = packages.filter(|_| elastic.is_some() || has_checkpoints(program)) else {
            return Ok(Vec::new());
        };
        let lifetime = match self.attempt.take() {
            Some((current, lifetime)) if current == attempt => lifetime,
            _ => Lifetime::new()?,
        };
        let (_, lifetime) = self.attempt.insert((attempt, lifetime));

        let mut python_path = hook_folder(packages.as_ref()).into_os_string();
        if let Some(rest) = program.variable("PYTHONPATH") {
            python_path.extend([":".into(), rest]);
        }
        let topology = assignment.topology();
        let desired = elastic.map_or(0, |role| role.desired_workers * topology.local_size);
        let nominal_size = program.variable(NOMINAL_SIZE_VARIABLE);
        let variables: [(&str, OsString); 8] = [
            ("PYTHONPATH", python_path),
            (SNAPSHOTS_VARIABLE, self.snapshots.each_ref().map(path_of).join(":").into()),
            ("ROUNDEL_WORKER_PIPE", path_of(&self.worker.reader).into()),
            ("ROUNDEL_ATTEMPT_PIPE", path_of(&lifetime.reader).into()),
            (NOMINAL_SIZE_VARIABLE, nominal_size.unwrap_or(desired.max(topology.size).to_string().into())),
            ("TORCHELASTIC_RUN_ID", program.variable("ROUNDEL_RUN_ID").unwrap_or("none".into())),
            ("TORCHELASTIC_RESTART_COUNT", attempt.0.saturating_sub(1).to_string().into()),
            ("ROLE_NAME", "default".into()),
        ];
        Ok(variables.map(|(name, value)| (name.into(), value)).into())
    }
}

fn path_of(file: &impl AsFd) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_fd().as_raw_fd())
}

/// It takes no memory until it is written, and leaves nothing behind.
#[cfg(target_os = "linux")]
fn anonymous_file() -> io::Result<Option<OwnedFd>> {
    Ok(Some(rustix::fs::memfd_create("roundel-snapshot", rustix::fs::MemfdFlags::CLOEXEC)?))
}

#[cfg(not(target_os = "linux"))]
fn anonymous_file() -> io::Result<Option<OwnedFd>> {
    Ok(None)
}
