//! An allreduce in two levels, in which each byte crosses a host's link as few times as it can.

use std::collections::BTreeMap;

use super::allgather::ring_allgather;
use super::partition::part;
use super::scatter::reducescatter;
use crate::{DataType, Group, Mesh, Placement, Rank, ReduceOp, Reduction, Result};

/// A group's ranks by host, as one of them sees it.
pub(crate) struct Levels {
    pub(crate) placement: Placement,
    /// Those on this rank's host.
    within: Vec<Rank>,
    /// Those that have this rank's local rank on their own hosts.
    across: Vec<Rank>,
}

impl Levels {
    pub(crate) fn of(mesh: &Mesh, ranks: &[Rank]) -> Self {
        let mut hosts: BTreeMap<usize, Vec<Rank>> = BTreeMap::new();
        for &rank in ranks {
            hosts.entry(mesh.host_of(rank)).or_default().push(rank);
        }
        let within = hosts.get(&mesh.host_of(mesh.rank())).cloned().unwrap_or_default();
        let local_rank = within.partition_point(|rank| *rank < mesh.rank());
        let mut across: Vec<_> = hosts.values().filter_map(|ranks| ranks.get(local_rank).copied()).collect();
        across.sort();
        let slots = hosts.values().map(Vec::len).max().unwrap_or(1);
        Self { placement: Placement { ranks: ranks.len(), hosts: hosts.len(), slots }, within, across }
    }

    /// Each rank gets one part of its host's reduction, reduces that with `between_hosts`, and hands it out.
    pub(crate) fn allreduce(
        &self,
        mesh: &mut Mesh,
        dtype: DataType,
        reduction: Reduction,
        data: &mut [u8],
        between_hosts: impl FnOnce(&mut Mesh, Group<'_>, Reduction, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let groups = Group::new(&self.within, mesh.rank()).zip(Group::new(&self.across, mesh.rank()));
        let Some((within, across)) = groups else { return Ok(()) };
        let whole = 0..data.len();
        let range = |position| part(&whole, dtype, within.size(), position);
        let lengths: Vec<_> = (0..within.size()).map(|position| range(position).len()).collect();
        // An average of integers is divided once, at the end, or it would be truncated twice.
        let divides_last = reduction.op == ReduceOp::Average && !dtype.is_float();
        let op = if divides_last { ReduceOp::Sum } else { reduction.op };
        let postscale = if divides_last { 1.0 } else { reduction.postscale };
        reducescatter(mesh, within, dtype, Reduction { op, postscale: 1.0, ..reduction }, data, &lengths)?;
        let mine = &mut data[range(within.position())];
        between_hosts(mesh, across, Reduction { op, prescale: 1.0, postscale }, mine)?;
        if divides_last {
            crate::Reducer::new(dtype, reduction, self.placement.ranks).finish(mine);
        }
        ring_allgather(mesh, within, data, range)
    }
}
