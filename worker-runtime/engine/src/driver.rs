//! Runs rounds, and the operations that they make ready. One thread at a time holds the driver.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use roundel_collectives::{BruckAllgather, Group, Mesh, Reducer, WaitPolicy};

use crate::catalog::Catalog;
use crate::cpu::{self, Cpu};
use crate::desk::Desk;
use crate::express::{SmallAllreduce, Trip};
use crate::gpu::{self, Gpu, Route};
use crate::matcher::{Matcher, Meeting};
use crate::request::Signature;
use crate::tracker::{self, OpId};
use crate::{Buffer, Error, Handle, Layout, Operation, Output, Result, Settings, Tensor, mismatch};

/// Once a message is this long, further requests wait for the next round.
const FULL_MESSAGE_BYTES: usize = 256 << 10;

/// A request of this rank's, from its submission to its end.
pub(crate) struct Job {
    pub(crate) signature: Signature,
    pub(crate) encoded: Vec<u8>,
    pub(crate) tensors: Vec<Tensor>,
    /// Tensors on a GPU hold their data once these have passed.
    pub(crate) ready: Vec<roundel_gpu::Event>,
    pub(crate) allocator: Option<crate::SharedAllocator>,
    /// What the allocator has given, one for each tensor.
    pub(crate) outputs: Vec<Buffer>,
    /// A stand-in for a rank that has joined has none.
    pub(crate) handle: Option<Handle>,
    pub(crate) op_id: OpId,
}

impl Job {
    fn zeros(signature: &Signature) -> Self {
        let zeros = |layout: &Layout| Tensor {
            layout: layout.clone(),
            buffer: Buffer::Host(Box::new(vec![0; layout.bytes()])),
        };
        Self {
            signature: signature.clone(),
            encoded: Vec::new(),
            tensors: signature.layouts.iter().map(zeros).collect(),
            ready: Vec::new(),
            allocator: None,
            outputs: Vec::new(),
            handle: None,
            op_id: OpId::default(),
        }
    }
}

fn allocate_outputs(meeting: &mut Meeting<Job>, position: usize) -> Result<()> {
    let Some(Job { allocator: Some(allocator), tensors, .. }) = &meeting.own else { return Ok(()) };
    let mut outputs = Vec::new();
    for (index, tensor) in tensors.iter().enumerate() {
        let layout = tensor.layout.with_rows(crate::shares::rows(meeting, index, position).iter().sum());
        outputs.push(allocator.allocate(index, &layout, tensor.buffer.device())?);
    }
    if let Some(job) = &mut meeting.own {
        job.ready.extend(crate::tensor::record_ready_events(outputs.iter())?);
        job.outputs = outputs;
    }
    Ok(())
}

fn op_ids(meetings: &[Meeting<Job>]) -> impl Iterator<Item = OpId> {
    meetings.iter().flat_map(|meeting| &meeting.own).map(|job| job.op_id)
}

pub(crate) struct Driver {
    mesh: Mesh,
    gossip: BruckAllgather,
    catalog: Catalog,
    matcher: Matcher<Job>,
    cpu: Cpu,
    gpu: Gpu,
    message: Vec<u8>,
    /// Taken from the desk, and not yet in the matcher. The first `announced` are in this round.
    fresh: VecDeque<Job>,
    announced: usize,
    in_round: bool,
    /// This rank's jobs in the matcher.
    waiting: usize,
    /// Those of them whose waiters were told of a deadlock after the last round.
    deadlocked: Vec<Handle>,
}

impl Driver {
    pub(crate) fn connect(mut mesh: Mesh, settings: Settings) -> Result<Self> {
        Ok(Self {
            gossip: BruckAllgather::connect(&mut mesh)?,
            catalog: Catalog::default(),
            matcher: Matcher::new(mesh.size()),
            cpu: Cpu::new(&mesh, &settings),
            gpu: Gpu::new(settings),
            mesh,
            message: Vec::new(),
            fresh: VecDeque::new(),
            announced: 0,
            in_round: false,
            waiting: 0,
            deadlocked: Vec::new(),
        })
    }

    /// Whether other ranks may need this one. Nothing can become ready without a rank that has
    /// submitted nothing, so such a rank leaves rounds unanswered until it has something to say.
    /// That fails once there are process sets that it is not in.
    pub(crate) fn is_needed(&self) -> bool {
        self.in_round || self.waiting > 0 || !self.fresh.is_empty() || self.matcher.has_subsets()
    }

