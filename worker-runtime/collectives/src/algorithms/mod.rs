//! One file per algorithm. An allreduce of `S` bytes among `n` ranks costs:
//!
//! | algorithm | steps | bytes sent by a rank |
//! | --- | --- | --- |
//! | recursive doubling | log n | S log n |
//! | halving-doubling | 2 log n | 2S (n − 1) / n |
//! | ring | 2 (n − 1) | 2S (n − 1) / n |
//! | pairwise | 2 (n − 1) | 2S (n − 1) / n |
//!
//! The first two cost two more steps, of `S` each, when `n` is not a power of two.

mod adasum;
mod allgather;
mod allreduce;
mod broadcast;
mod bruck;
mod butterfly;
mod compressed;
mod hierarchical;
pub(crate) mod in_place;
mod pairwise;
mod partition;
mod pipeline;
mod ring;
mod scatter;

pub use adasum::adasum;
pub use allgather::{allgather, allgather_into};
pub use allreduce::{Algorithm, allreduce};
pub use broadcast::broadcast;
pub use bruck::BruckAllgather;
pub(crate) use compressed::compressed;
pub(crate) use hierarchical::Levels;
pub use scatter::{alltoall, alltoall_into, reducescatter};
