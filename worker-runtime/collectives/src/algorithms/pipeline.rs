//! The one loop that moves tensor data. An algorithm is a list of transfers for it.

use std::ops::Range;

use crate::mesh::Waiter;
use crate::transport::Direction;
use crate::{Group, Mesh, Rank, Reducer, Result};

/// What becomes of the bytes that arrive for a transfer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OnReceive {
    /// They replace this rank's bytes.
    Overwrite,
    /// They are reduced into this rank's bytes.
    Combine,
    /// Combine with the last missing input, which gives the result.
    Complete,
}

/// A range of the buffer that is received, sent, or received and then passed on.
pub(super) struct Transfer {
    pub(super) range: Range<usize>,
    pub(super) on_receive: Option<OnReceive>,
    pub(super) is_sent: bool,
}

impl Transfer {
    pub(super) fn send(range: Range<usize>) -> Self {
        Self { range, on_receive: None, is_sent: true }
    }

    pub(super) fn receive(range: Range<usize>, on_receive: OnReceive) -> Self {
        Self { range, on_receive: Some(on_receive), is_sent: false }
    }
}

/// Whom a pipeline receives from, and whom it sends to.
#[derive(Clone, Copy)]
pub(super) struct Route {
    pub(super) from: Rank,
    pub(super) to: Rank,
}

impl Route {
    pub(super) fn with(peer: Rank) -> Self {
        Self { from: peer, to: peer }
    }

    pub(super) fn ring(group: Group<'_>) -> Self {
        Self { from: group.behind(1), to: group.ahead(1) }
    }
}

/// Combines received bytes with this rank's, for transfers that do not overwrite.
pub(super) trait Combiner {
    /// Bytes come in multiples of this.
    fn unit(&self) -> usize;
    /// `offset` is where `mine` starts in its transfer.
    fn combine(&mut self, on_receive: OnReceive, offset: usize, mine: &mut [u8], theirs: &[u8]);
}

impl Combiner for &Reducer {
    fn unit(&self) -> usize {
        self.dtype().size()
    }

    fn combine(&mut self, on_receive: OnReceive, _: usize, mine: &mut [u8], theirs: &[u8]) {
        Reducer::combine(self, mine, theirs);
        if on_receive == OnReceive::Complete {
            self.finish(mine);
        }
    }
}

/// For pipelines that reduce nothing.
pub(super) struct CopyOnly;

impl Combiner for CopyOnly {
    fn unit(&self) -> usize {
        1
    }

    fn combine(&mut self, _: OnReceive, _: usize, mine: &mut [u8], theirs: &[u8]) {
        mine.copy_from_slice(theirs);
    }
}

/// How far one direction has come in the list of transfers.
#[derive(Default)]
struct Cursor {
    transfer: usize,
    offset: usize,
}

impl Cursor {
    /// Moves to the next transfer that is `wanted` and has bytes left.
    fn seek<'a>(
        &mut self,
        transfers: &'a [Transfer],
        wanted: impl Fn(&Transfer) -> bool,
    ) -> Option<&'a Transfer> {
        loop {
            let transfer = transfers.get(self.transfer)?;
            if wanted(transfer) && self.offset < transfer.range.len() {
                return Some(transfer);
            }
            *self = Self { transfer: self.transfer + 1, offset: 0 };
        }
    }
}

/// Sends all of `outgoing` and fills `incoming`, both at once. Unlike a pipeline, it takes two buffers.
pub(super) fn send_receive(
    mesh: &mut Mesh,
    route: Route,
    outgoing: &[u8],
    incoming: &mut [u8],
) -> Result<()> {
    mesh.connect(&[route.from, route.to])?;
    let mut sent = 0;
    let mut received = 0;
    let mut waiter = Waiter::default();
    while sent < outgoing.len() || received < incoming.len() {
        let before = sent + received;
        let mut awaited = [None, None];
        if sent < outgoing.len() {
            sent += mesh.send(route.to, &outgoing[sent..])?;
            awaited[0] = Some((route.to, Direction::Send));
        }
        if received < incoming.len() {
            received += mesh.receive_into(route.from, &mut incoming[received..])?;
            awaited[1] = Some((route.from, Direction::Receive));
        }
        if sent + received > before {
            waiter.progressed();
        } else {
            waiter.pause(mesh, awaited.into_iter().flatten())?;
        }
    }
    Ok(())
}

/// Sends and receives `transfers` in order, both at once. A byte is passed on as soon as it has
/// arrived, so a ring or a chain is a pipeline with no stop between its steps.
pub(super) fn run_pipeline(
    mesh: &mut Mesh,
    route: Route,
    data: &mut [u8],
    transfers: &[Transfer],
    mut combiner: impl Combiner,
) -> Result<()> {
    mesh.connect(&[route.from, route.to])?;
    let mut sending = Cursor::default();
    let mut receiving = Cursor::default();
    let mut waiter = Waiter::default();
    loop {
        let outgoing = sending.seek(transfers, |transfer| transfer.is_sent);
        let incoming = receiving.seek(transfers, |transfer| transfer.on_receive.is_some());
        if outgoing.is_none() && incoming.is_none() {
            return Ok(());
        }
        let mut awaited = [None, None];
        let mut moved = 0;
        if let Some(transfer) = outgoing {
            // Bytes that are passed on can be sent only as far as they have been received.
            let ready = match transfer.on_receive {
                Some(_) if receiving.transfer == sending.transfer => receiving.offset,
                Some(_) if receiving.transfer < sending.transfer => 0,
                _ => transfer.range.len(),
            };
            if ready > sending.offset {
                let count = mesh.send(route.to, &data[transfer.range.clone()][sending.offset..ready])?;
                sending.offset += count;
                moved += count;
                awaited[0] = Some((route.to, Direction::Send));
            }
        }
        if let Some(Transfer { range, on_receive: Some(on_receive), .. }) = incoming {
            // In a swap, a byte must leave before its replacement lands.
            let swapping = sending.transfer < receiving.transfer
                && outgoing.is_some_and(|transfer| transfer.range == *range);
            let free =
                if swapping { sending.offset / combiner.unit() * combiner.unit() } else { range.len() };
            if free > receiving.offset {
                let offset = receiving.offset;
                let room = &mut data[range.clone()][offset..free];
                let count = match on_receive {
                    OnReceive::Overwrite => mesh.receive_into(route.from, room)?,
                    _ => mesh.receive_with(route.from, room.len(), combiner.unit(), |theirs| {
                        combiner.combine(*on_receive, offset, &mut room[..theirs.len()], theirs);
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
