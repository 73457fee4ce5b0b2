//! Reduces small tensors in host memory together, which saves each the latency of a collective.

use roundel_collectives::DataType;

use super::collective::Operand;
use crate::error::Result;
use crate::settings::Settings;

/// Copying a larger tensor in and out costs more than a collective of its own.
pub(super) const MAX_FUSED_TENSOR_BYTES: usize = 128 << 10;
const MAX_FUSION_BYTES: usize = 2 << 20;

/// The buffer into which small neighbours of one type are copied.
pub(super) struct FusionBuffer {
    max_bytes: usize,
    bytes: Vec<u8>,
}

impl FusionBuffer {
    pub(super) fn new(settings: &Settings) -> Self {
        Self { max_bytes: settings.fusion_bytes.min(MAX_FUSION_BYTES), bytes: Vec::new() }
    }

    /// Has `reduce` work in place on the bytes of all `operands`, in as few calls as the limits allow.
    pub(super) fn reduce(
        &mut self,
        mut operands: &mut [Operand<'_>],
        mut reduce: impl FnMut(DataType, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        while !operands.is_empty() {
            let (batch, rest) = operands.split_at_mut(self.batch_length(operands));
            operands = rest;
            if let [alone] = batch {
                reduce(alone.dtype, alone.buffer.host_bytes())?;
                continue;
            }
            self.bytes.clear();
            for operand in batch.iter_mut() {
                self.bytes.extend_from_slice(operand.buffer.host_bytes());
            }
            reduce(batch[0].dtype, &mut self.bytes)?;
            let mut start = 0;
            for operand in batch {
                operand.buffer.host_bytes().copy_from_slice(&self.bytes[start..start + operand.bytes]);
                start += operand.bytes;
            }
        }
        Ok(())
    }

    /// How many of the first operands are reduced together. It is at least one.
    fn batch_length(&self, operands: &[Operand<'_>]) -> usize {
        let mut total = operands[0].bytes;
        let fits = |pair: &&[Operand<'_>]| {
            let (last, next) = (&pair[0], &pair[1]);
            total += next.bytes;
            last.dtype == next.dtype
                && last.bytes.max(next.bytes) <= MAX_FUSED_TENSOR_BYTES
                && total <= self.max_bytes
        };
        1 + operands.windows(2).take_while(fits).count()
    }
}
