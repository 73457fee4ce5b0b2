//! An engine in its surroundings: one process's part in one epoch.

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use roundel_collectives::{AbortSignal, MeshConfig, Peer, Rank};
use roundel_membership::{Activity, ElasticStatus, MembershipId, Role, Throughput};
use roundel_membership::{ProcessEvent, RankAssignment, Topology};

use crate::agent::Agent;
use crate::streak::Streak;
use crate::{CheckpointRole, RankSource};
use roundel_config::{Environment, logging};
use roundel_engine::{DeadlockHandler, Engine, Error, Handle, Outcome, Request, Result, Settings};
use roundel_monitor::{Monitor, MonitorContext, Options, Timeline};

/// What stays the same from `init` to `shutdown`.
#[derive(Clone)]
struct Setup {
    agent: Arc<Agent>,
    settings: Settings,
    options: Options,
    timeline: Arc<Mutex<Timeline>>,
    interrupted: Option<fn() -> bool>,
}

/// A process's part in one epoch. Call [`shut_down`](Self::shut_down) on the last one.
pub struct Session {
    setup: Setup,
    /// A process that has not been admitted has none.
    engine: Option<Engine>,
    monitor: Option<Monitor>,
    membership_id: MembershipId,
    topology: Topology,
    /// As of the end of the epoch before.
    streak: Streak,
}

impl Setup {
    fn connect(&self, assignment: &RankAssignment, streak: Streak) -> Result<Session> {
        let (membership_id, topology, abort_signal) =
            (assignment.membership.membership_id, assignment.topology(), Arc::new(AbortSignal::new()?));
        let peer = |(rank, (address, host))| Peer {
            address,
            host: if self.settings.share_memory { host } else { rank },
        };
        let reporter = self.agent.clone();
        // Jobs that `comm` makes of one launch would otherwise claim the same local addresses.
        let members: Vec<_> = assignment.order.iter().flat_map(|rank| (*rank as u64).to_le_bytes()).collect();
        let config = MeshConfig {
            rank: Rank(topology.rank),
            peers: assignment.peers().into_iter().enumerate().map(peer).collect(),
            listener: self.agent.listener.try_clone()?,
            key: [&assignment.membership.key.0[..], &assignment.session.to_le_bytes(), &members].concat(),
            abort_signal: abort_signal.clone(),
            on_connect_problem: Box::new(move |connect_problem| {
                reporter.tell_of(topology.rank, connect_problem)
            }),
        };
        let reporter = self.agent.clone();
        let context = MonitorContext {
            membership_id,
            rank: topology.rank,
            size: topology.size,
            own: config.listener.local_addr()?,
            first: config.peers[0].address.ip(),
            key: config.key.clone(),
            report: Box::new(move |diagnosis| reporter.note(&ProcessEvent::Diagnosis(diagnosis))),
        };
        self.agent.watch(membership_id, abort_signal.clone(), false);
        let slots = (topology.homogeneous && assignment.is_in_blocks()).then_some(topology.local_size);
        let settings =
            Settings { slots, is_elastic: assignment.membership.elastic.is_some(), ..self.settings.clone() };
        let engine = Engine::start(config, settings, self.interrupted)
            .inspect_err(|_| self.agent.note(&ProcessEvent::ConnectProblem(None)))?;
        let monitor = Monitor::start(&engine, context, self.options.clone(), self.timeline.clone())?;
        self.agent.watch(membership_id, abort_signal, true);
        Ok(Session {
            setup: self.clone(),
            engine: Some(engine),
            monitor: Some(monitor),
            membership_id,
            topology,
            streak,
        })
    }
}

