//! How long each way to allreduce takes, given a link's latency and bandwidth. It does no I/O.

use serde::{Deserialize, Serialize};

use crate::Algorithm;
use crate::algorithms::in_place::may_reduce_in_place;

/// Adding up a byte that is in the processor's cache.
const REDUCE_SECONDS_PER_BYTE: f64 = 0.03e-9;
/// Halving-doubling's bytes cost more than a ring's, which keeps to neighbours and to pieces that stay in the cache.
const HALVING_PENALTY: f64 = 1.1;
/// What a byte and its reply cost in a shared buffer, where two trips through a stream cost 2.
const IN_PLACE_ROUND_TRIP: f64 = 1.4;
/// A smaller chunk costs more calls.
const MIN_LOCAL_CHUNK_BYTES: usize = 256 << 10;
/// Between hosts those calls go through the kernel, and cost more.
const MIN_NETWORK_CHUNK_BYTES: usize = 512 << 10;
/// A larger chunk falls out of the cache.
const MAX_CHUNK_BYTES: usize = 4 << 20;

/// The latency and bandwidth of a kind of link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkCost {
    /// The seconds that an empty message takes.
    pub latency: f64,
    /// What each byte adds. All ranks of a host share its link to the network.
    pub seconds_per_byte: f64,
}

/// How ranks lie on hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    /// How many there are in all.
    pub ranks: usize,
    /// How many hosts have any.
    pub hosts: usize,
    /// The most on one host.
    pub slots: usize,
}

impl Placement {
    /// Whether there are two levels, and every host has equally many ranks.
    pub fn has_levels(self) -> bool {
        self.hosts > 1 && self.slots > 1 && self.hosts * self.slots == self.ranks
    }

    fn reduces_in_place(self) -> bool {
        may_reduce_in_place(self.ranks, self.hosts == 1)
    }
}

/// A way to allreduce.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    /// Among all ranks, or with `hierarchical` between the hosts.
    pub algorithm: Algorithm,
    /// Whether each host first reduces within itself, and leaves each of its ranks one part to send.
    pub hierarchical: bool,
}

/// What the user has fixed. It must be equal on all ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Overrides {
    /// Half precision has its own, whatever this says.
    pub algorithm: Option<Algorithm>,
    /// It takes effect only where there are two levels.
    pub hierarchical: Option<bool>,
}

/// Predicts the time of an allreduce from the costs of both kinds of link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CostModel {
    /// Shared memory.
    pub local: LinkCost,
    /// Between hosts.
    pub network: LinkCost,
}

/// Until there are measurements: a server's memory, and 10 Gbit/s in a data centre.
impl Default for CostModel {
    fn default() -> Self {
        Self {
            local: LinkCost { latency: 0.5e-6, seconds_per_byte: 0.1e-9 },
            network: LinkCost { latency: 30e-6, seconds_per_byte: 0.8e-9 },
        }
    }
}

impl CostModel {
    /// The link that decides the time.
    pub fn bottleneck(&mut self, placement: Placement) -> &mut LinkCost {
        if placement.hosts > 1 { &mut self.network } else { &mut self.local }
    }

    /// The seconds that `plan` takes for a tensor.
    pub fn seconds(mut self, plan: Plan, placement: Placement, bytes: usize) -> f64 {
        let LinkCost { latency, seconds_per_byte } = *self.bottleneck(placement);
        if plan.hierarchical {
            let flat = |algorithm| Plan { algorithm, hierarchical: false };
            let within = Placement { ranks: placement.slots, hosts: 1, slots: placement.slots };
            let across = Placement { ranks: placement.hosts, hosts: placement.hosts, slots: 1 };
            // A host's ranks send their parts side by side, so its link carries the whole tensor's worth.
            return self.seconds(flat(Algorithm::Ring), within, bytes)
                + self.seconds(flat(plan.algorithm), across, bytes);
        }
        let ranks = placement.ranks as f64;
        let levels = f64::from(placement.ranks.ilog2());
        // The part of the tensor that other ranks reduce.
        let others = (ranks - 1.0) / ranks;
        // How many ranks send through one link.
        let sharing = if placement.hosts > 1 { placement.slots as f64 } else { 1.0 };
        // Ranks beyond a power of two hand their input to another, and get the result back.
        let extra_steps = if placement.ranks.is_power_of_two() { 0.0 } else { 2.0 };
        let (steps, sent, reduced) = match plan.algorithm {
            Algorithm::RecursiveDoubling => {
                (levels + extra_steps, (levels + extra_steps) * sharing, levels + extra_steps / 2.0)
            }
            Algorithm::HalvingDoubling => (
                2.0 * levels + extra_steps,
                (2.0 * others * HALVING_PENALTY + extra_steps) * sharing,
                others + extra_steps / 2.0,
            ),
            Algorithm::Ring => (2.0 * (ranks - 1.0), 2.0 * others, others),
            Algorithm::Pairwise if placement.reduces_in_place() => {
                (2.0, IN_PLACE_ROUND_TRIP * others, others)
            }
            Algorithm::Pairwise => (2.0 * (ranks - 1.0), (sharing + 1.0) * others, others),
        };
        steps * latency + bytes as f64 * (sent * seconds_per_byte + reduced * REDUCE_SECONDS_PER_BYTE)
    }

