//! Sends tensors that are on a GPU to NCCL, or through host memory to the CPU's back end.

use std::sync::Arc;

use roundel_collectives::{Group, Mesh};
use roundel_gpu::{Collective, Device, Event, Finish, Finished, Options, Part, Pinned, Staging, Task};
use rustc_hash::FxHashMap;

use crate::census::{self, Card};
use crate::desk::Desk;
use crate::driver::Job;
use crate::matcher::Meeting;
use crate::{Buffer, Error, Gathered, HostMemory, Operation, Output, Result, SetId, Settings, shares};

/// How a process set's GPU tensors travel. All its ranks choose alike.
#[derive(Clone)]
pub(crate) enum Route {
    Nccl,
    Staged,
    Refused(String),
}

pub(crate) struct Gpu {
    settings: Settings,
    routes: FxHashMap<SetId, Route>,
    staging: Option<Staging>,
}

impl HostMemory for Pinned {
    fn bytes(&mut self) -> &mut [u8] {
        self.bytes()
    }
}

fn jobs(meetings: &mut [Meeting<Job>]) -> impl Iterator<Item = &mut Job> {
    meetings.iter_mut().flat_map(|meeting| &mut meeting.own)
}

impl Gpu {
    pub(crate) fn new(settings: Settings) -> Self {
        Self { settings, routes: FxHashMap::default(), staging: None }
    }

    /// A set's first GPU tensor settles this, because only then is it known which GPU each rank uses.
    pub(crate) fn route(
        &mut self,
        desk: &Desk,
        mesh: &mut Mesh,
        group: Group<'_>,
        meeting: &Meeting<Job>,
    ) -> Result<Route> {
        // NCCL has no Adasum, and a rank that has joined has its zeros in host memory.
        if meeting.has_stand_ins() || matches!(meeting.signature.operation, Operation::Adasum { .. }) {
            return Ok(Route::Staged);
        }
        let set = meeting.signature.set;
        if let Some(route) = self.routes.get(&set) {
            return Ok(route.clone());
        }
        let device = device_of(meeting)?;
        let cards = census::exchange(mesh, group, &Card::own(Some(device), self.settings.require_nccl))?;
        let route = match census::obstacle(&cards, &meeting.members) {
            None => {
                let slots = self.settings.slots.filter(|slots| {
                    self.settings.overrides.hierarchical == Some(true)
                        && set == SetId::GLOBAL
                        && (2..group.size()).contains(slots)
                });
                if self.settings.is_elastic && group.position() == 0 {
                    census::warn_of_unsafe_aborts();
                }
                let seats = census::seats(mesh, group, slots)?;
                let options = Options {
                    finish_early: self.settings.async_completion,
                    abort_timeout: self.settings.gpu_abort_timeout,
                };
                desk.start_gpu(device, options)?.connect(set.0, seats);
                Route::Nccl
            }
            Some(obstacle) if cards.iter().any(|card| card.demands_nccl) => {
                Route::Refused(census::refusal(&obstacle))
            }
            Some(obstacle) => {
                if group.position() == 0 {
                    census::warn_once(&obstacle);
                    desk.tracker.note_gpu_fallback(&obstacle);
                }
                Route::Staged
            }
        };
        Ok(self.routes.entry(set).or_insert(route).clone())
    }

    pub(crate) fn release(&mut self, desk: &Desk, set: SetId) {
        if let Some(Route::Nccl) = self.routes.remove(&set) {
            desk.release_on_gpu(set);
        }
    }

