//! What each op asks of the engine, and what it makes of the answer.

use std::ffi::CStr;
use std::sync::Arc;

use parking_lot::Mutex;
use roundel_collectives::Rank;
use roundel_engine::{Buffer, HostMemory, Layout, Operation, Outcome, Output, Request, SetId, Tensor};

use super::context::{Context, Iteration};
use super::current;
use super::done::Done;
use super::status::{Failure, Result};
use crate::reduce::{ReduceOp, ReduceSpec};

/// The values of the attribute `naming`. With any other, the `label` input is the name.
const BY_NODE: i64 = 1;
const BY_NODE_WITHOUT_SCOPE: i64 = 2;

/// Which op a kernel is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Allreduce,
    Allgather,
    Broadcast,
    Alltoall,
    Reducescatter,
    Join,
    Topology,
}

/// `TopologyField` of `horovod.tensorflow._ops`.
#[derive(Clone, Copy)]
enum TopologyField {
    Rank,
    Size,
    LocalRank,
    LocalSize,
}

/// A collective, with the parameters that its node's attributes give it.
enum Collective {
    Allreduce(ReduceSpec),
    Allgather,
    Broadcast { root: Rank },
    Alltoall { has_splits: bool },
    Reducescatter(ReduceSpec),
    Join,
}

/// What a kernel does when it runs.
enum Action {
    Run(Collective),
    Read(TopologyField),
}

impl Action {
    /// The error says which attribute is not valid.
    fn parse(kind: Kind, attribute: &impl Fn(&CStr) -> i64) -> std::result::Result<Self, String> {
        let argument = attribute(c"argument");
        // A float attribute has only 32 bits, so a scale is kept as the bits of an integer.
        let scale = |name| f64::from_bits(attribute(name) as u64);
        let spec = || match ReduceOp::from_constant(argument) {
            Some(op) => Ok(ReduceSpec {
                op,
                prescale: scale(c"prescale_bits"),
                postscale: scale(c"postscale_bits"),
                wire: None,
            }),
            None => Err(format!("op must be Average, Sum, Adasum, Min, Max or Product, not {argument}")),
        };
        Ok(match kind {
            Kind::Allreduce => Self::Run(Collective::Allreduce(spec()?)),
            Kind::Reducescatter => Self::Run(Collective::Reducescatter(spec()?)),
            Kind::Allgather => Self::Run(Collective::Allgather),
            Kind::Alltoall => Self::Run(Collective::Alltoall { has_splits: argument != 0 }),
            Kind::Broadcast => {
                let root = argument.try_into().map_err(|_| format!("invalid root rank {argument}"))?;
                Self::Run(Collective::Broadcast { root: Rank(root) })
            }
            Kind::Join => Self::Run(Collective::Join),
            Kind::Topology => Self::Read(match argument {
                0 => TopologyField::Rank,
                1 => TopologyField::Size,
                2 => TopologyField::LocalRank,
                3 => TopologyField::LocalSize,
                _ => return Err(format!("the topology has no field {argument}")),
            }),
        })
    }
}

/// Where a collective's name comes from.
enum Naming {
    /// The op's last input, as in eager mode.
    Input,
    Node(String),
    /// The node and the iteration of its loop, since the iterations of a v1 loop overlap.
    NodeAndIteration(String),
}

impl Naming {
    fn parse(node: &str, attribute: &impl Fn(&CStr) -> i64) -> Self {
        let name = match attribute(c"naming") {
            BY_NODE => without_serial_numbers(node),
            BY_NODE_WITHOUT_SCOPE => node.rsplit_once('/').map_or(node, |(_, name)| name).into(),
            _ => return Self::Input,
        };
        if attribute(c"per_iteration") == 0 { Self::Node(name) } else { Self::NodeAndIteration(name) }
    }

    fn name(&self, context: Context) -> Result<Option<String>> {
        Ok(match self {
            Self::Input => {
                let mut label = context.input(context.input_count() - 1)?;
                Some(String::from_utf8_lossy(label.bytes()).into_owned()).filter(|label| !label.is_empty())
            }
            Self::Node(node) => Some(node.clone()),
            Self::NodeAndIteration(node) => {
                let Iteration { frame, number } = context.iteration();
                Some(format!("{node} in iteration {number} of loop {frame:x}"))
            }
        })
    }
}

/// Inlining puts a serial number into the path of each loop body and branch, as in `while/body/_7/x`.
/// That number differs between ranks, since it also counts what only some have, such as summaries.
fn without_serial_numbers(node: &str) -> String {
    let is_serial = |part: &str| part.strip_prefix('_').is_some_and(|rest| rest.parse::<u64>().is_ok());
    node.split('/').filter(|part| !is_serial(part)).collect::<Vec<_>>().join("/")
}

/// One node of a graph, or one set of attributes in eager mode.
pub(super) struct Kernel {
    kind: Kind,
    /// An attribute that is not valid fails each run, and not the making of the kernel.
    action: std::result::Result<Action, String>,
    naming: Naming,
    set: SetId,
}

impl Kernel {
    pub(super) fn new(kind: Kind, node: &str, attribute: impl Fn(&CStr) -> i64) -> Self {
        Self {
            kind,
            action: Action::parse(kind, &attribute),
            naming: Naming::parse(node, &attribute),
            set: SetId(attribute(c"process_set") as usize),
        }
    }

