//! Runs each allreduce as the cost model advises, and corrects the model by the time that large ones take.

use std::time::Instant;

use bytemuck::cast_slice_mut;

use crate::algorithms::{self, Levels, in_place};
use crate::{
    Algorithm, CostModel, DataType, Group, LinkCost, Mesh, Overrides, Placement, Plan, ReduceOp, Reducer,
    Reduction, Result, Segments,
};

/// The time of a smaller tensor says more of latency and buffers than of bandwidth.
const MIN_TIMED_BYTES: usize = 1 << 20;
/// The model is corrected whenever the count of timed tensors reaches a power of this.
const CORRECTION_BASE: u64 = 4;
const LATENCY_SAMPLES: usize = 8;
const PAIRWISE: Plan = Plan { algorithm: Algorithm::Pairwise, hierarchical: false };

/// Whether timing may decide the order in which floats are added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tuning {
    /// It may, for the sake of speed.
    Adaptive,
    /// The same inputs on the same layout of ranks give the same bits on every run.
    Repeatable,
}

/// Chooses each allreduce's algorithm. The tuners of all ranks must see the same allreduces, so that they
/// choose alike.
pub struct Tuner {
    model: CostModel,
    overrides: Overrides,
    tuning: Tuning,
    all_ranks: Levels,
    timed: u64,
    /// The lowest cost measured since the last correction.
    seconds_per_byte: f64,
    /// Where segments are gathered for an algorithm that needs one buffer.
    gathered: Vec<u8>,
}

impl Tuner {
    /// Only with [`Tuning::Adaptive`] does it correct its model.
    pub fn new(mesh: &Mesh, overrides: Overrides, tuning: Tuning) -> Self {
        let all_ranks = Levels::of(mesh, &(0..mesh.size()).map(crate::Rank).collect::<Vec<_>>());
        Self {
            model: CostModel::default(),
            overrides,
            tuning,
            all_ranks,
            timed: 0,
            seconds_per_byte: f64::INFINITY,
            gathered: Vec::new(),
        }
    }

    /// The model, with its corrections so far.
    pub fn model(&self) -> CostModel {
        self.model
    }

    /// Replaces `data` with its reduction. With `wire`, float32 travels as that type of half precision.
    pub fn allreduce(
        &mut self,
        mesh: &mut Mesh,
        group: Group<'_>,
        (dtype, wire): (DataType, Option<DataType>),
        reduction: Reduction,
        data: &mut [u8],
    ) -> Result<()> {
        self.planned(mesh, group, (dtype, wire), data.len(), |mesh, levels, plan| {
            run(mesh, group, levels, plan, (dtype, wire), reduction, data)
        })
    }

    /// As [`allreduce`](Self::allreduce), with which other ranks may answer it. Within a host it copies nothing.
    pub fn allreduce_segments(
        &mut self,
        mesh: &mut Mesh,
        group: Group<'_>,
        (dtype, wire): (DataType, Option<DataType>),
        reduction: Reduction,
        data: &mut Segments<'_>,
    ) -> Result<()> {
        let mut gathered = std::mem::take(&mut self.gathered);
        let outcome = self.planned(mesh, group, (dtype, wire), data.len(), |mesh, levels, plan| {
            let is_pairwise = plan == PAIRWISE && wire.is_none() && group.size() > 1 && !data.is_empty();
            if is_pairwise && in_place::is_available(mesh, group)? {
                let reducer = Reducer::new(dtype, reduction, group.size());
                data.pieces(0..data.len()).for_each(|(_, piece)| reducer.prepare(piece));
                return in_place::allreduce(mesh, group, &reducer, data);
            }
            gathered.resize(gathered.len().max(data.len()), 0);
            let whole = &mut gathered[..data.len()];
            data.read(0, whole);
            run(mesh, group, levels, plan, (dtype, wire), reduction, whole).map(|()| data.write(0, whole))
        });
        self.gathered = gathered;
        outcome
    }

