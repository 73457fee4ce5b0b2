//! `roundel-agent`, as the operator starts it in a worker pod.

use std::ffi::OsString;
use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser};
use roundel_rendezvous::Client;

use crate::output::say;
use crate::supervisor::{Ending, Program, Setting, Supervisor};

/// Lets the last report reach the operator.
const FAREWELL: Duration = Duration::from_millis(200);

/// Roundel's agent. The operator starts it in each worker pod.
#[derive(Parser)]
#[command(name = "roundel-agent", version)]
enum Command {
    /// Copy the agent and the Python package into a folder
    Install { folder: PathBuf },
    /// Join a job and run its command in each slot
    Run(Run),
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
    #[arg(long, env = "ROUNDEL_PYTHON_PATH")]
    python_path: Option<OsString>,
    /// The training command
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Runs `roundel-agent` with these arguments, the program's name first, and returns its exit code.
pub fn agent(arguments: Vec<OsString>) -> u8 {
    match Command::try_parse_from(arguments) {
        Ok(Command::Install { folder }) => {
            crate::run_main("roundel", async { crate::install::install(&folder).map(|()| 0) })
        }
        Ok(Command::Run(run)) => crate::run_main("roundel", run.run()),
        Err(error) => crate::usage(&error),
    }
}

impl Run {
    async fn run(self) -> io::Result<u8> {
        let client = Client::new(self.rendezvous.clone(), &self.authority, self.job, self.token_file)
            .map_err(|error| io::Error::other(format!("cannot use the operator's certificate: {error}")))?;
        let program = Program {
            command: self.command,
            environment: self.python_path.into_iter().map(python_path).collect(),
            // A lone process's lines stay as they are, for log parsers.
            tag_output: self.slots > 1,
            announce_starts: true,
        };
        let (supervisor, uplink) = Supervisor::new(program, self.address, self.slots, Setting::Pod)?;
        tokio::spawn(client.run(uplink, move |outcome| match outcome {
            Ok(()) => say(format_args!("roundel: connected to the operator")),
            Err(error) => say(format_args!(
                "roundel: no contact with the operator at {}, still trying: {error}",
                self.rendezvous
            )),
        }));
        let ending = supervisor.run().await?;
        if matches!(ending, Ending::Signalled(_)) {
            tokio::time::sleep(FAREWELL).await;
        }
        Ok(ending.exit_code())
    }
}

/// The image may set `PYTHONPATH`, which only the running container can see.
fn python_path(mut first: OsString) -> (&'static str, OsString) {
    if let Some(rest) = std::env::var_os("PYTHONPATH").filter(|rest| !rest.is_empty()) {
        first.extend([":".into(), rest]);
    }
    ("PYTHONPATH", first)
}
