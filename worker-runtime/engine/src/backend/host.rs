//! The back end for host memory, over Roundel's own links.

use roundel_collectives::{self as collectives, DataType, Group, Mesh, Overrides, ReduceOp, Reduction};
use roundel_collectives::{Tuner, Tuning};

use super::collective::{Collective, CollectiveKind, Operand, Results};
use super::fusion::{FusionBuffer, MAX_FUSED_TENSOR_BYTES};
use super::interface::{Backend, Context, Execution, Support};
use crate::error::Result;
use crate::settings::Settings;
use crate::tensor::HostMemory;

/// Supports every collective in host memory, so it comes last.
pub(super) struct Host {
    tuner: Tuner,
    tuning: Tuning,
    overrides: Overrides,
    fusion: FusionBuffer,
}

impl Host {
    pub(super) fn new(mesh: &Mesh, settings: &Settings, tuning: Tuning) -> Self {
        let overrides = settings.overrides;
        Self {
            tuner: Tuner::new(mesh, overrides, tuning),
            tuning,
            overrides,
            fusion: FusionBuffer::new(settings),
        }
    }

    /// Small neighbours are fused. But timing decides which tensors are ready together, so where the bits
    /// must repeat, only those are that a butterfly may reduce, whose result does not depend on neighbours.
    fn allreduce(
        &mut self,
        mesh: &mut Mesh,
        group: Group<'_>,
        reduction: Reduction,
        wire: Option<DataType>,
        operands: &mut [Operand<'_>],
    ) -> Result<()> {
        let Self { tuner, fusion, .. } = self;
        let must_repeat = self.tuning == Tuning::Repeatable;
        let allows_butterfly = wire.is_none() && self.overrides == Overrides::default();
        let is_fusable = |operand: &Operand<'_>| {
            operand.bytes <= MAX_FUSED_TENSOR_BYTES
                && (!must_repeat || (allows_butterfly && !operand.dtype.is_half_precision()))
        };
        for neighbours in operands.chunk_by_mut(|one, next| is_fusable(one) && is_fusable(next)) {
            match neighbours {
                [alone] if !is_fusable(alone) => {
                    let types = (alone.dtype, wire);
                    if let Some(mut segments) = alone.buffer.host_memory().and_then(HostMemory::segments) {
                        tuner.allreduce_segments(mesh, group, types, reduction, &mut segments)?;
                        continue;
                    }
                    tuner.allreduce(mesh, group, types, reduction, alone.buffer.host_bytes())?;
                }
                _ if must_repeat => fusion.reduce(neighbours, |dtype, data| {
                    Ok(tuner.allreduce_by_butterfly(mesh, group, dtype, reduction, data)?)
                })?,
                _ => fusion.reduce(neighbours, |dtype, data| {
                    Ok(tuner.allreduce(mesh, group, (dtype, wire), reduction, data)?)
                })?,
            }
        }
        Ok(())
    }
}

impl Backend for Host {
    fn supports(&self, collective: &Collective<'_, '_>) -> Support {
        collective.device.is_none().into()
    }

    fn execute(
        &mut self,
        context: &mut Context<'_>,
        collective: &mut Collective<'_, '_>,
    ) -> Result<Execution> {
        let mesh = &mut *context.mesh;
        let group = context.group;
        let operands = &mut *collective.operands;
        let mut results = Results::default();
        match collective.kind {
            CollectiveKind::Allreduce { reduction, wire } => {
                self.allreduce(mesh, group, reduction, wire, operands)?;
            }
            CollectiveKind::Adasum { prescale, postscale, block_size } => {
                let block = group.block(block_size);
                let counterparts = group.counterparts(block_size);
                let across_blocks = Group::new(&counterparts, mesh.rank()).unwrap_or(group);
                for operand in operands {
                    let data = operand.buffer.host_bytes();
                    self.tuner.allreduce(
                        mesh,
                        block,
                        (operand.dtype, None),
                        ReduceOp::Average.into(),
                        data,
                    )?;
                    collectives::adasum(mesh, across_blocks, operand.dtype, (prescale, postscale), data)?;
                }
            }
            CollectiveKind::Reducescatter(reduction) => {
                for operand in operands {
                    let data = operand.buffer.host_bytes();
                    collectives::reducescatter(mesh, group, operand.dtype, reduction, data, &operand.counts)?;
                }
            }
            CollectiveKind::Broadcast { root } => {
                for operand in operands {
                    collectives::broadcast(mesh, group, root, operand.buffer.host_bytes())?;
                }
            }
            CollectiveKind::Allgather => {
                for operand in operands {
                    operand.gather_on_host(&mut results, |input, _, counts, output| {
                        collectives::allgather_into(mesh, group, input, counts, output)
                    })?;
                }
            }
            CollectiveKind::Alltoall => {
                for operand in operands {
                    operand.gather_on_host(&mut results, |input, sent, received, output| {
                        collectives::alltoall_into(mesh, group, input, sent, received, output)
                    })?;
                }
            }
        }
        Ok(Execution::Finished(results))
    }
}