    /// Works until `goal` is done, the deadline passes in a wait, or there is nothing to do.
    pub(crate) fn drive(
        &mut self,
        desk: &Desk,
        wait_policy: WaitPolicy,
        goal: Option<&Handle>,
        deadline: Option<Instant>,
    ) -> Result<()> {
        self.mesh.wait_policy = wait_policy;
        while !goal.is_some_and(Handle::has_left_the_driver) {
            if !self.in_round && !self.start_round(desk, deadline)? {
                break;
            }
            if !self.gossip.advance(&mut self.mesh, deadline)? {
                break;
            }
            self.end_round()?;
            self.report_deadlocks(desk);
            self.run_ready(desk)?;
        }
        Ok(())
    }

    /// See [`SmallAllreduce`]. A signature in the catalog has been found valid before.
    pub(crate) fn try_small_allreduce(
        &mut self,
        desk: &Desk,
        call: &mut SmallAllreduce<'_>,
        wait_policy: WaitPolicy,
        shift: Duration,
    ) -> Result<Trip> {
        let mut room = [0; 256];
        let is_idle = !self.is_needed() && self.matcher.is_empty() && desk.may_vote_early();
        let may_go =
            is_idle && call.reduction.prescale == 1.0 && cpu::fits_in_round(call.data.len(), &self.mesh);
        let Some(encoded) = call.encode(&mut room).filter(|encoded| may_go && self.catalog.knows(encoded))
        else {
            return Ok(Trip::Declined);
        };
        self.mesh.wait_policy = wait_policy;
        self.message.clear();
        self.catalog.write(&mut self.message, encoded, Some(call.data))?;
        self.gossip.start(&self.message);
        let started = Instant::now();
        let is_over = self.gossip.advance(&mut self.mesh, Some(started + shift));
        let header = &self.message[..self.message.len() - call.data.len()];
        let is_alike =
            |(_, message): (_, &[u8])| message.len() == self.message.len() && message.starts_with(header);
        if is_over == Ok(true) && self.gossip.messages().all(is_alike) {
            let inputs = self.gossip.messages().map(|(_, message)| &message[header.len()..]);
            Reducer::new(call.dtype, call.reduction, self.mesh.size()).fold(call.data, inputs);
            desk.tracker.try_small_allreduce(call.data.len(), started.elapsed());
            return Ok(Trip::Done);
        }
        let handle = Handle::default();
        let mut job = call.job(handle.clone());
        is_over?;
        job.op_id = desk.tracker.open(&job.signature, tracker::now() - started.elapsed().as_nanos() as u64);
        desk.note_name(&job);
        self.fresh.push_back(job);
        (self.announced, self.in_round) = (1, true);
        Ok(Trip::Diverted(handle))
    }

