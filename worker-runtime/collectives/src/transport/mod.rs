//! Ordered byte streams between ranks: shared memory within a host, TCP between hosts.

mod dial;
mod door;
mod handshake;
mod link;
mod mesh;
mod shared_memory;
mod signal;
mod socket;

pub(crate) use link::Direction;
pub(crate) use mesh::Waiter;
pub use mesh::{ConnectProblem, Mesh, MeshConfig, Peer, WaitPolicy};
pub(crate) use shared_memory::{SLOT_BYTES, Tray};
pub use signal::{AbortSignal, Waker};
