//! The back end for tensors in main memory.

use std::ops::Range;
use std::sync::Arc;

use roundel_collectives::{
    self as collectives, DataType, Group, Mesh, Rank, ReduceOp, Reducer, Reduction, Tuner,
};

use crate::driver::Job;
use crate::matcher::Meeting;
use crate::mpi::{Team, Teams};
use crate::request::Signature;
use crate::{Gathered, Operation, Output, Result, SetId, Settings, Tensor, shares};

/// A round carries every rank's payload to every rank, so this is shared among them.
const PAYLOAD_BYTES_PER_ROUND: usize = 32 << 10;
/// Two ranks would swap as many bytes anyway, and across a network the step saved outweighs the copies.
const PAYLOAD_BYTES_OF_A_DISTANT_PAIR: usize = 64 << 10;
/// Copying a larger tensor in and out costs more than a collective of its own.
const LARGEST_FUSED_TENSOR: usize = 128 << 10;
const LARGEST_FUSION: usize = 2 << 20;

pub(crate) struct Cpu {
    fusion_bytes: usize,
    slots: Option<usize>,
    tuner: Tuner,
    teams: Teams,
    /// That of the collective that runs, if it goes through MPI.
    team: Option<Arc<Team>>,
    fused: Vec<u8>,
}

pub(crate) fn fits_in_round(bytes: usize, mesh: &Mesh) -> bool {
    bytes * mesh.size() <= PAYLOAD_BYTES_PER_ROUND
        || (mesh.size() == 2 && bytes <= PAYLOAD_BYTES_OF_A_DISTANT_PAIR && mesh.spans_hosts())
}

/// What travels with a request's signature, if its one tensor is small.
pub(crate) fn payload<'a>(signature: &Signature, tensors: &'a mut [Tensor], mesh: &Mesh) -> Option<&'a [u8]> {
    let [tensor] = tensors else { return None };
    let wanted = match signature.operation {
        Operation::Broadcast { root } => root == mesh.rank(),
        Operation::Reducescatter(_)
        | Operation::Alltoall { .. }
        | Operation::Adasum { .. }
        | Operation::Compressed(..) => false,
        _ => true,
    };
    (wanted && fits_in_round(tensor.layout.bytes(), mesh) && !signature.on_device)
        .then_some(tensor.host_bytes())
}

/// Whether the data came with the round, so that nothing is left to send.
pub(crate) fn has_payloads(meeting: &Meeting<Job>) -> bool {
    meeting
        .submissions
        .iter()
        .all(|submission| submission.as_ref().is_some_and(|submission| submission.payload.is_some()))
}

fn own_tensors(own: &mut Option<Job>) -> impl Iterator<Item = &mut Tensor> {
    own.iter_mut().flat_map(|job| &mut job.tensors)
}

impl Cpu {
    pub(crate) fn new(mesh: &Mesh, settings: &Settings) -> Self {
        Self {
            fusion_bytes: settings.fusion_bytes.min(LARGEST_FUSION),
            slots: settings.slots,
            tuner: Tuner::new(mesh, settings.overrides, settings.fusion_bytes > 0),
            teams: Teams::default(),
            team: None,
            fused: Vec::new(),
        }
    }

    /// Frees a process set's MPI communicator. All its ranks do so at the same point, as MPI demands.
    pub(crate) fn release(&mut self, set: SetId) {
        self.team = None;
        self.teams.release(set);
    }

    /// So many neighbours are averaged before an Adasum, as in Horovod.
    fn averaged(&self, signature: &Signature) -> usize {
        self.slots.filter(|_| signature.on_device).unwrap_or(1)
    }

    pub(crate) fn obstacle_to_adasum(&self, signature: &Signature, group: Group<'_>) -> Option<String> {
        let parties = group.size() / self.averaged(signature);
        if signature.set != SetId::GLOBAL {
            Some("Adasum takes only the global process set.".into())
        } else if let Some(odd) = signature.layouts.iter().find(|layout| !layout.dtype.is_float()) {
            Some(format!("Adasum of {} is not supported.", odd.dtype))
        } else {
            let noun = if parties == group.size() { "ranks" } else { "workers" };
            (!parties.is_power_of_two())
                .then(|| format!("Adasum needs a power of two of {noun}, not {parties}."))
        }
    }

