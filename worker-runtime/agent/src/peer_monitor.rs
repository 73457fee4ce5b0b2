//! The agents of a job ping each other over UDP, to find a node or a link that has gone silent. No
//! training process is involved, so a slow one is never mistaken for a dead node.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use roundel_membership::Silence;
use tokio::net::UdpSocket;
use tokio::time::{Interval, MissedTickBehavior};

const PING_INTERVAL: Duration = Duration::from_secs(1);
/// A peer that misses this many pings is reported. Pings are counted and not seconds, so an agent
/// that was itself paused accuses nobody.
const MIN_MISSED_PINGS_TO_REPORT: u32 = 5;
/// A peer that misses this many is overdue, and may be dropped.
const MAX_MISSED_PINGS: u32 = 8;
const PING: &[u8] = b"roundel ping";
const PONG: &[u8] = b"roundel pong";

#[derive(Clone, Copy)]
enum Peer {
    /// It is never reported, because a network that blocks UDP must not look like a dead one.
    NeverAnswered,
    Answered {
        missed_pings: u32,
    },
}

pub(crate) struct PeerMonitor {
    socket: UdpSocket,
    ticks: Interval,
    peers: BTreeMap<SocketAddr, Peer>,
    /// The silent peers, as last returned.
    silent: Vec<Silence>,
}

impl PeerMonitor {
    pub(crate) fn new(socket: std::net::UdpSocket) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let mut ticks = tokio::time::interval(PING_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self { socket: UdpSocket::from_std(socket)?, ticks, peers: BTreeMap::new(), silent: Vec::new() })
    }

    /// Pings these peers from now on, and no others. Returns the silent peers if that changes them.
    pub(crate) fn watch(&mut self, peers: Vec<SocketAddr>) -> Option<Vec<Silence>> {
        let known = |address| self.peers.get(&address).copied().unwrap_or(Peer::NeverAnswered);
        self.peers = peers.into_iter().map(|address| (address, known(address))).collect();
        self.ping();
        self.take_change()
    }

    /// Sends and answers pings until the silent peers change, and returns them. Safe to cancel.
    pub(crate) async fn changed(&mut self) -> Vec<Silence> {
        // One byte more, so that a longer datagram does not pass for a ping.
        let mut datagram = [0; PING.len() + 1];
        loop {
            tokio::select! {
                _ = self.ticks.tick(), if !self.peers.is_empty() => self.tick(),
                received = self.socket.recv_from(&mut datagram) => {
                    if let Ok((length, sender)) = received {
                        self.receive(&datagram[..length], sender);
                    }
                }
            }
            if let Some(silent) = self.take_change() {
                return silent;
            }
        }
    }

    fn tick(&mut self) {
        for peer in self.peers.values_mut() {
            if let Peer::Answered { missed_pings } = peer {
                *missed_pings += 1;
            }
        }
        self.ping();
    }

    fn ping(&self) {
        for address in self.peers.keys() {
            let _ = self.socket.try_send_to(PING, *address);
        }
    }

    fn receive(&mut self, datagram: &[u8], sender: SocketAddr) {
        match (datagram, self.peers.get_mut(&sender)) {
            (PING, _) => _ = self.socket.try_send_to(PONG, sender),
            (PONG, Some(peer)) => *peer = Peer::Answered { missed_pings: 0 },
            _ => {}
        }
    }

    fn take_change(&mut self) -> Option<Vec<Silence>> {
        let silence = |(&address, &peer): (&SocketAddr, &Peer)| match peer {
            Peer::Answered { missed_pings } if missed_pings >= MIN_MISSED_PINGS_TO_REPORT => {
                Some(Silence { peer: address, overdue: missed_pings >= MAX_MISSED_PINGS })
            }
            _ => None,
        };
        let silent: Vec<_> = self.peers.iter().filter_map(silence).collect();
        if silent == self.silent {
            return None;
        }
        self.silent.clone_from(&silent);
        Some(silent)
    }
}
