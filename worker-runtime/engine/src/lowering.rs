//! Turns matched operations into a collective of buffers and counts, and its results into an output.

use roundel_gpu::Event;

use crate::allocator::allocate_checked;
use crate::backend::{Collective, CollectiveKind, Context, Execution, NewBuffer, Operand};
use crate::counts;
use crate::error::{Error, Result};
use crate::matcher::MatchedOp;
use crate::operation::{Operation, SetId};
use crate::pending::PendingOp;
use crate::request::{Gathered, Output};
use crate::tensor::{Buffer, Tensor, record_ready_events};

/// What the back ends must do for an operation, or `None` if it moves no data. `slots` is the number of
/// ranks in each worker, if all have equally many.
pub(crate) fn kind_of<Own>(op: &MatchedOp<Own>, slots: Option<usize>) -> Option<CollectiveKind> {
    Some(match op.signature.operation {
        Operation::Allreduce(reduction) => CollectiveKind::Allreduce { reduction, wire: None },
        Operation::Compressed(reduction, wire) => CollectiveKind::Allreduce { reduction, wire: Some(wire) },
        Operation::Adasum { prescale, postscale } => {
            // As in Horovod, the GPUs of a worker are averaged first.
            let block_size = slots.filter(|_| op.signature.on_device).unwrap_or(1);
            CollectiveKind::Adasum { prescale, postscale, block_size }
        }
        Operation::Reducescatter(reduction) => CollectiveKind::Reducescatter(reduction),
        Operation::Broadcast { root } => {
            CollectiveKind::Broadcast { root: op.members.partition_point(|member| *member < root) }
        }
        Operation::Allgather => CollectiveKind::Allgather,
        Operation::Alltoall { .. } => CollectiveKind::Alltoall,
        Operation::Barrier
        | Operation::Join
        | Operation::AddProcessSet { .. }
        | Operation::RemoveProcessSet(_) => return None,
    })
}

/// Fails for an Adasum that Horovod does not define. All ranks find the same.
pub(crate) fn check_supported<Own>(op: &MatchedOp<Own>, kind: CollectiveKind) -> Result<()> {
    let CollectiveKind::Adasum { block_size, .. } = kind else { return Ok(()) };
    let signature = &op.signature;
    let blocks = op.members.len() / block_size;
    let problem = if signature.set != SetId::GLOBAL {
        "Adasum takes only the global process set.".into()
    } else if let Some(layout) = signature.layouts.iter().find(|layout| !layout.dtype.is_float()) {
        format!("Adasum of {} is not supported.", layout.dtype)
    } else if !blocks.is_power_of_two() {
        let noun = if block_size == 1 { "ranks" } else { "workers" };
        format!("Adasum needs a power of two of {noun}, not {blocks}.")
    } else {
        return Ok(());
    };
    Err(Error::Unsupported(format!("{signature}: {problem}")))
}

/// How this rank's result is made up of the ranks' rows.
pub(crate) struct ResultPlan {
    kind: CollectiveKind,
    position: usize,
    /// See [`counts::result_rows`].
    rows: Vec<Vec<usize>>,
}

impl ResultPlan {
    pub(crate) fn new<Own>(op: &MatchedOp<Own>, kind: CollectiveKind, position: usize) -> Self {
        Self { kind, position, rows: counts::result_rows(op, position) }
    }

    /// Gives one buffer for each tensor, or none if the request has no allocator or makes no new tensors.
    pub(crate) fn allocate(&self, op: &mut MatchedOp<PendingOp>) -> Result<Vec<Buffer>> {
        let mut outputs = Vec::new();
        if let Some(PendingOp { allocator: Some(allocator), tensors, ready, .. }) = &mut op.own
            && op.signature.operation.gathers_rows()
        {
            for (index, (tensor, rows)) in tensors.iter().zip(&self.rows).enumerate() {
                let layout = tensor.layout.with_rows(rows.iter().sum());
                outputs.push(allocate_checked(&**allocator, index, &layout, tensor.buffer.device())?);
            }
            // A caching allocator hands out memory that earlier work on its stream may still be using.
            ready.extend(record_ready_events(outputs.iter())?);
        }
        Ok(outputs)
    }

    pub(crate) fn into_output(self, new_buffers: Vec<NewBuffer>) -> Output {
        match self.kind {
            CollectiveKind::Reducescatter(_) => {
                Output::Rows(self.rows.iter().map(|rows| counts::range_of(rows, self.position)).collect())
            }
            CollectiveKind::Allgather | CollectiveKind::Alltoall => {
                let mut new_buffers = new_buffers.into_iter();
                let gathered = |rows| match new_buffers.next() {
                    Some(NewBuffer::Host(bytes)) => Gathered { rows, bytes, on_device: None },
                    Some(NewBuffer::Device(buffer)) => {
                        Gathered { rows, bytes: Vec::new(), on_device: Some(buffer) }
                    }
                    None => Gathered { rows, bytes: Vec::new(), on_device: None },
                };
                Output::Gathered(self.rows.into_iter().map(gathered).collect())
            }
            _ => Output::None,
        }
    }
}

/// Gives `ops` to the back ends as one collective. They are one operation, or several allreduces of one
/// kind, and `plan` is that of the first.
pub(crate) fn execute(
    context: &mut Context<'_>,
    ops: &mut [&mut MatchedOp<PendingOp>],
    plan: &ResultPlan,
) -> Result<Execution> {
    let mut outputs = plan.allocate(ops[0])?;
    let set = ops[0].signature.set;
    let has_joined_ranks = ops.iter().any(|op| op.has_joined_ranks());
    let mut total_bytes = 0;
    if ops[0].signature.operation.gathers_rows() {
        let layouts = ops[0].participants().flat_map(|(_, submission)| &submission.signature.layouts);
        total_bytes = layouts.map(|layout| layout.bytes()).sum();
    }

    // An operation that this rank has not submitted is one that it has joined, so it gives zeros.
    let mut zeros = Vec::new();
    for layout in ops.iter().filter(|op| op.own.is_none()).flat_map(|op| &op.signature.layouts) {
        zeros
            .push(Tensor { layout: layout.clone(), buffer: Buffer::Host(Box::new(vec![0; layout.bytes()])) });
    }
    let mut zeros = &mut zeros[..];

    let mut operands = Vec::new();
    let mut ready = Vec::new();
    let mut outputs = outputs.iter_mut();
    for op in ops {
        let (tensors, sent_rows) = match &mut op.own {
            Some(own) => {
                ready.append(&mut own.ready);
                (&mut own.tensors[..], counts::sent_rows(&own.signature, context.group.size()))
            }
            None => (zeros.split_off_mut(..op.signature.layouts.len()).unwrap_or_default(), Vec::new()),
        };
        for (index, Tensor { layout, buffer }) in tensors.iter_mut().enumerate() {
            operands.push(Operand {
                dtype: layout.dtype,
                bytes: layout.bytes(),
                buffer,
                counts: plan.rows.get(index).map_or_else(Vec::new, |rows| counts::in_bytes(rows, layout)),
                send_counts: counts::in_bytes(&sent_rows, layout),
                output: outputs.next(),
            });
        }
    }
    context.execute(&mut Collective {
        set,
        kind: plan.kind,
        operands: &mut operands,
        device: ready.first().map(Event::device),
        ready,
        has_joined_ranks,
        total_bytes,
    })
}
