//! The engine's cost model, which the benchmarks compare with what they measure.

use std::num::NonZeroUsize;

use pyo3::prelude::*;
use roundel_collectives::{CostModel, LinkCost, Overrides, Placement};

/// The seconds that an allreduce of `size` bytes should take, on a network with these figures.
#[pyfunction]
#[pyo3(signature = (*, hosts, slots, size, latency, seconds_per_byte, hierarchical))]
pub(crate) fn predict(
    hosts: NonZeroUsize,
    slots: NonZeroUsize,
    size: usize,
    latency: f64,
    seconds_per_byte: f64,
    hierarchical: bool,
) -> f64 {
    let placement = Placement { ranks: hosts.get() * slots.get(), hosts: hosts.get(), slots: slots.get() };
    let model = CostModel { network: LinkCost { latency, seconds_per_byte }, ..CostModel::default() };
    let overrides = Overrides { algorithm: None, hierarchical: Some(hierarchical) };
    model.seconds(model.best(overrides, placement, size), placement, size)
}
