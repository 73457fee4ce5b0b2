//! Gives a process its one checkpointer.

use std::io;
use std::sync::Arc;

use roundel_checkpoint::{Checkpointer, Serializer, Settings};
use roundel_rendezvous::checkpoint_request;

use crate::{Error, Result, Runtime, Session, State};

const SECOND_STATE: &str =
    "a run has one state, and elastic.run was given a second. Put all values into the first";

/// Asks a loop to keep checkpoints.
pub struct Checkpointing {
    /// Where and when. Only those of a process's first loop count.
    pub settings: Settings,
    /// How.
    pub serializer: Box<dyn Serializer>,
}

pub(crate) fn set_up_checkpointer(
    runtime: &Arc<Runtime>,
    session: &Session,
    state: &dyn State,
    Checkpointing { settings, serializer }: Checkpointing,
) -> Result<()> {
    let existing = runtime.checkpointer.get();
    let obstacle = match existing {
        Some(checkpointer) if !checkpointer.saves(state.last_commit()) => Some(SECOND_STATE.into()),
        _ => serializer.export_obstacle()?,
    };
    if let Some(obstacle) = obstacle {
        return Err(Error::Checkpoint(roundel_checkpoint::Error::Incomplete(obstacle)));
    }
    let agent = session.agent().clone();
    match existing {
        Some(checkpointer) => checkpointer.attach(agent),
        None => {
            runtime.commit_locally(state)?;
            let is_in_pod = settings.job_uid.is_some();
            let checkpointer = Checkpointer::new(
                settings,
                serializer,
                state.holding()?,
                state.last_commit().clone(),
                agent,
                runtime.interrupt,
            )?;
            runtime.checkpointer.get_or_init(|| checkpointer);
            if is_in_pod && let Err(error) = serve_checkpoint_requests(runtime.clone(), session) {
                tracing::warn!("`kubectl horovod checkpoint` cannot reach this process: {error}");
            }
        }
    }
    Ok(())
}

/// Every rank listens, since any may become rank 0.
fn serve_checkpoint_requests(runtime: Arc<Runtime>, session: &Session) -> io::Result<()> {
    let listener = checkpoint_request::Listener::open(session.agent().listener.local_addr()?.port())?;
    let save = move || {
        let step = runtime.progress().step;
        if let Some(checkpointer) = runtime.checkpointer.get() {
            checkpointer.request_save(step);
        }
        step
    };
    std::thread::Builder::new().name("roundel-requests".into()).spawn(move || listener.serve(save))?;
    Ok(())
}
