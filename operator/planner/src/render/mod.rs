//! What a job's owner sees, as a pure function of its state.

pub(crate) mod conditions;
pub(crate) mod message;
mod status;

pub use status::{all_members, render};