    /// The fastest plan that `overrides` allow, for any type but half precision.
    pub fn best(self, overrides: Overrides, placement: Placement, bytes: usize) -> Plan {
        let for_large = if placement.reduces_in_place() { Algorithm::Pairwise } else { Algorithm::Ring };
        let algorithms = [Algorithm::RecursiveDoubling, Algorithm::HalvingDoubling, for_large];
        let plans = [false, true].into_iter().flat_map(|hierarchical| {
            algorithms
                .map(|algorithm| Plan { algorithm: overrides.algorithm.unwrap_or(algorithm), hierarchical })
        });
        let wanted = if placement.has_levels() { overrides.hierarchical } else { Some(false) };
        let costs = plans
            .filter(|plan| wanted.is_none_or(|wanted| wanted == plan.hierarchical))
            .map(|plan| (plan, self.seconds(plan, placement, bytes)));
        costs
            .min_by(|one, other| one.1.total_cmp(&other.1))
            .map_or(Plan { algorithm: Algorithm::Ring, hierarchical: false }, |(plan, _)| plan)
    }

    /// A ring has one chunk under way on each link, which must outlast the latency several times.
    pub fn chunk_bytes(mut self, placement: Placement) -> usize {
        let link = self.bottleneck(placement);
        let min_bytes = if placement.hosts > 1 { MIN_NETWORK_CHUNK_BYTES } else { MIN_LOCAL_CHUNK_BYTES };
        ((4.0 * link.latency / link.seconds_per_byte) as usize)
            .clamp(min_bytes, MAX_CHUNK_BYTES)
            .next_power_of_two()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_steps_win_for_small_tensors_and_few_bytes_on_the_link_for_large_ones() {
        let best = |hosts, slots, bytes| {
            let plan = CostModel::default().best(
                Overrides::default(),
                Placement { ranks: hosts * slots, hosts, slots },
                bytes,
            );
            (plan.algorithm, plan.hierarchical)
        };
        assert_eq!(best(8, 1, 4), (Algorithm::RecursiveDoubling, false));
        assert_eq!(best(64, 1, 1 << 20), (Algorithm::HalvingDoubling, false));
        assert_eq!(best(1, 2, 64 << 20), (Algorithm::Pairwise, false));
        assert_eq!(best(1, 9, 64 << 20), (Algorithm::Ring, false));
        assert_eq!(best(4, 2, 64 << 20), (Algorithm::Ring, true));
    }

    #[test]
    fn a_long_fast_link_gets_larger_chunks_and_uneven_hosts_one_level() {
        let (mut model, uneven) = (CostModel::default(), Placement { ranks: 3, hosts: 2, slots: 2 });
        assert_eq!(model.chunk_bytes(Placement { ranks: 9, hosts: 1, slots: 9 }), 256 << 10);
        assert_eq!(model.chunk_bytes(uneven), 512 << 10);
        model.network = LinkCost { latency: 100e-6, seconds_per_byte: 0.2e-9 };
        assert_eq!(model.chunk_bytes(uneven), 2 << 20);
        assert!(
            !model
                .best(Overrides { hierarchical: Some(true), algorithm: None }, uneven, 1 << 30)
                .hierarchical
        );
    }
}
