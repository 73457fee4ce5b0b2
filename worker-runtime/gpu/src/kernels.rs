//! Launches the kernels whose source is in [`ptx`](mod@crate::ptx).

use roundel_collectives::DataType;

use crate::cuda::Device;
use crate::error::Result;
use crate::host_wait::HostWait;
use crate::ptx::Kernel;

const THREADS_PER_BLOCK: u32 = 256;
const MAX_BLOCKS: u64 = 2048;

/// Queues `to[i] = from[i] × factor ÷ divisor` on the collectives' stream. Only integers have a divisor.
pub(crate) fn launch(
    device: &Device,
    kernel: Kernel,
    dtype: DataType,
    [from, to]: [u64; 2],
    count: usize,
    factor: f64,
    divisor: usize,
) -> Result<()> {
    if count == 0 || (from == to && factor == 1.0 && divisor == 1) {
        return Ok(());
    }
    let blocks = (count as u64).div_ceil(THREADS_PER_BLOCK.into()).min(MAX_BLOCKS) as u32;
    let mut arguments = [from, to, count as u64, factor.to_bits(), divisor as u64];
    device.launch(&kernel.name(dtype), blocks, THREADS_PER_BLOCK, &mut arguments)
}

/// Multiplies the `bytes` at `address`, whose data is ready, by `factor ÷ divisor`, and waits for that.
pub fn scale(
    device: &'static Device,
    wait: &HostWait,
    dtype: DataType,
    address: u64,
    bytes: usize,
    factor: f64,
    divisor: usize,
) -> Result<()> {
    let (factor, divisor) = if dtype.is_float() { (factor / divisor as f64, 1) } else { (factor, divisor) };
    launch(device, Kernel::Scale, dtype, [address; 2], bytes / dtype.size(), factor, divisor)?;
    wait.until_stream_is_idle(device, device.collectives)
}
