//! The command line of `roundel-agent`. Under other names the same program is `horovodrun` or `python`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;

use clap::Parser;
use roundel_config::Environment;
use roundel_rendezvous::checkpoint_request;

use crate::command::{block_on, exit_code, init_logging, print_to_stderr, print_usage};
use crate::horovodrun::{self, ssh};
use crate::pod::{self, PodSettings};
use crate::{install, python_shim, timeline};

/// Roundel's agent. The operator starts it in each worker pod.
#[derive(Parser)]
#[command(name = "roundel-agent", version)]
enum Command {
    /// Copy the agent and the Python package into a folder
    Install { folder: PathBuf },
    /// Join a job and run its command in each slot
    Run(PodSettings),
    /// Print a timeline of the next seconds, from the rank 0 that runs in this pod
    Timeline {
        /// The port on which rank 0 accepts its peers
        #[arg(long)]
        port: u16,
        /// How long to record
        #[arg(long)]
        seconds: u32,
    },
    /// Have the rank 0 that runs in this pod save its next commit, and print the step that it has reached
    Checkpoint {
        /// The port on which rank 0 accepts its peers
        #[arg(long)]
        port: u16,
    },
    /// Be a worker of the horovodrun at the other end of the standard streams
    #[command(hide = true)]
    Remote,
}

/// Runs `roundel-agent` with these arguments, the program's name first, and returns its exit code.
pub fn agent(arguments: Vec<OsString>) -> u8 {
    if install::is_horovodrun(&arguments) {
        let remote_command = vec!["roundel-agent".into(), "remote".into()];
        return horovodrun::horovodrun(&arguments, remote_command).unwrap_or_else(|| {
            print_to_stderr(
                "horovodrun: for that report, run: python -m horovod.runner.launch --check-build",
            );
            0
        });
    }
    let environment = Environment::of_process();
    if let Some(interpreter) = python_shim::interpreter(&arguments) {
        return python_shim::run(interpreter, &arguments[1..], &environment);
    }
    match Command::try_parse_from(arguments) {
        Ok(Command::Install { folder }) => exit_code("roundel", install::install(&folder).map(|()| 0)),
        Ok(Command::Timeline { port, seconds }) => {
            exit_code("roundel", timeline::print(port, seconds).map(|()| 0))
        }
        Ok(Command::Checkpoint { port }) => {
            let printed = checkpoint_request::send(port).and_then(|step| writeln!(io::stdout(), "{step}"));
            exit_code("roundel", printed.map(|()| 0))
        }
        Ok(Command::Run(settings)) => {
            init_logging(&environment);
            exit_code("roundel", block_on(pod::run(settings)))
        }
        // It starts its logging once the launcher has sent the job's variables.
        Ok(Command::Remote) => exit_code("horovodrun", block_on(ssh::run_remote_agent(&environment))),
        Err(error) => print_usage(&error),
    }
}
