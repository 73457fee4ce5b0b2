//! Which other workers an agent pings, to find a node or a link that has gone silent.

use std::net::SocketAddr;

use crate::Membership;

/// Up to this many workers all watch each other.
const MAX_FULL_MESH_WORKERS: usize = 32;

/// The heartbeat addresses to watch. In a large job they are those of the workers 1, 2, 4, ... places
/// ahead, so that each worker has several watchers and the number of pings grows slowly.
pub(super) fn to_watch(membership: &Membership) -> Vec<SocketAddr> {
    let count = membership.hosts.len();
    (1..count)
        .filter(|distance| count <= MAX_FULL_MESH_WORKERS || distance.is_power_of_two())
        .map(|distance| membership.hosts[(membership.position + distance) % count].heartbeat_address())
        .collect()
}
