//! The back end that takes GPU tensors through pinned host memory.

use roundel_gpu::{HostWait, Pinned, Staging};

use super::collective::{Collective, NewBuffer, Operand, Results};
use super::interface::{Backend, Context, Execution, Support};
use crate::error::Result;
use crate::tensor::{Buffer, HostMemory};

impl HostMemory for Pinned {
    fn bytes(&mut self) -> &mut [u8] {
        self.bytes()
    }
}

/// Supports every collective on a GPU: it has a back end for host memory run it on copies.
pub(super) struct Staged {
    wait: HostWait,
    /// Made for the first collective, which tells the GPU.
    staging: Option<Staging>,
}

impl Staged {
    pub(super) fn new(wait: HostWait) -> Self {
        Self { wait, staging: None }
    }
}

impl Backend for Staged {
    fn supports(&self, collective: &Collective<'_, '_>) -> Support {
        collective.device.is_some().into()
    }

    fn execute(
        &mut self,
        context: &mut Context<'_>,
        collective: &mut Collective<'_, '_>,
    ) -> Result<Execution> {
        let device = collective.device.expect("it supports only collectives on a GPU");
        let staging = self.staging.get_or_insert_with(|| Staging::new(device, self.wait.clone()));
        let mut gathered = Vec::new();
        let outcome = run(staging, context, collective, &mut gathered);
        if outcome.is_err() && device.is_stuck() {
            std::mem::forget(gathered);
            collective.leak_if_gpu_is_stuck();
        }
        outcome.map(Execution::Finished)
    }
}

/// The results of an allgather or an alltoall are left in `gathered`, since a copy to a stuck GPU may
/// still read them after this has failed.
fn run(
    staging: &mut Staging,
    context: &mut Context<'_>,
    collective: &mut Collective<'_, '_>,
    gathered: &mut Vec<NewBuffer>,
) -> Result<Results> {
    let spans: Vec<_> =
        collective.operands.iter().map(|operand| (operand.buffer.device_address(), operand.bytes)).collect();
    let pinned = staging.download(&spans, &collective.ready)?;
    let mut copies: Vec<_> = pinned.into_iter().map(|copy| Buffer::Host(Box::new(copy))).collect();

    let mut operands = Vec::new();
    for (operand, buffer) in collective.operands.iter().zip(&mut copies) {
        operands.push(Operand {
            dtype: operand.dtype,
            bytes: operand.bytes,
            buffer,
            counts: operand.counts.clone(),
            send_counts: operand.send_counts.clone(),
            output: None,
        });
    }
    *gathered = context.delegate(&mut collective.on_host(&mut operands))?.new_buffers;

    let mut results = Results::default();
    if gathered.is_empty() {
        let addresses = spans.iter().map(|(address, _)| *address);
        staging.upload(addresses.zip(copies.iter_mut().map(|copy| &*copy.host_bytes())))?;
    }
    for (operand, result) in collective.operands.iter().zip(&*gathered) {
        let NewBuffer::Host(bytes) = result else { unreachable!("a collective in host memory stays there") };
        match &operand.output {
            Some(output) => staging.upload([(output.device_address(), &bytes[..])].into_iter())?,
            None => results.new_buffers.push(NewBuffer::Device(staging.upload_new(bytes)?)),
        }
    }
    Ok(results)
}
