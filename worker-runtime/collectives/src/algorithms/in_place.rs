//! The pairwise allreduce within a host, through the links' shared buffers. Each rank posts a part of its
//! input to the rank that reduces that part, and finds the result in the same place.

use std::ops::Range;

use super::butterfly;
use super::partition::part;
use crate::mesh::Waiter;
use crate::transport::{Direction, MAX_REQUEST_BYTES};
use crate::{DataType, Group, Mesh, Rank, ReduceOp, Reducer, Result, Segments};

/// Every pair needs a link, so memory grows with the square of the ranks.
const MAX_RANKS: usize = 8;

pub(crate) fn may_reduce_in_place(ranks: usize, on_one_host: bool) -> bool {
    on_one_host && ranks <= MAX_RANKS
}

/// Whether every two ranks of the group have a shared buffer. Only a link's ends know which transport it
/// got, so the ranks agree on this the first time.
pub(crate) fn is_available(mesh: &mut Mesh, group: Group<'_>) -> Result<bool> {
    if !may_reduce_in_place(group.size(), group.ranks().iter().all(|rank| mesh.shares_host_with(*rank))) {
        return Ok(false);
    }
    if let Some(known) = mesh.has_shared_buffers.get(group.ranks()) {
        return Ok(*known);
    }
    let peers: Vec<Rank> = (1..group.size()).map(|step| group.ahead(step)).collect();
    mesh.connect(&peers)?;
    let mut all = [u8::from(peers.iter().all(|peer| mesh.has_shared_buffer(*peer)))];
    let min = Reducer::new(DataType::Uint8, ReduceOp::Min.into(), group.size());
    butterfly::recursive_doubling(mesh, group, &min, &mut all)?;
    mesh.has_shared_buffers.insert(group.ranks().to_vec(), all == [1]);
    Ok(all == [1])
}

/// The part of the tensor that one peer reduces.
struct PeerPart {
    peer: Rank,
    unposted: Range<usize>,
    /// The bytes whose result has not been taken, posted or not.
    unreduced: Range<usize>,
    /// The peer's request for this rank's next block has not come.
    awaits_request: bool,
}

impl PeerPart {
    fn awaits_reply(&self) -> bool {
        self.unreduced.start < self.unposted.start
    }

    fn awaited(&self) -> impl Iterator<Item = (Rank, Direction)> + Clone {
        let waits = [(self.awaits_request, Direction::Receive), (self.awaits_reply(), Direction::Send)];
        waits.into_iter().filter_map(|(is_awaited, direction)| is_awaited.then_some((self.peer, direction)))
    }
}

fn first_block(range: &Range<usize>) -> Range<usize> {
    range.start..range.end.min(range.start + MAX_REQUEST_BYTES)
}

/// `data` must be prepared.
pub(crate) fn allreduce(
    mesh: &mut Mesh,
    group: Group<'_>,
    reducer: &Reducer,
    data: &mut Segments<'_>,
) -> Result<()> {
    mesh.check_abort()?;
    let whole = 0..data.len();
    let range = |step: usize| part(&whole, reducer.dtype(), group.size(), group.position_ahead(step));
    let peer_part = |step| PeerPart {
        peer: group.ahead(step),
        unposted: range(step),
        unreduced: range(step),
        awaits_request: false,
    };
    let mut parts: Vec<PeerPart> = (1..group.size()).map(peer_part).collect();
    let mut own = range(0);
    let mut waiter = Waiter::default();
    let mut total = Vec::new();
    while !own.is_empty() || parts.iter().any(|part| !part.unreduced.is_empty()) {
        let mut moved = false;
        for part in &mut parts {
            let block = first_block(&part.unposted);
            let mut fill = |request: &mut [u8]| data.read(block.start, request);
            if !block.is_empty()
                && mesh
                    .on_shared_buffer(part.peer, |buffer| Ok(buffer.post_request(block.len(), &mut fill)))?
            {
                part.unposted.start = block.end;
                moved = true;
            }
            part.awaits_request = !own.is_empty()
                && mesh.on_shared_buffer(part.peer, |buffer| Ok(buffer.peek_request(0)?.is_none()))?;
        }
        if !own.is_empty() && !parts.iter().any(|part| part.awaits_request) {
            let block = first_block(&own);
            own.start = block.end;
            moved = true;
            for (offset, piece) in data.pieces(block) {
                reduce_piece(mesh, &parts, reducer, offset, piece, &mut total)?;
            }
            for part in &parts {
                mesh.on_shared_buffer(part.peer, |buffer| {
                    buffer.reply();
                    Ok(())
                })?;
            }
        }
        for part in parts.iter_mut().filter(|part| part.awaits_reply()) {
            let block = first_block(&part.unreduced);
            let taken = mesh.on_shared_buffer(part.peer, |buffer| {
                Ok(buffer.take_reply(block.len())?.map(|reply| data.write(block.start, reply)))
            })?;
            if taken.is_some() {
                part.unreduced.start = block.end;
                moved = true;
            }
        }
        if moved {
            waiter.progressed();
        } else {
            waiter.pause(mesh, parts.iter().flat_map(PeerPart::awaited))?;
        }
    }
    Ok(())
}

/// Reduces `mine` with what every peer's request holds from `offset` on, and writes the result over each.
/// `total` is room for the float32 sum of half precision.
fn reduce_piece(
    mesh: &mut Mesh,
    parts: &[PeerPart],
    reducer: &Reducer,
    offset: usize,
    mine: &mut [u8],
    total: &mut Vec<f32>,
) -> Result<()> {
    let length = mine.len();
    let with_request = |mesh: &mut Mesh, part: &PeerPart, action: &mut dyn FnMut(&mut [u8])| {
        mesh.on_shared_buffer(part.peer, |buffer| {
            if let Some(request) = buffer.peek_request(offset + length)? {
                action(&mut request[offset..]);
            }
            Ok(())
        })
    };
    let without_result = match parts {
        [others @ .., last] if !reducer.dtype().is_half_precision() => {
            for part in others {
                with_request(mesh, part, &mut |theirs| reducer.combine(mine, theirs))?;
            }
            with_request(mesh, last, &mut |theirs| reducer.complete_both(mine, theirs))?;
            others
        }
        _ => {
            total.resize(length / 2, 0.0);
            reducer.widen(total, mine);
            for part in parts {
                with_request(mesh, part, &mut |theirs| reducer.accumulate(total, theirs))?;
            }
            reducer.finish_accumulated(mine, total);
            parts
        }
    };
    for part in without_result {
        with_request(mesh, part, &mut |theirs| theirs.copy_from_slice(mine))?;
    }
    Ok(())
}
