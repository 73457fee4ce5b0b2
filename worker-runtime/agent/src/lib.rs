//! Starts, watches and stops one worker's training processes. In a pod it is the container's
//! first process and takes its orders from the operator. As `horovodrun` it hosts the state
//! machine itself, and runs on other hosts through ssh.
//! It never calls Kubernetes and never sees a tensor.

mod call;
mod console;
mod heartbeat;
mod horovodrun;
mod install;
mod interface;
mod last_save;
mod output;
mod pod;
mod ports;
mod process;
mod program;
mod python_shim;
mod reception;
mod supervisor;
mod timeline;
mod warden;

pub use horovodrun::{check_horovodrun, horovodrun};
pub use pod::agent;

/// Runs an async `main` on this thread, and turns an error into a message and exit code 1.
fn run_main(program: &str, main: impl Future<Output = std::io::Result<u8>>) -> u8 {
    let outcome = tokio::runtime::Builder::new_current_thread().enable_all().build().and_then(|runtime| {
        let outcome = runtime.block_on(main);
        // A DNS look-up may still be blocking one of its threads.
        runtime.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|error| {
        output::say(format_args!("{program}: {error}"));
        1
    })
}

/// Prints what clap has to say, which may be the help, and returns the exit code for it.
fn usage(error: &clap::Error) -> u8 {
    let _ = error.print();
    error.exit_code() as u8
}