    /// Runs the kernel to its end on this thread.
    pub(super) fn compute(&self, context: Context) -> Result<()> {
        match self.action.as_ref().map_err(Failure::invalid)? {
            Action::Run(collective) => {
                // Ctrl-C can end this wait, and the context with it, while the collective goes on. So the
                // engine must not allocate through the context, and its results are copied.
                let request = self.request(collective, context)?;
                let outcome = current::admitted_session()?.run(request)?;
                copy_gathered(context, &outcome)?;
                set_outputs(self.kind, context, outcome)
            }
            Action::Read(field) => {
                let topology = current::session()?.topology();
                let value = match field {
                    TopologyField::Rank => topology.rank,
                    TopologyField::Size => topology.size,
                    TopologyField::LocalRank => topology.local_rank,
                    TopologyField::LocalSize => topology.local_size,
                };
                context.set_integers(0, Vec::new(), &[value])
            }
        }
    }

    /// Starts the kernel and returns. The thread that finishes its collective ends it.
    pub(super) fn start(&self, context: Context, done: Done) {
        // The engine drops the callback of a request that it refuses, so this thread shares `done` with it.
        let done = Arc::new(Mutex::new(Some(done)));
        let end = move |result| {
            context.set_status(result);
            let done = done.lock().take();
            if let Some(done) = done {
                done.call();
            }
        };
        let Ok(Action::Run(collective)) = &self.action else { return end(self.compute(context)) };
        let kind = self.kind;
        let end_later = end.clone();
        let submitted = self.request(collective, context).and_then(|request| {
            let is_gathering = matches!(collective, Collective::Allgather | Collective::Alltoall { .. });
            let request = if is_gathering {
                Request { allocator: Some(Arc::new(context)), ..request }
            } else {
                request
            };
            Ok(current::admitted_session()?.submit_then(request, move |outcome| {
                end_later(
                    outcome.map_err(Failure::from).and_then(|outcome| set_outputs(kind, context, outcome)),
                );
            })?)
        });
        if submitted.is_err() {
            end(submitted);
        }
    }

    fn request(&self, collective: &Collective, context: Context) -> Result<Request> {
        let (verb, operation) = match collective {
            Collective::Allreduce(spec) => ("allreduce", spec.allreduce()),
            Collective::Reducescatter(spec) => {
                ("reducescatter", spec.reducescatter().map_err(Failure::aborted)?)
            }
            Collective::Allgather => ("allgather", Operation::Allgather),
            Collective::Alltoall { has_splits } => {
                ("alltoall", Operation::Alltoall { splits: has_splits.then(|| splits(context)).transpose()? })
            }
            Collective::Broadcast { root } => ("broadcast", Operation::Broadcast { root: *root }),
            Collective::Join => {
                return Ok(Request {
                    set: self.set,
                    name: None,
                    operation: Operation::Join,
                    tensors: vec![],
                    allocator: None,
                });
            }
        };
        // The last input is the label, and an alltoall has its splits before that.
        let count = if self.kind == Kind::Alltoall { 1 } else { context.input_count() - 1 };
        let tensor = |index| match collective {
            Collective::Allreduce(_) | Collective::Broadcast { .. } => {
                context.output_from_input(index).map(Tensor::from)
            }
            // The engine reduces in place, and other nodes may read the input.
            Collective::Reducescatter(_) => context.input(index).map(|mut input| Tensor {
                buffer: Buffer::Host(Box::new(input.bytes().to_vec())),
                layout: input.layout.clone(),
            }),
            _ => context.input(index).map(Tensor::from),
        };
        Ok(Request {
            set: self.set,
            name: self.naming.name(context)?.map(|name| format!("{verb}.{name}")),
            operation,
            tensors: (0..count).map(tensor).collect::<Result<_>>()?,
            allocator: None,
        })
    }
}

/// The second input of an alltoall.
fn splits(context: Context) -> Result<Vec<usize>> {
    let mut input = context.input(1)?;
    let is_vector = input.layout.shape.len() == 1;
    let splits = input.bytes().as_chunks().0.iter().map(|split| i32::from_ne_bytes(*split).try_into().ok());
    match splits.collect::<Option<_>>() {
        Some(splits) if is_vector => Ok(splits),
        _ => Err(Failure::invalid("splits must be a 1-D tensor with no negative number in it.")),
    }
}

fn with_rows(layout: &Layout, rows: usize) -> Layout {
    Layout {
        dtype: layout.dtype,
        shape: [rows].into_iter().chain(layout.shape.iter().skip(1).copied()).collect(),
    }
}

/// Copies the results of an allgather or an alltoall that the engine holds into the kernel's outputs.
fn copy_gathered(context: Context, outcome: &Outcome) -> Result<()> {
    if let Output::Gathered(all) = &outcome.output {
        for (index, (tensor, gathered)) in outcome.tensors.iter().zip(all).enumerate() {
            context.set_output(
                index,
                with_rows(&tensor.layout, gathered.rows.iter().sum()),
                &gathered.bytes,
            )?;
        }
    }
    Ok(())
}

/// Sets the outputs that the collective has not written to directly.
fn set_outputs(kind: Kind, context: Context, Outcome { tensors, output, .. }: Outcome) -> Result<()> {
    match output {
        Output::Gathered(all) if kind == Kind::Alltoall => {
            let received = &all[0].rows;
            context.set_integers(1, vec![received.len()], received)?;
        }
        Output::Rows(all) => {
            for (index, (mut tensor, rows)) in tensors.into_iter().zip(all).enumerate() {
                let row_bytes = with_rows(&tensor.layout, 1).bytes();
                let layout = with_rows(&tensor.layout, rows.len());
                let own = &tensor.host_bytes()[rows.start * row_bytes..rows.end * row_bytes];
                context.set_output(index, layout, own)?;
            }
        }
        Output::Joined(Rank(last)) => context.set_integers(0, Vec::new(), &[last])?,
        Output::None | Output::Gathered(_) | Output::ProcessSet(_) => {}
    }
    Ok(())
}
