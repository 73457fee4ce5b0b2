//! `kubectl horovod`: runs a script as a `HorovodJob`, explains a job, shows its logs and its timeline,
//! has it save, and converts `MPIJob`s. It needs only the API server, and knows the operator only by the
//! status that it writes.

mod checkpoint;
mod cluster;
mod convert;
mod error;
mod input;
mod kubeconfig;
mod logs;
mod members;
mod names;
mod rank_zero;
mod run;
mod schema;
mod status;
mod terminal;
mod timeline;
mod yaml;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::cluster::Connection;
use crate::error::{Error, Result, refuse};

/// What a shell shows for a program that SIGPIPE has ended.
const CLOSED_PIPE: u8 = 141;

/// Run and inspect HorovodJobs
#[derive(Parser)]
#[command(name = "kubectl-horovod", bin_name = "kubectl horovod", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Command {
    /// Run a local script as a job, without building an image
    Run(Box<run::Run>),
    /// Show a job's ranks, nodes and progress, and why it waits or has failed
    Status(status::Status),
    /// Print the output of all ranks, or of one
    Logs(logs::Logs),
    /// Record a few seconds of a running job's collectives, as a trace that Perfetto opens
    Timeline(timeline::Timeline),
    /// Make a running job save a checkpoint now, and wait until it is stored
    Checkpoint(checkpoint::Checkpoint),
    /// Turn Kubeflow MPIJobs into HorovodJobs, or say what stands in the way
    Convert(convert::Convert),
}

async fn execute(Arguments { command, connection }: Arguments) -> Result<()> {
    match command {
        Command::Run(run) => run.execute(&connection).await,
        Command::Status(status) => status.execute(&connection.open().await?).await,
        Command::Logs(logs) => logs.execute(&connection.open().await?).await,
        Command::Timeline(timeline) => timeline.execute(&connection).await,
        Command::Checkpoint(checkpoint) => checkpoint.execute(&connection).await,
        Command::Convert(_) if connection.namespace.is_some() => {
            refuse!("convert keeps each object's own namespace. Give --namespace to `kubectl apply` instead.")
        }
        Command::Convert(convert) => convert.execute(),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match execute(Arguments::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(Error::Output(error)) if error.kind() == ErrorKind::BrokenPipe => CLOSED_PIPE.into(),
        Err(error) => {
            terminal::say(&format!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}
