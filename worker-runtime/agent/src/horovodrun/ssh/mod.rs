//! A worker on another host. All that passes between it and the launcher goes through ssh's standard
//! streams, so nothing of the user's is on a command line, and the launcher opens no port.

mod launcher;
mod protocol;
mod remote_agent;

pub(super) use launcher::Ssh;
pub(crate) use remote_agent::run_remote_agent;
