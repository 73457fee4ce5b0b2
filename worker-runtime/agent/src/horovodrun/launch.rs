//! Runs a job from its first worker to its last exit: the I/O around the [`Driver`].

use std::io;
use std::sync::Arc;

use roundel_config::Environment;
use roundel_membership::supervisor::{Outcome, Signal};
use roundel_net::random_secret;

use super::discovery;
use super::driver::Driver;
use super::options::Options;
use super::pool::WorkerPool;
use super::restarts::Restarts;
use super::ssh::Ssh;
use crate::console::Console;
use crate::program::Program;
use crate::protection::NOMINAL_SIZE_VARIABLE;
use crate::signals::{self, SignalListener};

const RUN_ID_VARIABLE: &str = "ROUNDEL_RUN_ID";

/// Returns the launcher's exit code, or why the job has failed.
pub(super) async fn run(
    options: Options,
    remote_command: Vec<String>,
    environment: &Environment,
) -> io::Result<u8> {
    if options.call_folder.is_some() {
        end_with_caller()?;
    }
    let mut hosts = discovery::watch(&options).await?;
    let ssh = Ssh::new(&options, remote_command, environment);
    let options = Arc::new(options);
    let program = program(&options)?;
    let mut driver = Driver::new(options.clone(), Restarts::new(&options, &program)?, random_secret()?);
    let mut pool = WorkerPool::new(program, options, ssh);
    // Each worker hears a signal too, and passes it on to its processes.
    let mut signals = SignalListener::new()?;
    let signal = loop {
        let wake_at = driver.decide(&mut pool, &hosts.borrow_and_update())?;
        if driver.is_finished() {
            break None;
        }
        let wait = wake_at.map(|time| roundel_rendezvous::now().until(time));
        tokio::select! {
            biased;
            signal = signals.next() => break Some(signal),
            () = pool.changed() => {}
            Ok(()) = hosts.changed() => {}
            () = tokio::time::sleep(wait.unwrap_or_default()), if wait.is_some() => {}
        }
    };
    pool.join().await?;
    match (signal, driver.into_failure()) {
        (Some(signal), _) => Ok(Outcome::Signalled(signal).exit_code()),
        (None, Some(failure)) => Err(io::Error::other(failure.to_string())),
        (None, None) => Ok(0),
    }
}

fn program(options: &Options) -> io::Result<Program> {
    if let Some(folder) = &options.output_filename {
        std::fs::create_dir_all(folder).map_err(|error| {
            io::Error::other(format!("cannot make the folder {}: {error}", folder.display()))
        })?;
    }
    let console = Console {
        tags: true,
        timestamps: options.prefix_output_with_timestamp,
        log_folder: options.output_filename.clone(),
        result_folder: options.call_folder.clone(),
        ..Console::default()
    };
    let mut program = Program::new(options.command.clone(), options.variables.clone(), Arc::new(console));
    if let Some(folder) = &options.call_folder {
        program.call = Some(std::fs::read(folder.join("call"))?.into());
    }
    if program.variable(RUN_ID_VARIABLE).is_none() {
        program.set(RUN_ID_VARIABLE, format!("local.{}", &random_secret()?[..8]));
    }
    // The processes of a restart need not wait for the lease of those before them.
    program.set("ROUNDEL_LAUNCH", random_secret()?);
    if program.variable(NOMINAL_SIZE_VARIABLE).is_none() {
        program.set(NOMINAL_SIZE_VARIABLE, options.initial_processes().to_string());
    }
    Ok(program)
}

/// Ends the job when the caller of `horovod.run` dies. That holds our standard input open while it lives.
fn end_with_caller() -> io::Result<()> {
    std::thread::Builder::new().name("roundel-caller".into()).spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        signals::raise(Signal::Terminate);
    })?;
    Ok(())
}
