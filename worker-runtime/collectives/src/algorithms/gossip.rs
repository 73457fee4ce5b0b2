//! An allgather of short messages of unknown lengths, in ⌈log n⌉ steps (Bruck's algorithm).

use std::ops::Range;
use std::time::Instant;

use super::relay::Route;
use crate::transport::{Direction, Waiter};
use crate::{Error, Mesh, Rank, Result, Waker};

const PREFIX_BYTES: usize = 4;
/// In place of a length, this plus a rank says that the sender is giving up for lack of that rank.
const OBITUARY: usize = 1 << 31;
/// The same for a rank that has ended of its own accord, with all its work done.
const GOODBYE: usize = 3 << 30;

/// Rounds in which every rank of the mesh tells all the others one message.
///
/// A round can be left at a deadline and taken up again, also by another thread.
pub struct BruckAllgather {
    rank: Rank,
    size: usize,
    /// In step `k` a rank hears the rank `2^k` ahead of it, and tells the rank `2^k` behind.
    routes: Vec<Route>,
    /// Length-prefixed messages: this rank's, the next one's, and so on around the ring.
    heard: Vec<u8>,
    messages: Vec<Range<usize>>,
    step: usize,
    sent: usize,
    /// A rank that could not be told may only have given up too, which listening will show.
    untold: Option<Error>,
    heard_goodbye: bool,
}

impl BruckAllgather {
    /// The longest message.
    pub const MAX_BYTES: usize = 16 << 20;

    /// Opens the links that rounds need, waiting for those peers.
    pub fn connect(mesh: &mut Mesh) -> Result<Self> {
        let (rank, size) = (mesh.rank(), mesh.size());
        let routes: Vec<Route> = (0..size.next_power_of_two().ilog2())
            .map(|step| 1 << step)
            .map(|reach| Route {
                from: Rank((rank.0 + reach) % size),
                to: Rank((rank.0 + size - reach) % size),
            })
            .collect();
        mesh.connect(&routes.iter().flat_map(|route| [route.from, route.to]).collect::<Vec<_>>())?;
        Ok(Self {
            rank,
            size,
            step: routes.len(),
            routes,
            heard: Vec::new(),
            messages: Vec::new(),
            sent: 0,
            untold: None,
            heard_goodbye: false,
        })
    }

    /// Waits for another rank to start a round. Returns `false` at the bell or the deadline.
    pub fn await_round(&self, mesh: &mut Mesh, waker: &Waker, deadline: Option<Instant>) -> Result<bool> {
        let mut waiter = Waiter::new(Some(waker), deadline);
        loop {
            if waker.take_ring() {
                return Ok(false);
            }
            for route in &self.routes {
                if mesh.has_data(route.from).inspect_err(|error| self.mourn(mesh, error, 0))? {
                    return Ok(true);
                }
            }
            if !waiter.pause(mesh, self.routes.iter().map(|route| (route.from, Direction::Receive)))? {
                return Ok(false);
            }
        }
    }

    /// Begins a round in which this rank says `message`.
    pub fn start(&mut self, message: &[u8]) {
        self.heard.clear();
        self.heard.extend((message.len() as u32).to_le_bytes());
        self.heard.extend(message);
        self.messages.clear();
        self.messages.push(PREFIX_BYTES..self.heard.len());
        (self.step, self.sent) = (0, 0);
    }

    /// Carries the round on. Returns `true` when it is over, and `false` at the deadline.
    pub fn advance(&mut self, mesh: &mut Mesh, deadline: Option<Instant>) -> Result<bool> {
        self.trade(mesh, deadline).inspect_err(|error| self.mourn(mesh, error, self.step + 1))
    }

    /// Tells the ranks that would next hear a length which rank was lost, or they would blame this one.
    fn mourn(&self, mesh: &mut Mesh, error: &Error, first_step: usize) {
        if let Error::PeerLost { peer, .. } = error {
            self.announce(mesh, if self.heard_goodbye { GOODBYE } else { OBITUARY } + peer.0, first_step);
        }
    }

    fn announce(&self, mesh: &mut Mesh, notice: usize, first_step: usize) {
        for route in self.routes.iter().skip(first_step) {
            let _ = mesh.send(route.to, &(notice as u32).to_le_bytes());
        }
    }

    /// Tells the others that the links are about to close on purpose. No collective that this rank is
    /// in may be under way on any rank, since it would take the notice for data.
    pub fn say_goodbye(&self, mesh: &mut Mesh) {
        let first_step = if self.step < self.routes.len() { self.step + 1 } else { 0 };
        self.announce(mesh, GOODBYE + self.rank.0, first_step);
    }

    /// Whether the rank for lack of which a round failed had said goodbye.
    pub fn heard_goodbye(&self) -> bool {
        self.heard_goodbye
    }

    fn trade(&mut self, mesh: &mut Mesh, deadline: Option<Instant>) -> Result<bool> {
        let mut waiter = Waiter::new(None, deadline);
        while let Some(&route) = self.routes.get(self.step) {
            let known = 1 << self.step;
            let traded = usize::min(known, self.size - known);
            let unsent = &self.heard[self.sent..self.messages[traded - 1].end];
            let (telling, hearing) = (!unsent.is_empty(), self.messages.len() < known + traded);
            let mut moved = 0;
            if telling {
                moved = mesh.send(route.to, unsent).unwrap_or_else(|error| {
                    self.untold.get_or_insert(error);
                    unsent.len()
                });
                self.sent += moved;
            }
            if hearing {
                moved += self.hear(mesh, route.from)?;
            }
            if !telling && !hearing {
                (self.step, self.sent) = (self.step + 1, 0);
            } else if moved > 0 {
                waiter.progressed();
            } else {
                let awaited = [
                    telling.then_some((route.to, Direction::Send)),
                    hearing.then_some((route.from, Direction::Receive)),
                ];
                if !waiter.pause(mesh, awaited.into_iter().flatten())? {
                    return Ok(false);
                }
            }
        }
        self.untold.take().map_or(Ok(true), Err)
    }

    /// The messages of the round that has just ended, by rank.
    pub fn messages(&self) -> impl Iterator<Item = (Rank, &[u8])> {
        (0..self.size).map(|rank| {
            let distance = (rank + self.size - self.rank.0) % self.size;
            (Rank(rank), &self.heard[self.messages[distance].clone()])
        })
    }

    /// Reads on in the next message, never past its end.
    fn hear(&mut self, mesh: &mut Mesh, peer: Rank) -> Result<usize> {
        let start = self.messages.last().map_or(0, |message| message.end) + PREFIX_BYTES;
        let end = |heard: &[u8]| {
            let prefix = heard[start - PREFIX_BYTES..].first_chunk();
            start + prefix.map_or(0, |prefix| u32::from_le_bytes(*prefix) as usize)
        };
        let missing = end(&self.heard) - self.heard.len();
        let count = mesh.receive_with(peer, missing, 1, |bytes| self.heard.extend(bytes))?;
        let length = end(&self.heard) - start;
        if let Some(left) = length.checked_sub(GOODBYE).filter(|left| *left < self.size) {
            self.heard_goodbye = true;
            return Err(Error::lost(Rank(left), "it has shut down"));
        } else if let Some(lost) = length.checked_sub(OBITUARY).filter(|lost| *lost < self.size) {
            return Err(Error::lost(Rank(lost), format!("rank {peer} says so")));
        } else if length > Self::MAX_BYTES {
            return Err(Error::lost(peer, "it sent a message of an impossible length"));
        } else if self.heard.len() == start + length {
            self.messages.push(start..self.heard.len());
        }
        Ok(count)
    }
}
