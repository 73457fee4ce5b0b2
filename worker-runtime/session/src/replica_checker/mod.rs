//! Compares the ranks' replicas, and heals those that have parted from the majority.
//!
//! One small allreduce of a digest shows that all agree. Only otherwise do they look closer, and every
//! rank then derives the same verdict from the same gathered findings.

mod checker;
mod comparison;
mod finding;
mod verdict;

pub(crate) use checker::{Occasion, ReplicaChecker};
