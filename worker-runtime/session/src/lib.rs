//! One training process's part in a job, through every change of membership.
//!
//! A process has one [`Runtime`]. From `init` to `shutdown` that holds a [`Session`], which joins the
//! engine and the monitor of one membership to the process's agent. An [`ElasticLoop`] carries a
//! [`State`] from one session to the next, and into checkpoints. On the way the ranks compare its
//! [`Replicas`]. A [`ProtectedRun`] does the same for a trainer whose processes are restarted instead.
//!
//! This crate knows no framework and no Python. It reaches the script only through callbacks.

mod agent;
mod checkpointing;
mod config;
mod elastic_loop;
mod error;
pub mod launcher;
mod membership_view;
mod nccl_failures;
mod protected_run;
mod replica_checker;
mod replicas;
mod runtime;
mod session;
mod state;
mod step_counter;

pub use checkpointing::Checkpointing;
pub use config::launch_context;
pub use elastic_loop::{Action, ElasticLoop, Interruption, Recovery};
pub use error::{Error, Result};
pub use protected_run::{Next, ProtectedRun};
pub use replicas::{Distance, Replica, ReplicaKind, Replicas, checksum};
pub use runtime::{Decision, ExitCause, Runtime};
pub use session::Session;
pub use state::{AfterSync, State, Version};
