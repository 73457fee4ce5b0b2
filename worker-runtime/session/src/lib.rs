//! One process's part in a job. A [`Session`] joins an engine and its monitor to the agent that
//! started the process, and follows the job from one membership to the next.

mod agent;
mod session;
mod streak;

pub use agent::{CheckpointRole, RankSource};
pub use session::Session;