    /// Lets `on_cpu` run the meetings on copies in pinned memory, and copies its results back.
    pub(crate) fn staged(
        &mut self,
        meetings: &mut [Meeting<Job>],
        on_cpu: impl FnOnce(&mut [Meeting<Job>]) -> Result<Output>,
    ) -> Result<Output> {
        let device = device_of(&meetings[0])?;
        let staging = self.staging.get_or_insert_with(|| Staging::new(device));
        let ready: Vec<_> = jobs(meetings).flat_map(|job| job.ready.drain(..)).collect();
        let spans: Vec<_> = jobs(meetings)
            .flat_map(|job| &job.tensors)
            .map(|tensor| (tensor.buffer.device_address(), tensor.layout.bytes()))
            .collect();
        let copies = staging.download(&spans, &ready)?.into_iter().map(|copy| Buffer::Host(Box::new(copy)));
        let tensors = jobs(meetings).flat_map(|job| &mut job.tensors);
        let originals: Vec<_> =
            tensors.zip(copies).map(|(tensor, copy)| std::mem::replace(&mut tensor.buffer, copy)).collect();

        let mut output = on_cpu(meetings)?;
        if let Output::Gathered(results) = &mut output {
            let mut outputs = jobs(meetings).flat_map(|job| &job.outputs);
            for result in results {
                let bytes = std::mem::take(&mut result.bytes);
                match outputs.next() {
                    Some(output) => staging.upload([(output.device_address(), &bytes[..])].into_iter())?,
                    None => result.on_device = Some(staging.upload_new(&bytes)?),
                }
            }
        } else {
            let results = jobs(meetings).flat_map(|job| &mut job.tensors).map(|tensor| &*tensor.host_bytes());
            staging.upload(spans.iter().map(|(address, _)| *address).zip(results))?;
        }
        jobs(meetings)
            .flat_map(|job| &mut job.tensors)
            .zip(originals)
            .for_each(|(tensor, original)| tensor.buffer = original);
        Ok(output)
    }
}

fn device_of(meeting: &Meeting<Job>) -> Result<&'static Device> {
    let event = meeting.own.as_ref().and_then(|job| job.ready.first());
    event.map(Event::device).ok_or_else(|| Error::ShutDown("a GPU tensor came with no device".into()))
}

/// Takes this rank's jobs out of `meetings`. The GPU's thread finishes them.
pub(crate) fn task(desk: Arc<Desk>, group: Group<'_>, meetings: &mut [Meeting<Job>]) -> (Task, Finish) {
    let (signature, position) = (meetings[0].signature.clone(), group.position());
    let (mut parts, mut rows, mut taken) = (Vec::new(), Vec::new(), Vec::new());
    for meeting in meetings.iter_mut() {
        let Some(job) = meeting.own.take() else { continue };
        for (index, tensor) in job.tensors.iter().enumerate() {
            let layout = &tensor.layout;
            let shares = shares::in_bytes(rows.push_mut(shares::rows(meeting, index, position)), layout);
            parts.push(Part {
                address: tensor.buffer.device_address(),
                bytes: layout.bytes(),
                dtype: layout.dtype,
                shares,
                output: job.outputs.get(index).map(Buffer::device_address),
            });
        }
        job.handle.iter().for_each(crate::Handle::hand_to_gpu);
        taken.push(job);
    }
    let collective = match (&signature.operation, taken.first()) {
        (Operation::Allreduce(reduction), _) => Collective::Allreduce(*reduction),
        (Operation::Reducescatter(reduction), _) => Collective::Reducescatter(*reduction),
        (Operation::Broadcast { root }, _) => {
            Collective::Broadcast(meetings[0].members.partition_point(|member| member < root))
        }
        (Operation::Alltoall { .. }, Some(Job { signature: own, .. })) => {
            Collective::Alltoall(shares::in_bytes(&shares::sent(own, group.size()), &own.layouts[0]))
        }
        _ => Collective::Allgather,
    };
    let ready = taken.iter_mut().flat_map(|job| job.ready.drain(..)).collect();
    let owners: Vec<_> = taken
        .iter_mut()
        .flat_map(|job| job.tensors.iter_mut().map(|tensor| &mut tensor.buffer).chain(&mut job.outputs))
        .filter_map(Buffer::take_owner)
        .collect();
    let team = signature.set.0;
    let finish = move |outcome: roundel_gpu::Result<Finished>| {
        let Finished { outputs, pending } = match outcome {
            Ok(finished) => finished,
            Err(error) => {
                return taken
                    .into_iter()
                    .for_each(|job| desk.finish(job, Err(desk.failure_or(error.clone())), None));
            }
        };
        let mut outputs = outputs.into_iter();
        let gathered = |rows| Gathered { rows, bytes: Vec::new(), on_device: outputs.next() };
        let mut output = match signature.operation {
            Operation::Reducescatter(_) => {
                Output::Rows(rows.iter().map(|rows| shares::own(rows, position)).collect())
            }
            _ if !signature.operation.is_ragged() => Output::None,
            _ => Output::Gathered(rows.into_iter().map(gathered).collect()),
        };
        for job in taken {
            desk.finish(job, Ok(std::mem::replace(&mut output, Output::None)), pending.clone());
        }
    };
    (Task { team, collective, parts, ready, owners: Box::new(owners) }, Box::new(finish))
}
