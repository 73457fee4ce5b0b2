//! `roundel-agent`, as the operator starts it in a worker pod.

use std::ffi::OsString;
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, Parser};
use roundel_rendezvous::Client;

use crate::console::Console;
use crate::install::{self, HOROVODRUN};
use crate::last_save::DEFAULT_GRACE_PERIOD;
use crate::output::say;
use crate::program::Program;
use crate::python_shim;
use crate::supervisor::{Ending, Setting, Supervisor};

/// Lets the last report reach the operator.
const FAREWELL: Duration = Duration::from_millis(200);
/// For an image that sets none.
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Roundel's agent. The operator starts it in each worker pod.
#[derive(Parser)]
#[command(name = "roundel-agent", version)]
enum Command {
    /// Copy the agent and the Python package into a folder
    Install { folder: PathBuf },
    /// Join a job and run its command in each slot
    Run(Run),
    /// Print a timeline of the next seconds, from the rank 0 that runs in this pod
    Timeline {
        /// The port on which rank 0 accepts its peers
        #[arg(long)]
        port: u16,
        /// How long to record
        #[arg(long)]
        seconds: u32,
    },
    /// Be a worker of the horovodrun at the other end of the standard streams
    #[command(hide = true)]
    Remote,
}

/// A job keeps its agent through operator upgrades, so these variables are permanent.
#[derive(Args)]
struct Run {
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
    #[arg(long, env = python_shim::PACKAGE_VARIABLE)]
    python_path: Option<OsString>,
    /// The pod's terminationGracePeriodSeconds, which a last checkpoint may take
    #[arg(long, env = "ROUNDEL_GRACE_SECONDS", default_value_t = DEFAULT_GRACE_PERIOD.as_secs())]
    grace_seconds: u64,
    /// The training command
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Runs `roundel-agent` with these arguments, the program's name first, and returns its exit code.
pub fn agent(arguments: Vec<OsString>) -> u8 {
    if let Some(interpreter) = python_shim::interpreter(&arguments) {
        return python_shim::run(interpreter, &arguments[1..]);
    }
    if is_horovodrun(&arguments) {
        return crate::horovodrun(&arguments, vec!["roundel-agent".into(), "remote".into()]).unwrap_or_else(
            || {
                say(format_args!(
                    "horovodrun: for that report, run: python -m horovod.runner.launch --check-build"
                ));
                0
            },
        );
    }
    match Command::try_parse_from(arguments) {
        Ok(Command::Install { folder }) => {
            crate::run_main("roundel", async { install::install(&folder).map(|()| 0) })
        }
        Ok(Command::Timeline { port, seconds }) => {
            crate::run_main("roundel", async { crate::timeline::print(port, seconds).map(|()| 0) })
        }
        Ok(Command::Run(run)) => crate::run_main("roundel", run.run()),
        Ok(Command::Remote) => crate::run_main("horovodrun", crate::horovodrun::ssh::worker::run()),
        Err(error) => crate::usage(&error),
    }
}

impl Run {
    async fn run(self) -> io::Result<u8> {
        let client = Client::new(self.rendezvous.clone(), &self.authority, self.job, self.token_file)
            .map_err(|error| io::Error::other(format!("cannot use the operator's certificate: {error}")))?;
        // A lone process's lines stay as they are, for log parsers.
        let outlet = Arc::new(Console { tags: self.slots > 1, ..Console::default() });
        let mut program =
            Program { command: self.command, environment: Vec::new(), hostname: None, call: None, outlet };
        if let Some(folder) = self.python_path {
            put_first(&mut program, "PYTHONPATH", folder, None);
        }
        if python_shim::interpreter(&program.command).is_none() {
            let path = program.variable("PATH").unwrap_or_else(|| USUAL_PATH.into());
            for folder in python_shim::folders_for(&path) {
                put_first(&mut program, "PATH", folder.into(), Some(USUAL_PATH));
            }
        }
        if let Some(folder) = install::commands() {
            if is_horovodrun(&program.command) {
                program.command[0] = folder.join(HOROVODRUN).into();
            }
            put_first(&mut program, "PATH", folder.into(), Some(USUAL_PATH));
        }
        let (supervisor, uplink) = Supervisor::new(program, self.address, self.slots, Setting::Pod)?;
        tokio::spawn(client.run(uplink, move |outcome| match outcome {
            Ok(()) => say(format_args!("roundel: connected to the operator")),
            Err(error) => say(format_args!(
                "roundel: no contact with the operator at {}, still trying: {error}",
                self.rendezvous
            )),
        }));
        let ending = supervisor.with_grace_period(Duration::from_secs(self.grace_seconds)).run().await?;
        if matches!(ending, Ending::Signalled(_)) {
            tokio::time::sleep(FAREWELL).await;
        }
        Ok(ending.exit_code())
    }
}

fn is_horovodrun(command: &[OsString]) -> bool {
    command.first().and_then(|program| Path::new(program).file_name()).is_some_and(|name| name == HOROVODRUN)
}

/// The image may set such a list, which only the running container can see.
fn put_first(program: &mut Program, variable: &str, mut list: OsString, default: Option<&str>) {
    if let Some(rest) = program.variable(variable).filter(|rest| !rest.is_empty()).or(default.map(Into::into))
    {
        list.extend([":".into(), rest]);
    }
    program.set(variable, list);
}
