//! Who trains together. The state [`machine`] turns the agents' [`Report`]s into numbered
//! memberships and into a [`Directive`] for each agent, and the [`supervisor`] turns directives into
//! actions on one worker's processes.
//!
//! This crate opens no socket, starts no process and reads no clock, so a simulation can run all of
//! it. It knows nothing of Kubernetes or of tensors.

mod bounded_list;
mod diagnosis;
mod ids;
pub mod machine;
mod process_protocol;
mod protocol;
pub mod supervisor;

pub use diagnosis::{Counters, Diagnosis, MissingRank, Stall, timeline_socket};
pub use ids::{Attempt, MembershipId, MembershipKey, Rank, Slot, Timestamp, WorkerId};
pub use process_protocol::{AgentEvent, ProcessEvent, RankAssignment, Topology};
pub use protocol::{
    Activity, CheckpointReport, ConnectProblem, Directive, ElasticRole, ElasticStatus, Exit, ExitCause,
    Healing, Host, LastReport, Membership, Order, Process, Protection, Report, Role, Rollback, Silence,
    Throughput,
};