    fn start_round(&mut self, desk: &Desk, deadline: Option<Instant>) -> Result<bool> {
        let needed = self.is_needed() || desk.gpu_is_waiting();
        while !desk.collect(&mut self.fresh, needed) {
            if !needed || deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return Ok(false);
            }
            if self.gossip.await_round(&mut self.mesh, &desk.waker, deadline)? {
                desk.collect(&mut self.fresh, false);
                break;
            }
        }
        self.message.clear();
        self.announced = 0;
        // A rank that has aborted never answers a round, so a round vouches for GPU results before it.
        desk.check()?;
        let may_vote_early = desk.may_vote_early();
        for job in &mut self.fresh {
            let payload = cpu::payload(&job.signature, &mut job.tensors, &self.mesh)
                .filter(|_| may_vote_early || !matches!(job.signature.operation, Operation::Allreduce(_)));
            self.catalog.write(&mut self.message, &job.encoded, payload)?;
            self.announced += 1;
            if self.message.len() >= FULL_MESSAGE_BYTES {
                break;
            }
        }
        self.gossip.start(&self.message);
        desk.tracker.round();
        self.in_round = true;
        Ok(true)
    }

    fn end_round(&mut self) -> Result<()> {
        self.in_round = false;
        self.waiting += self.announced;
        for (rank, mut message) in self.gossip.messages() {
            while !message.is_empty() {
                let submission = self.catalog.read(rank, &mut message)?;
                let own = (rank == self.mesh.rank()).then(|| self.fresh.pop_front()).flatten();
                self.matcher.submit(rank, submission, own).ok_or_else(|| {
                    Error::Codec(format!("rank {rank} used a process set that it is not in"))
                })?;
            }
        }
        self.catalog.trim();
        Ok(())
    }

    fn report_deadlocks(&mut self, desk: &Desk) {
        let Some(handler) = desk.deadlock_handler.get() else { return };
        for handle in self.deadlocked.drain(..) {
            handle.set_deadlocks(Vec::new());
        }
        for (job, deadlocks) in self.matcher.deadlocks(self.mesh.rank(), &handler.names) {
            if let Some(handle) = job.handle.as_ref().filter(|_| !deadlocks.is_empty()) {
                handle.set_deadlocks(deadlocks);
                self.deadlocked.push(handle.clone());
            }
        }
    }

    /// A meeting stays in the matcher until it has run, so that a failure finds its job there.
    fn run_ready(&mut self, desk: &Desk) -> Result<()> {
        let mut ready = std::mem::take(&mut self.matcher.ready);
        desk.tracker.matched(op_ids(&ready));
        ready.retain_mut(|meeting| match mismatch::find(meeting) {
            Some(problem) => {
                self.finish(desk, meeting, Err(problem));
                false
            }
            None => true,
        });
        let fusable = |one: &Meeting<Job>, next: &Meeting<Job>| {
            let goes_alone = one.signature.on_device && (one.has_stand_ins() || next.has_stand_ins());
            let (one, next) = (&one.signature, &next.signature);
            !goes_alone
                && matches!(one.operation, Operation::Allreduce(_) | Operation::Compressed(..))
                && (one.set, &one.operation, one.on_device) == (next.set, &next.operation, next.on_device)
        };
        let outcome = ready.chunk_by_mut(fusable).try_for_each(|meetings| self.run(desk, meetings));
        if outcome.is_ok() {
            ready.clear();
        }
        self.matcher.ready = ready;
        outcome
    }

    /// Runs one meeting, or several allreduces of one kind.
    fn run(&mut self, desk: &Desk, meetings: &mut [Meeting<Job>]) -> Result<()> {
        let (signature, members) = (meetings[0].signature.clone(), meetings[0].members.clone());
        let Some(group) = Group::new(&members, self.mesh.rank()) else { return Ok(()) };
        // This rank may have aborted since it answered the round. Then it must send nothing more.
        if !meetings.iter().all(cpu::has_payloads) {
            desk.check()?;
        }
        if signature.operation.is_ragged() {
            allocate_outputs(&mut meetings[0], group.position())?;
        }
        let Self { mesh, cpu, gpu, matcher, .. } = self;
        desk.tracker.started(op_ids(meetings), false);
        let mut output = match &signature.operation {
            Operation::Join => Ok(Output::Joined(meetings[0].last)),
            Operation::AddProcessSet { ranks } => {
                let added =
                    matcher.add_set(ranks).ok_or_else(|| Error::Invalid("duplicate process set".into()));
                desk.publish_sets(matcher.sets());
                added.map(Output::ProcessSet)
            }
            Operation::RemoveProcessSet(set) => {
                matcher.remove_set(*set);
                cpu.release(*set);
                gpu.release(desk, *set);
                desk.publish_sets(matcher.sets());
                Ok(Output::None)
            }
            Operation::Adasum { .. } if let Some(problem) = cpu.obstacle_to_adasum(&signature, group) => {
                Err(Error::Unsupported(format!("{signature}: {problem}")))
            }
            _ if signature.on_device && cpu.pass_through(mesh, group, meetings)? => Ok(Output::None),
            _ if signature.on_device && meetings[0].own.is_some() => {
                match gpu.route(desk, mesh, group, &meetings[0])? {
                    Route::Nccl => {
                        self.waiting -= meetings.len();
                        desk.tracker.started(op_ids(meetings), true);
                        return desk.run_on_gpu(|desk| gpu::task(desk, group, meetings));
                    }
                    Route::Staged => Ok(gpu.staged(meetings, |meetings| cpu.run(mesh, group, meetings))?),
                    Route::Refused(reason) => Err(Error::Rejected(format!("{signature}: {reason}"))),
                }
            }
            _ => {
                for meeting in meetings.iter_mut() {
                    meeting.own.get_or_insert_with(|| Job::zeros(&meeting.signature));
                }
                Ok(cpu.run(mesh, group, meetings)?)
            }
        };
        for meeting in meetings {
            // Only allreduces come several at a time, and they have no output.
            let others = output.as_ref().map(|_| Output::None).map_err(Clone::clone);
            self.finish(desk, meeting, std::mem::replace(&mut output, others));
        }
        Ok(())
    }

    fn finish(&mut self, desk: &Desk, meeting: &mut Meeting<Job>, output: Result<Output>) {
        if let Some(job) = meeting.own.take().filter(|job| job.handle.is_some()) {
            self.waiting -= 1;
            desk.finish(job, output, None);
        }
    }

    /// Says nothing if a peer may have begun a collective that this rank will not take part in.
    pub(crate) fn say_goodbye(&mut self) {
        let may_match = self.in_round && (self.waiting > 0 || !self.fresh.is_empty());
        if !may_match && self.matcher.ready.is_empty() {
            self.gossip.say_goodbye(&mut self.mesh);
        }
    }

    pub(crate) fn heard_goodbye(&self) -> bool {
        self.gossip.heard_goodbye()
    }

    /// Closes the links, and returns every job that has not ended.
    pub(crate) fn abandon(mut self) -> Vec<Job> {
        self.matcher.abandon().chain(self.fresh).collect()
    }
}