    /// Has `allreduce` follow the best plan for so many bytes, and learns from its time.
    fn planned(
        &mut self,
        mesh: &mut Mesh,
        group: Group<'_>,
        (dtype, wire): (DataType, Option<DataType>),
        bytes: usize,
        allreduce: impl FnOnce(&mut Mesh, &Levels, Plan) -> Result<()>,
    ) -> Result<()> {
        let subset = (group.size() < mesh.size()).then(|| Levels::of(mesh, group.ranks()));
        let levels = subset.as_ref().unwrap_or(&self.all_ranks);
        let started = Instant::now();
        let plan = if dtype.is_half_precision() {
            PAIRWISE
        } else {
            self.model.best(self.overrides, levels.placement, bytes)
        };
        mesh.chunk_bytes = self.model.chunk_bytes(levels.placement);
        allreduce(mesh, levels, plan)?;
        if self.tuning == Tuning::Adaptive
            && subset.is_none()
            && wire.is_none()
            && group.size() > 1
            && bytes >= MIN_TIMED_BYTES
        {
            self.learn(mesh, group, plan, bytes, started.elapsed().as_secs_f64())?;
        }
        Ok(())
    }

    /// An allreduce whose result for an element does not depend on the element's place in `data`, or on the
    /// length. Both butterflies add the ranks in one tree, where a ring begins each part at another rank.
    pub fn allreduce_by_butterfly(
        &self,
        mesh: &mut Mesh,
        group: Group<'_>,
        dtype: DataType,
        reduction: Reduction,
        data: &mut [u8],
    ) -> Result<()> {
        let seconds = |algorithm| {
            let placement = Placement { ranks: group.size(), ..self.all_ranks.placement };
            self.model.seconds(Plan { algorithm, hierarchical: false }, placement, data.len())
        };
        let algorithm = if seconds(Algorithm::HalvingDoubling) < seconds(Algorithm::RecursiveDoubling) {
            Algorithm::HalvingDoubling
        } else {
            Algorithm::RecursiveDoubling
        };
        algorithms::allreduce(mesh, group, algorithm, dtype, reduction, data)
    }

    fn learn(
        &mut self,
        mesh: &mut Mesh,
        group: Group<'_>,
        plan: Plan,
        bytes: usize,
        seconds: f64,
    ) -> Result<()> {
        let placement = self.all_ranks.placement;
        let [fixed, at_one] = [0.0, 1.0].map(|seconds_per_byte| {
            let mut model = self.model;
            model.bottleneck(placement).seconds_per_byte = seconds_per_byte;
            model.seconds(plan, placement, bytes)
        });
        self.seconds_per_byte =
            self.seconds_per_byte.min((seconds - fixed).max(seconds / 4.0) / (at_one - fixed));
        self.timed += 1;
        if self.timed < CORRECTION_BASE || CORRECTION_BASE.pow(self.timed.ilog(CORRECTION_BASE)) != self.timed
        {
            return Ok(());
        }
        // All ranks take the slowest one's measurements. The closure also gives the time of one of its steps.
        let mut allreduce_max = |values: &mut [f64]| {
            let max = ReduceOp::Max.into();
            let started = Instant::now();
            algorithms::allreduce(
                mesh,
                group,
                Algorithm::RecursiveDoubling,
                DataType::Float64,
                max,
                cast_slice_mut(values),
            )
            .map(|()| started.elapsed().as_secs_f64() / f64::from(group.size().next_power_of_two().ilog2()))
        };
        let latency = (0..LATENCY_SAMPLES)
            .try_fold(f64::INFINITY, |best, _| allreduce_max(&mut [0.0]).map(|step| best.min(step)))?;
        let mut values = [latency, std::mem::replace(&mut self.seconds_per_byte, f64::INFINITY)];
        allreduce_max(&mut values)?;
        *self.model.bottleneck(placement) = LinkCost { latency: values[0], seconds_per_byte: values[1] };
        Ok(())
    }
}

fn run(
    mesh: &mut Mesh,
    group: Group<'_>,
    levels: &Levels,
    plan: Plan,
    (dtype, wire): (DataType, Option<DataType>),
    reduction: Reduction,
    data: &mut [u8],
) -> Result<()> {
    let flat = |mesh: &mut Mesh, group: Group<'_>, reduction, data: &mut [u8]| match wire {
        Some(wire) if dtype == DataType::Float32 => {
            algorithms::compressed(mesh, group, wire, reduction, data)
        }
        _ => algorithms::allreduce(mesh, group, plan.algorithm, dtype, reduction, data),
    };
    if plan.hierarchical {
        levels.allreduce(mesh, dtype, reduction, data, flat)
    } else {
        flat(mesh, group, reduction, data)
    }
}
