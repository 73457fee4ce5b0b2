//! One rank's links to all the others: how they are opened, and how a thread waits on them.

mod config;
mod links;
mod setup;
mod spin;
mod waiter;

pub use config::{ConnectProblem, MeshConfig, WaitPolicy};
pub use links::Mesh;
pub(crate) use waiter::Waiter;
