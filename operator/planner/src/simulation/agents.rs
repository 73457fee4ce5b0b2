//! The workers. Each runs the real supervisor, and only its training processes are models.

mod agent;
mod process;
mod scripts;

pub(super) use agent::Agent;