impl Session {
    /// Waits for all other ranks, unless this process has come to join a job that is under way.
    pub fn start(
        entry: RankSource,
        frameworks: Vec<(String, String)>,
        interrupted: Option<fn() -> bool>,
    ) -> Result<Self> {
        let environment = Environment::of_process();
        logging::init(&environment)?;
        let settings = Settings { frameworks, ..Settings::parse(&environment)? };
        let options = Options::parse(&environment)?;
        let timeline = Arc::new(Mutex::new(Timeline::new(&options)));
        let setup = Setup { agent: Agent::find(entry)?, settings, options, timeline, interrupted };
        let assignment = setup.agent.assignment();
        if assignment.membership.elastic.is_some_and(|terms| terms.role != Role::Member) {
            return Ok(Self {
                setup,
                engine: None,
                monitor: None,
                membership_id: MembershipId(0),
                topology: assignment.topology(),
                streak: Streak::default(),
            });
        }
        setup
            .agent
            .witness(setup.connect(&assignment, Streak::default()))
            .inspect_err(|_| setup.agent.leave())
    }

    /// Leaves this epoch, and waits for the next that works. Gives `None` if the process is no
    /// longer wanted. `synced` says whether it holds the job's state, and `step` is that of its last commit.
    pub fn successor(&self, synced: bool, step: u64) -> Result<Option<Self>> {
        self.stop_engine()?;
        let failure = self.engine.as_ref().and_then(Engine::nccl_failure);
        let streak = self.streak.after(step, failure)?;
        let Setup { agent, interrupted, .. } = &self.setup;
        let report = |membership_id, activity| {
            agent.note(&ProcessEvent::ElasticStatus(ElasticStatus { membership_id, activity, synced }))
        };
        let mut past = self.membership_id;
        loop {
            report(past, Activity::Waiting);
            let Some(assignment) = agent.witness(agent.await_seat(past, synced, *interrupted))? else {
                return Ok(None);
            };
            past = assignment.membership.membership_id;
            report(past, Activity::Connecting);
            match self.setup.connect(&assignment, streak) {
                Ok(next) => {
                    report(past, Activity::Training);
                    return Ok(Some(next));
                }
                Err(Error::PeerLost(_) | Error::Aborted(_)) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Says that the process holds the job's state, and whether it is still in `elastic.run`.
    pub fn report_synced(&self, training: bool) {
        let activity = if training { Activity::Training } else { Activity::Left };
        self.setup.agent.note(&ProcessEvent::ElasticStatus(ElasticStatus {
            membership_id: self.membership_id,
            activity,
            synced: true,
        }));
    }

    /// Says how far training has come, in this epoch. See [`Throughput`].
    pub fn report_pace(&self, step: u64, training_milliseconds: u64, steps_per_hour: u64, rolled_back: u64) {
        let throughput = Throughput {
            membership_id: self.membership_id,
            step,
            training_milliseconds,
            steps_per_hour,
            rolled_back,
        };
        self.note(&ProcessEvent::Throughput(throughput));
    }

    /// Tells the agent, if there is one.
    pub fn note(&self, note: &ProcessEvent) {
        self.setup.agent.note(note);
    }

    /// By the newest membership, which this process may not have entered.
    pub fn checkpoint_role(&self) -> CheckpointRole {
        self.setup.agent.checkpoint_role()
    }

    /// The step of the job's last checkpoint, if the launcher knows of one.
    pub fn saved_step(&self) -> Option<u64> {
        self.setup.agent.assignment().membership.saved_step
    }

    /// Whether the process should exit at its next commit.
    pub fn is_dismissed(&self) -> bool {
        self.setup.agent.is_dismissed()
    }

    /// Whether the job can change its membership.
    pub fn is_elastic(&self) -> bool {
        self.setup.agent.assignment().membership.elastic.is_some()
    }

    /// Whether the process is a member. If not, its ranks are provisional and it has no engine.
    pub fn is_admitted(&self) -> bool {
        self.engine.is_some()
    }

    /// Whether this process has heard of a later epoch.
    pub fn is_outdated(&self) -> bool {
        self.setup.agent.assignment().membership.membership_id > self.membership_id
    }

    /// This process's place in the epoch.
    pub fn topology(&self) -> Topology {
        self.topology
    }

    fn on_engine<T>(&self, call: impl FnOnce(&Engine) -> Result<T>) -> Result<T> {
        let engine =
            self.engine.as_ref().ok_or_else(|| Error::ShutDown("this rank has not been admitted".into()))?;
        self.setup.agent.witness(call(engine))
    }

    /// See [`Engine::submit`].
    pub fn submit(&self, request: Request) -> Result<Handle> {
        self.on_engine(|engine| engine.submit(request))
    }

    /// See [`Engine::submit_then`].
    pub fn submit_then(
        &self,
        request: Request,
        then: impl FnOnce(Result<Outcome>) + Send + 'static,
    ) -> Result<()> {
        let agent = self.setup.agent.clone();
        self.on_engine(|engine| engine.submit_then(request, move |outcome| then(agent.witness(outcome))))
    }

    /// See [`Engine::try_small_allreduce`].
    pub fn try_small_allreduce(&self, call: roundel_engine::SmallAllreduce<'_>) -> Result<bool> {
        self.setup
            .agent
            .witness(self.engine.as_ref().map_or(Ok(false), |engine| engine.try_small_allreduce(call)))
    }

    /// See [`Engine::run`].
    pub fn run(&self, request: Request) -> Result<Outcome> {
        self.on_engine(|engine| engine.run(request))
    }

    /// See [`Engine::wait`].
    pub fn wait(&self, handle: &Handle) -> Result<Outcome> {
        self.on_engine(|engine| engine.wait(handle))
    }

    /// See [`Engine::poll`].
    pub fn poll(&self, handle: &Handle) -> Result<bool> {
        self.on_engine(|engine| engine.poll(handle))
    }

    /// See [`Engine::on_deadlock`].
    pub fn on_deadlock(&self, handler: DeadlockHandler) {
        if let Some(engine) = &self.engine {
            engine.on_deadlock(handler);
        }
    }

    /// See [`Engine::synchronize`].
    pub fn synchronize(&self) -> Result<()> {
        self.setup.agent.witness(self.engine.as_ref().map_or(Ok(()), Engine::synchronize))
    }

    /// Rank 0 starts writing all ranks' collectives to `path`. The others note it, in case they become rank 0.
    pub fn start_timeline(&self, path: PathBuf, mark_cycles: bool) -> Result<()> {
        self.monitor.iter().for_each(Monitor::catch_up);
        self.setup.timeline.lock().start(path, mark_cycles, self.is_admitted() && self.topology.rank == 0)?;
        self.monitor.iter().for_each(Monitor::synchronize);
        Ok(())
    }

    /// On rank 0 the file is complete when this returns.
    pub fn stop_timeline(&self) {
        self.monitor.iter().for_each(Monitor::catch_up);
        self.setup.timeline.lock().stop();
        self.monitor.iter().for_each(Monitor::synchronize);
    }

    /// Lets the GPU run what it has been given, which peers may need. Only an interrupt is an error,
    /// since the engine is about to stop anyway.
    fn drain(&self) -> Result<()> {
        match self.synchronize() {
            Err(Error::Interrupted) => Err(Error::Interrupted),
            _ => Ok(()),
        }
    }

    fn stop_threads(&self) {
        self.engine.iter().for_each(Engine::shut_down);
        self.monitor.iter().for_each(Monitor::stop);
    }

    /// After this, the engine's thread writes to no tensor, even if the wait for the GPU was interrupted.
    pub fn stop_engine(&self) -> Result<()> {
        let drained = self.drain();
        self.stop_threads();
        drained
    }

    /// The agent hears before the peers, so it knows that this rank left before any fails for lack of it.
    pub fn shut_down(&self) -> Result<()> {
        let drained = self.drain();
        self.setup.agent.leave();
        self.stop_threads();
        drained
    }
}
