//! Starts, watches and stops one worker's training processes. In a pod the [`agent`] is the container's
//! first process, and takes its directives from the operator. [`horovodrun`] runs the membership state
//! machine itself, with a worker on this machine and, through ssh, on others.
//!
//! What to do with the processes is decided by `roundel_membership::supervisor`. This crate does the
//! I/O for it, in `event_loop`. It never calls Kubernetes and never sees a tensor.

mod call;
mod child;
mod child_events;
mod cli;
mod command;
mod console;
mod event_loop;
#[cfg(test)]
mod fixture;
mod horovodrun;
mod install;
mod local_server;
mod orphan_reaper;
mod output;
mod peer_monitor;
mod pod;
mod ports;
mod program;
mod protection;
mod python_shim;
mod signals;
mod socket_interface;
mod timeline;

pub use cli::agent;
pub use horovodrun::{check_horovodrun, horovodrun};
