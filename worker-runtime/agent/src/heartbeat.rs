//! The agents of a job ping each other over UDP, to find a node or a link that has gone
//! silent. No process is involved, so a slow one is never mistaken for a dead one.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;

use roundel_membership::{Membership, Silence};
use tokio::net::UdpSocket;

/// Ticks are counted, not seconds, so an agent that was itself paused accuses nobody.
pub(crate) const SILENT_AFTER_TICKS: u32 = 8;
const DOUBTED_AFTER_TICKS: u32 = 5;
/// Up to this many workers all watch each other. More watch those 1, 2, 4, ... places away.
const ALL_PAIRS_UP_TO: usize = 32;
const PING: &[u8] = b"roundel ping";
const PONG: &[u8] = b"roundel pong";

pub(crate) struct Heartbeat {
    socket: UdpSocket,
    /// Ticks since each peer's last answer. One that has never answered has none, because a
    /// network that blocks UDP must not look like a dead one.
    peers: BTreeMap<SocketAddr, Option<u32>>,
}

impl Heartbeat {
    pub(crate) fn new(socket: std::net::UdpSocket) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket: UdpSocket::from_std(socket)?, peers: BTreeMap::new() })
    }

    pub(crate) fn watch(&mut self, membership: &Membership) {
        let count = membership.hosts.len();
        let is_watched = |distance: &usize| count <= ALL_PAIRS_UP_TO || distance.is_power_of_two();
        let peers = (1..count)
            .filter(is_watched)
            .map(|distance| membership.hosts[(membership.position + distance) % count].heartbeat_address());
        self.peers = peers.map(|peer| (peer, self.peers.get(&peer).copied().flatten())).collect();
        self.ping();
    }

    pub(crate) fn tick(&mut self) {
        self.peers.values_mut().flatten().for_each(|ticks| *ticks += 1);
        self.ping();
    }

    fn ping(&self) {
        for peer in self.peers.keys() {
            let _ = self.socket.try_send_to(PING, *peer);
        }
    }

    /// Handles datagrams until a silent peer answers again. Safe to cancel.
    pub(crate) async fn listen(&mut self) {
        let mut datagram = [0; PING.len() + 1];
        loop {
            let Ok((length, from)) = self.socket.recv_from(&mut datagram).await else { continue };
            match (&datagram[..length], self.peers.get_mut(&from)) {
                (PING, _) => _ = self.socket.try_send_to(PONG, from),
                (PONG, Some(ticks)) => {
                    let was_doubted = ticks.replace(0) >= Some(DOUBTED_AFTER_TICKS);
                    if was_doubted {
                        return;
                    }
                }
                _ => {}
            }
        }
    }

    pub(crate) fn silent(&self) -> Vec<Silence> {
        let doubted = self.peers.iter().filter(|(_, ticks)| **ticks >= Some(DOUBTED_AFTER_TICKS));
        doubted.map(|(&peer, &ticks)| Silence { peer, overdue: ticks >= Some(SILENT_AFTER_TICKS) }).collect()
    }
}
