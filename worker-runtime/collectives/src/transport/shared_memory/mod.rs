//! The transport within a host: memory that both ranks map.
//!
//! The memory is an anonymous file that travels over the link's Unix socket, so it leaves nothing behind
//! and does not count against `/dev/shm`. The socket stays open: a byte on it wakes a sleeping
//! peer, and its closing tells of the peer's death.
#![expect(unsafe_code, reason = "shared memory")]

mod link;
mod region;

pub(super) use link::SharedMemory;
