//! Collective operations on raw bytes: the algorithms, the reduce kernels and the links that
//! carry them. Every rank must make the same calls in the same order. This crate knows no tensor
//! names, no epochs and no framework.

mod algorithms;
mod cost;
mod element;
mod error;
mod group;
mod kernels;
mod transport;
mod tuner;

pub use algorithms::{
    Algorithm, BruckAllgather, adasum, allgather, allreduce, alltoall, broadcast, reducescatter,
};
pub use cost::{CostModel, Link, Overrides, Placement, Plan};
pub use element::{DataType, ReduceOp, Reduction};
pub use error::{Error, Result};
pub use group::{Group, Rank};
pub use kernels::Reducer;
pub use transport::{AbortSignal, ConnectProblem, Mesh, MeshConfig, Peer, WaitPolicy, Waker};
pub use tuner::Tuner;
