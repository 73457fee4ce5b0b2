//! The one loop that moves tensor data. An algorithm is a list of legs for it.

use std::ops::Range;

use crate::transport::{Direction, Waiter};
use crate::{Mesh, Rank, Reducer, Result};

/// What becomes of the bytes that arrive for a leg.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Arrival {
    Overwrite,
    Combine,
    /// Combine with the last missing input, which gives the result.
    Complete,
}

/// A range of the buffer that is received, sent, or received and then passed on.
pub(super) struct Leg {
    pub(super) range: Range<usize>,
    pub(super) arrival: Option<Arrival>,
    pub(super) sent: bool,
}

impl Leg {
    pub(super) fn send(range: Range<usize>) -> Self {
        Self { range, arrival: None, sent: true }
    }

    pub(super) fn receive(range: Range<usize>, arrival: Arrival) -> Self {
        Self { range, arrival: Some(arrival), sent: false }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Route {
    pub(super) from: Rank,
    pub(super) to: Rank,
}

impl Route {
    pub(super) fn with(peer: Rank) -> Self {
        Self { from: peer, to: peer }
    }
}

/// Takes in the bytes of legs that do not simply overwrite.
pub(super) trait Absorb {
    /// Bytes come in multiples of this.
    fn unit(&self) -> usize;
    /// `offset` is where `mine` starts in its leg.
    fn absorb(&mut self, arrival: Arrival, offset: usize, mine: &mut [u8], theirs: &[u8]);
}

impl Absorb for &Reducer {
    fn unit(&self) -> usize {
        self.dtype().size()
    }

    fn absorb(&mut self, arrival: Arrival, _: usize, mine: &mut [u8], theirs: &[u8]) {
        self.combine(mine, theirs);
        if arrival == Arrival::Complete {
            self.finish(mine);
        }
    }
}

/// For legs that only move bytes.
pub(super) struct Verbatim;

impl Absorb for Verbatim {
    fn unit(&self) -> usize {
        1
    }

    fn absorb(&mut self, _: Arrival, _: usize, mine: &mut [u8], theirs: &[u8]) {
        mine.copy_from_slice(theirs);
    }
}

#[derive(Default)]
struct Cursor {
    leg: usize,
    offset: usize,
}

impl Cursor {
    /// Moves to the next leg that is `wanted` and has bytes left.
    fn seek<'a>(&mut self, legs: &'a [Leg], wanted: impl Fn(&Leg) -> bool) -> Option<&'a Leg> {
        loop {
            let leg = legs.get(self.leg)?;
            if wanted(leg) && self.offset < leg.range.len() {
                return Some(leg);
            }
            *self = Self { leg: self.leg + 1, offset: 0 };
        }
    }
}

/// Sends and receives `legs` in order, both at once. A byte is passed on as soon as it has
/// arrived, so a ring or a chain is a pipeline with no stop between its steps.
pub(super) fn relay(
    mesh: &mut Mesh,
    route: Route,
    data: &mut [u8],
    legs: &[Leg],
    mut sink: impl Absorb,
) -> Result<()> {
    mesh.connect(&[route.from, route.to])?;
    let (mut sending, mut receiving) = (Cursor::default(), Cursor::default());
    let mut waiter = Waiter::default();
    loop {
        let outgoing = sending.seek(legs, |leg| leg.sent);
        let incoming = receiving.seek(legs, |leg| leg.arrival.is_some());
        if outgoing.is_none() && incoming.is_none() {
            return Ok(());
        }
        let mut awaited = [None, None];
        let mut moved = 0;
        if let Some(leg) = outgoing {
            let ready = match leg.arrival {
                Some(_) if receiving.leg == sending.leg => receiving.offset,
                Some(_) if receiving.leg < sending.leg => 0,
                _ => leg.range.len(),
            };
            if ready > sending.offset {
                let count = mesh.send(route.to, &data[leg.range.clone()][sending.offset..ready])?;
                sending.offset += count;
                moved += count;
                awaited[0] = Some((route.to, Direction::Send));
            }
        }
        if let Some(Leg { range, arrival: Some(arrival), .. }) = incoming {
            // In a swap, a byte must leave before its replacement lands.
            let swapping = sending.leg < receiving.leg && outgoing.is_some_and(|leg| leg.range == *range);
            let free = if swapping { sending.offset / sink.unit() * sink.unit() } else { range.len() };
            if free > receiving.offset {
                let offset = receiving.offset;
                let room = &mut data[range.clone()][offset..free];
                let count = match arrival {
                    Arrival::Overwrite => mesh.receive_into(route.from, room)?,
                    _ => mesh.receive_with(route.from, room.len(), sink.unit(), |theirs| {
                        sink.absorb(*arrival, offset, &mut room[..theirs.len()], theirs);
                    })?,
                };
                receiving.offset += count;
                moved += count;
                awaited[1] = Some((route.from, Direction::Receive));
            }
        }
        if moved > 0 {
            waiter.progressed();
        } else {
            waiter.pause(mesh, awaited.into_iter().flatten())?;
        }
    }
}