    fn adasum(
        &mut self,
        mesh: &mut Mesh,
        group: Group<'_>,
        scales: (f64, f64),
        meeting: &mut Meeting<Job>,
    ) -> Result<()> {
        let averaged = self.averaged(&meeting.signature);
        let counterparts = group.counterparts(averaged);
        let across = Group::new(&counterparts, mesh.rank()).unwrap_or(group);
        for tensor in own_tensors(&mut meeting.own) {
            let (dtype, data) = (tensor.layout.dtype, tensor.host_bytes());
            self.tuner.allreduce(
                mesh,
                group.block(averaged),
                (dtype, None),
                ReduceOp::Average.into(),
                data,
            )?;
            collectives::adasum(mesh, across, dtype, scales, data)?;
        }
        Ok(())
    }

    /// Runs meetings of GPU tensors, if a CUDA-aware MPI takes them as they are.
    pub(crate) fn pass_through(
        &mut self,
        mesh: &mut Mesh,
        group: Group<'_>,
        meetings: &mut [Meeting<Job>],
    ) -> Result<bool> {
        let team = self
            .teams
            .of(mesh, group, meetings[0].signature.set)?
            .filter(|team| team.passes_through(meetings));
        team.map_or(Ok(false), |team| {
            meetings.iter_mut().try_for_each(|meeting| team.run_on_gpu(meeting)).map(|()| true)
        })
    }

    /// Runs one meeting, or several allreduces of one kind.
    pub(crate) fn run(
        &mut self,
        mesh: &mut Mesh,
        group: Group<'_>,
        meetings: &mut [Meeting<Job>],
    ) -> Result<Output> {
        let first = &mut meetings[0];
        self.team = self.teams.of(mesh, group, first.signature.set)?.filter(|team| team.takes_host_memory);
        let team = self.team.as_deref();
        match first.signature.operation {
            Operation::Allreduce(reduction) => {
                self.allreduce(mesh, group, (reduction, None), meetings).map(|()| Output::None)
            }
            Operation::Compressed(reduction, wire) => {
                self.allreduce(mesh, group, (reduction, Some(wire)), meetings).map(|()| Output::None)
            }
            Operation::Reducescatter(reduction) => {
                reducescatter(mesh, group, team, reduction, first).map(Output::Rows)
            }
            Operation::Allgather | Operation::Alltoall { .. } => {
                gather(mesh, group, team, first).map(Output::Gathered)
            }
            Operation::Broadcast { root } => broadcast(mesh, group, team, root, first).map(|()| Output::None),
            Operation::Adasum { prescale, postscale } => {
                self.adasum(mesh, group, (prescale, postscale), first).map(|()| Output::None)
            }
            Operation::Barrier
            | Operation::Join
            | Operation::WithAllocator(..)
            | Operation::AddProcessSet { .. }
            | Operation::RemoveProcessSet(_) => Ok(Output::None),
        }
    }

    /// Reduces all tensors of `meetings`. Small neighbours of one type travel together.
    fn allreduce(
        &mut self,
        mesh: &mut Mesh,
        group: Group<'_>,
        how: (Reduction, Option<DataType>),
        meetings: &mut [Meeting<Job>],
    ) -> Result<()> {
        let mut batch: Vec<&mut Tensor> = Vec::new();
        let mut batch_bytes = 0;
        for meeting in meetings {
            if has_payloads(meeting) {
                fold_payloads(meeting, how.0);
                continue;
            }
            for tensor in own_tensors(&mut meeting.own) {
                let bytes = tensor.layout.bytes();
                let fits_after = |last: &&mut Tensor| {
                    last.layout.dtype == tensor.layout.dtype
                        && last.layout.bytes().max(bytes) <= LARGEST_FUSED_TENSOR
                        && batch_bytes + bytes <= self.fusion_bytes
                };
                if !batch.last().is_none_or(fits_after) {
                    self.allreduce_batch(mesh, group, how, &mut batch)?;
                    batch.clear();
                    batch_bytes = 0;
                }
                batch.push(tensor);
                batch_bytes += bytes;
            }
        }
        self.allreduce_batch(mesh, group, how, &mut batch)
    }

    fn allreduce_batch(
        &mut self,
        mesh: &mut Mesh,
        group: Group<'_>,
        (reduction, wire): (Reduction, Option<DataType>),
        batch: &mut [&mut Tensor],
    ) -> Result<()> {
        let mut reduce = |dtype, data: &mut [u8]| {
            let through_mpi = self.team.as_ref().and_then(|team| team.allreduce(dtype, reduction, data));
            through_mpi
                .unwrap_or_else(|| Ok(self.tuner.allreduce(mesh, group, (dtype, wire), reduction, data)?))
        };
        match batch {
            [] => {}
            [alone] => reduce(alone.layout.dtype, alone.host_bytes())?,
            _ => {
                self.fused.clear();
                batch.iter_mut().for_each(|tensor| self.fused.extend_from_slice(tensor.host_bytes()));
                reduce(batch[0].layout.dtype, &mut self.fused)?;
                let mut rest = &self.fused[..];
                for tensor in batch {
                    let (mine, others) = rest.split_at(tensor.layout.bytes());
                    tensor.host_bytes().copy_from_slice(mine);
                    rest = others;
                }
            }
        }
        Ok(())
    }
}

