//! Runs the operations that the matcher has made ready, and completes this rank's requests in them.

use roundel_collectives::{Group, Mesh};

use crate::backend::{Backend, CollectiveKind, Context, Execution, Results};
use crate::error::{Error, Result};
use crate::lowering::{self, ResultPlan};
use crate::matcher::{MatchedOp, Matcher};
use crate::operation::Operation;
use crate::pending::PendingOp;
use crate::process_sets::ProcessSets;
use crate::queue::SubmissionQueue;
use crate::request::Output;
use crate::shared::Shared;
use crate::tracker::{Executor, OpId};
use crate::{inline, mismatch};

type ReadyOp = MatchedOp<PendingOp>;

pub(crate) struct Dispatcher {
    /// The most preferred comes first.
    backends: Vec<Box<dyn Backend>>,
    /// How many ranks each worker has, if all have equally many.
    slots: Option<usize>,
    shared: Shared,
}

fn own_ids(ops: &[ReadyOp]) -> impl Iterator<Item = OpId> {
    ops.iter().flat_map(|op| &op.own).map(|own| own.op_id)
}

/// Whether two neighbours are allreduces that can run as one collective.
fn can_batch(one: &ReadyOp, next: &ReadyOp) -> bool {
    // A joined rank's zeros are in host memory, so it could not batch them with its GPU tensors.
    let runs_alone = one.signature.on_device && (one.has_joined_ranks() || next.has_joined_ranks());
    let (one, next) = (&one.signature, &next.signature);
    !runs_alone
        && matches!(one.operation, Operation::Allreduce(_) | Operation::Compressed(..))
        && one.is_captured == next.is_captured
        && (one.set, &one.operation, one.on_device) == (next.set, &next.operation, next.on_device)
}

/// Completes the requests of one collective. Only allreduces come several at a time, and they have no
/// output, so the plan is that of the first request.
fn complete_batch(
    queue: &SubmissionQueue,
    requests: impl Iterator<Item = PendingOp>,
    plan: ResultPlan,
    outcome: Result<Results>,
) {
    match outcome {
        Ok(Results { new_buffers, pending }) => {
            let mut output = Some(plan.into_output(new_buffers));
            for request in requests {
                queue.complete(request, Ok(output.take().unwrap_or(Output::None)), pending.clone());
            }
        }
        Err(error) => {
            for request in requests {
                queue.complete(request, Err(error.clone()), None);
            }
        }
    }
}

impl Dispatcher {
    pub(crate) fn new(backends: Vec<Box<dyn Backend>>, slots: Option<usize>, shared: Shared) -> Self {
        Self { backends, slots, shared }
    }

    /// Runs all that is ready, in order. After an error the unfinished operations stay in the matcher,
    /// where the engine finds their requests when it stops.
    pub(crate) fn run_ready(&mut self, mesh: &mut Mesh, matcher: &mut Matcher<PendingOp>) -> Result<()> {
        let Matcher { ready, sets, .. } = matcher;
        self.shared.tracker.matched(own_ids(ready));
        ready.retain_mut(|op| match mismatch::find(op) {
            Some(error) => {
                self.complete(op, Err(error));
                false
            }
            None => true,
        });
        for batch in ready.chunk_by_mut(can_batch) {
            let members = batch[0].members.clone();
            let Some(group) = Group::new(&members, mesh.rank()) else { continue };
            // This rank may have aborted since it answered the round. Then it must send nothing more.
            if !batch.iter().all(inline::has_all_payloads) {
                self.shared.failure.check()?;
            }
            self.shared.tracker.started(own_ids(batch), Executor::Host);
            if let Some(kind) = lowering::kind_of(&batch[0], self.slots) {
                self.run_inline(batch, kind, group)?;
                self.run_on_backend(mesh, batch, kind, group)?;
            } else {
                let output = self.run_control(&batch[0], sets);
                self.complete(&mut batch[0], output);
            }
        }
        ready.clear();
        Ok(())
    }

    /// Runs an operation that moves no data.
    fn run_control(&mut self, op: &ReadyOp, sets: &mut ProcessSets) -> Result<Output> {
        match &op.signature.operation {
            Operation::Join => Ok(Output::Joined(op.last)),
            Operation::AddProcessSet { ranks } => {
                let set = sets.add(ranks).ok_or_else(|| Error::Invalid("duplicate process set".into()))?;
                tracing::debug!("added process set {} of {} ranks", set.0, ranks.len());
                self.shared.queue.update_sets(sets.by_id());
                Ok(Output::ProcessSet(set))
            }
            Operation::RemoveProcessSet(set) => {
                sets.remove(*set);
                for backend in &mut self.backends {
                    backend.release(*set);
                }
                tracing::debug!("removed process set {}", set.0);
                self.shared.queue.update_sets(sets.by_id());
                Ok(Output::None)
            }
            // A barrier is over once it has been matched.
            _ => Ok(Output::None),
        }
    }

    /// Runs those of a batch whose data has come with the rounds.
    fn run_inline(&self, batch: &mut [ReadyOp], kind: CollectiveKind, group: Group<'_>) -> Result<()> {
        for op in batch.iter_mut().filter(|op| inline::is_inline(op)) {
            let plan = ResultPlan::new(op, kind, group.position());
            let mut output = plan.allocate(op)?.pop();
            let results = inline::run(op, op.members[group.position()], output.as_mut());
            drop(output);
            self.complete(op, Ok(plan.into_output(results.new_buffers)));
        }
        Ok(())
    }

    /// Runs the rest of a batch as one collective.
    fn run_on_backend(
        &mut self,
        mesh: &mut Mesh,
        batch: &mut [ReadyOp],
        kind: CollectiveKind,
        group: Group<'_>,
    ) -> Result<()> {
        let mut ops: Vec<_> = batch.iter_mut().filter(|op| !inline::is_inline(op)).collect();
        let Some(first) = ops.first_mut() else { return Ok(()) };
        if let Err(error) = lowering::check_supported(first, kind) {
            self.complete(first, Err(error));
            return Ok(());
        }
        let plan = ResultPlan::new(first, kind, group.position());
        let members = first.members.clone();
        let mut context = Context { mesh, members: &members, group, backends: &mut self.backends };
        let execution = lowering::execute(&mut context, &mut ops, &plan)?;

        let requests = ops.into_iter().filter_map(|op| op.own.take());
        match execution {
            Execution::Finished(results) => complete_batch(&self.shared.queue, requests, plan, Ok(results)),
            Execution::Refused(reason) => {
                for request in requests {
                    let error = Error::Rejected(format!("{}: {reason}", request.signature));
                    self.shared.queue.complete(request, Err(error), None);
                }
            }
            Execution::Deferred(start) => {
                let requests: Vec<_> = requests.collect();
                self.shared.tracker.started(requests.iter().map(|request| request.op_id), Executor::Nccl);
                for request in &requests {
                    request.handle.mark_on_gpu();
                }
                let queue = self.shared.queue.clone();
                let failure = self.shared.failure.clone();
                start(Box::new(move |outcome| {
                    let outcome = outcome.map_err(|error| failure.root_cause(error));
                    complete_batch(&queue, requests.into_iter(), plan, outcome);
                }));
            }
        }
        Ok(())
    }

    fn complete(&self, op: &mut ReadyOp, output: Result<Output>) {
        if let Some(own) = op.own.take() {
            self.shared.queue.complete(own, output, None);
        }
    }
}
