//! The back ends, which move and reduce the data of collectives. They know nothing of names or matching.

mod collective;
mod fusion;
mod host;
mod interface;
mod mpi;
mod nccl;
mod nccl_bootstrap;
mod priority;
mod staged;

pub(crate) use collective::{Collective, CollectiveKind, NewBuffer, Operand, Results};
pub(crate) use interface::{AsyncWork, Backend, BackendListener, Context, Execution};
pub(crate) use priority::priority_list;