fn fold_payloads(meeting: &mut Meeting<Job>, reduction: Reduction) {
    for tensor in own_tensors(&mut meeting.own) {
        let reducer = Reducer::new(tensor.layout.dtype, reduction, meeting.members.len());
        let inputs =
            meeting.submissions.iter_mut().flatten().flat_map(|submission| &mut submission.payload).map(
                |payload| {
                    reducer.prepare(payload);
                    &payload[..]
                },
            );
        reducer.fold(tensor.host_bytes(), inputs);
    }
}

/// An allgather or an alltoall.
fn gather(
    mesh: &mut Mesh,
    group: Group<'_>,
    team: Option<&Team>,
    meeting: &mut Meeting<Job>,
) -> Result<Vec<Gathered>> {
    let all_rows = rows_of_each(meeting, group);
    let mpi = team.and_then(|team| team.gatherer(meeting));
    let in_hand = has_payloads(meeting)
        .then(|| meeting.submissions.iter().flatten().flat_map(|each| each.payload.as_deref()));
    let Some(Job { signature, tensors, outputs, .. }) = &mut meeting.own else { return Ok(Vec::new()) };
    let mut outputs = outputs.iter_mut();
    let gather = |(tensor, rows): (&mut Tensor, Vec<usize>)| {
        let received = shares::in_bytes(&rows, &tensor.layout);
        let bytes = match in_hand.clone() {
            Some(payloads) => payloads.collect::<Vec<_>>().concat(),
            None if signature.operation == Operation::Allgather => match mpi {
                Some(mpi) => mpi.allgather(tensor.host_bytes(), &received)?,
                None => collectives::allgather(mesh, group, tensor.host_bytes(), &received)?,
            },
            None => {
                let sent = shares::in_bytes(&shares::sent(signature, group.size()), &tensor.layout);
                match mpi {
                    Some(mpi) => mpi.alltoall(tensor.host_bytes(), &sent, &received)?,
                    None => collectives::alltoall(mesh, group, tensor.host_bytes(), &sent, &received)?,
                }
            }
        };
        if let Some(crate::Buffer::Host(output)) = outputs.next() {
            output.bytes().copy_from_slice(&bytes);
            return Ok(Gathered { rows, bytes: Vec::new(), on_device: None });
        }
        Ok(Gathered { rows, bytes, on_device: None })
    };
    tensors.iter_mut().zip(all_rows).map(gather).collect()
}

fn rows_of_each(meeting: &Meeting<Job>, group: Group<'_>) -> Vec<Vec<usize>> {
    (0..meeting.signature.layouts.len()).map(|index| shares::rows(meeting, index, group.position())).collect()
}

fn reducescatter(
    mesh: &mut Mesh,
    group: Group<'_>,
    team: Option<&Team>,
    reduction: Reduction,
    meeting: &mut Meeting<Job>,
) -> Result<Vec<Range<usize>>> {
    let all_rows = rows_of_each(meeting, group);
    let reduce = |(tensor, rows): (&mut Tensor, Vec<usize>)| {
        let (dtype, lengths) = (tensor.layout.dtype, shares::in_bytes(&rows, &tensor.layout));
        let data = tensor.host_bytes();
        match team.and_then(|team| team.reducescatter(dtype, reduction, data, &lengths, group.position())) {
            Some(outcome) => outcome?,
            None => collectives::reducescatter(mesh, group, dtype, reduction, data, &lengths)?,
        }
        Ok(shares::own(&rows, group.position()))
    };
    own_tensors(&mut meeting.own).zip(all_rows).map(reduce).collect()
}

fn broadcast(
    mesh: &mut Mesh,
    group: Group<'_>,
    team: Option<&Team>,
    root: Rank,
    meeting: &mut Meeting<Job>,
) -> Result<()> {
    let root = meeting.members.partition_point(|member| *member < root);
    for tensor in own_tensors(&mut meeting.own) {
        match meeting.submissions[root].as_ref().and_then(|submission| submission.payload.as_ref()) {
            Some(_) if root == group.position() => {}
            Some(payload) => tensor.host_bytes().copy_from_slice(payload),
            None if let Some(team) = team => team.broadcast(root, tensor.host_bytes())?,
            None => collectives::broadcast(mesh, group, root, tensor.host_bytes())?,
        }
    }
    Ok(())
}
