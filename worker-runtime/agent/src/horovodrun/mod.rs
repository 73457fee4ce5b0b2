//! `horovodrun`: workers on this machine and on others, with the membership state machine beside them.

mod blacklist;
mod discovery;
mod driver;
mod entry;
mod failure;
mod files;
mod hosts;
mod in_job;
mod launch;
mod options;
mod pool;
mod restarts;
pub(crate) mod ssh;
mod variables;

pub use entry::{check_horovodrun, horovodrun};
