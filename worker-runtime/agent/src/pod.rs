//! `roundel-agent run`: the first process of a worker pod.

use std::ffi::OsString;
use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use roundel_membership::supervisor::{DEFAULT_GRACE_PERIOD, Mode, Outcome};
use roundel_rendezvous::Client;
use tracing::warn;

use crate::console::Console;
use crate::event_loop::EventLoop;
use crate::install::{self, HOROVODRUN};
use crate::program::{PACKAGE_VARIABLE, Program};
use crate::python_shim;

/// How long the agent stays after a signal has ended its processes, so that its last report gets out.
const LAST_REPORT_DELAY: Duration = Duration::from_millis(200);
/// The PATH for an image that sets none.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The operator sets these variables. A job keeps its agent through operator upgrades, so their names
/// are permanent.
#[derive(Args)]
pub(crate) struct PodSettings {
    /// The rendezvous, as host:port
    #[arg(long, env = "ROUNDEL_RENDEZVOUS")]
    rendezvous: String,
    /// The rendezvous's CA certificate, as PEM
    #[arg(long, env = "ROUNDEL_CA")]
    authority: String,
    /// The job's UID
    #[arg(long, env = "ROUNDEL_JOB_UID")]
    job: String,
    /// The file with this pod's token
    #[arg(long, env = "ROUNDEL_TOKEN_FILE")]
    token_file: PathBuf,
    /// This pod's IP address
    #[arg(long, env = "ROUNDEL_POD_IP")]
    address: IpAddr,
    /// How many processes to run
    #[arg(long, env = "ROUNDEL_SLOTS", value_parser = clap::value_parser!(u16).range(1..=256))]
    slots: u16,
    /// A folder to put first on the processes' PYTHONPATH
    #[arg(long, env = PACKAGE_VARIABLE)]
    python_path: Option<OsString>,
    /// The pod's terminationGracePeriodSeconds, which a last checkpoint may take
    #[arg(long, env = "ROUNDEL_GRACE_SECONDS", default_value_t = DEFAULT_GRACE_PERIOD.as_secs())]
    grace_seconds: u64,
    /// The training command
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Runs the pod's processes as the operator directs, and returns the container's exit code.
pub(crate) async fn run(settings: PodSettings) -> io::Result<u8> {
    let program = program(&settings);
    let PodSettings { rendezvous, authority, job, token_file, address, slots, grace_seconds, .. } = settings;
    let client = Client::new(rendezvous.clone(), &authority, job, token_file)
        .map_err(|error| io::Error::other(format!("cannot use the operator's certificate: {error}")))?;
    let mode = Mode::Pod { grace_period: Duration::from_secs(grace_seconds) };
    let (event_loop, connection) = EventLoop::new(program, address, slots, mode)?;
    tokio::spawn(client.run(connection, move |result| match result {
        // Success has the level of the failures, so that a log which shows an outage also shows its end.
        Ok(()) => warn!("connected to the operator"),
        Err(error) => warn!("no contact with the operator at {rendezvous}, still trying: {error}"),
    }));
    let outcome = event_loop.run().await?;
    if let Outcome::Signalled(_) = outcome {
        tokio::time::sleep(LAST_REPORT_DELAY).await;
    }
    Ok(outcome.exit_code())
}

/// The pod's command, with the injected runtime first on its search paths.
fn program(settings: &PodSettings) -> Program {
    // The lines of a lone process get no tag, so that log parsers see them as they were printed.
    let console = Console { tags: settings.slots > 1, ..Console::default() };
    let mut program = Program::new(settings.command.clone(), Vec::new(), Arc::new(console));
    if let Some(folder) = &settings.python_path {
        prepend(&mut program, "PYTHONPATH", folder.clone(), None);
    }
    if python_shim::interpreter(&program.command).is_none() {
        let path = program.variable("PATH").unwrap_or_else(|| DEFAULT_PATH.into());
        for folder in python_shim::folders_for(&path) {
            prepend(&mut program, "PATH", folder.into(), Some(DEFAULT_PATH));
        }
    }
    if let Some(folder) = install::commands_folder() {
        if install::is_horovodrun(&program.command) {
            program.command[0] = folder.join(HOROVODRUN).into();
        }
        prepend(&mut program, "PATH", folder.into(), Some(DEFAULT_PATH));
    }
    program
}

/// Puts a folder first on a search path. The operator cannot do this, because the image may set the
/// variable, and only the running container sees that value.
fn prepend(program: &mut Program, variable: &str, folder: OsString, default: Option<&str>) {
    let mut path = folder;
    if let Some(rest) = program.variable(variable).or(default.map(Into::into)) {
        path.extend([":".into(), rest]);
    }
    program.set(variable, path);
}
