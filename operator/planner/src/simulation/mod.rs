//! Seeded schedules of faults against the planner and the state machine together. The agents and
//! their processes are models; messages between them and the operator are late, lost or repeated.

mod agents;
mod cases;
mod cluster;
mod operator;
mod schedules;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use agents::Agent;
use k8s_openapi::api::core::v1::Pod;
use roundel_api::{HorovodJob, HorovodJobStatus, Phase, WorkerPod};
use roundel_membership::machine::{MembershipState, Stage};
use roundel_membership::{ExitCause, LastReport, MembershipId, Silence, Timestamp, WorkerId};
use serde_json::json;

use crate::state::{Gang, GangStage, Placement};
use crate::test_plan::{Plan, plan};
use crate::{Change, Installation, Observed, PodTemplate, QueueEntry, State, clock, pod_status};

const TURNS_TO_SETTLE: usize = 200;
const MAX_REPLICAS: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// It has no checkpoints, so its state is only in its workers.
    Elastic,
    /// It has checkpoints.
    FixedSize,
}

/// A bug that is put in on purpose, to show that the schedules would catch it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Planted {
    /// The API server takes a write that was planned on an older version.
    StaleWrites,
    /// The operator deletes each pod as soon as it has named a successor.
    EagerDeletion,
    /// Once a rank has finished, the operator takes a lost one for finished too.
    LossIsSuccess,
    /// The operator deletes each pod that has got SIGTERM, before it knows why.
    FreeSignals,
    /// The operator forgets how often it has backed off.
    FlatBackoff,
    /// The operator lets every gang through at once.
    OpenGates,
}

/// What is wrong with the cluster, until it is calm again.
#[derive(Clone, Copy, Default)]
struct Weather {
    /// No more pods than this get a node.
    capacity: Option<usize>,
    breaks_the_store: bool,
    refuses_pods: bool,
    crashes_newcomers: bool,
    /// Another gang that wants the same nodes has been admitted.
    has_competitor: bool,
}

struct Simulation {
    seed: u64,
    kind: Kind,
    planted: Option<Planted>,
    random: u64,
    /// Every message arrives at once.
    calm: bool,
    /// Nothing befalls the job but edits, taints, resizes and a broken store, so it must lose no work.
    gentle: bool,
    weather: Weather,
    job: HorovodJob,
    version: u64,
    /// The operator's copy of the job, and its version.
    cached: (HorovodJob, u64),
    /// A leader that has been replaced, and does not know it yet.
    deposed: Option<((HorovodJob, u64), Observed, MembershipState)>,
    announced: MembershipState,
    pods: BTreeMap<String, Arc<Pod>>,
    agents: BTreeMap<WorkerId, Agent>,
    observed: Observed,
    made: u16,
    /// How often an agent has started its process.
    starts: u32,
    memberships: HashMap<MembershipId, Vec<WorkerId>>,
    /// The faults that are the program's own.
    own_faults: u32,
    /// There is work that only running processes have.
    unsaved: bool,
    /// The scripts have come to their last step.
    ending: bool,
    /// The attempts in which `elastic.run` has returned.
    returned: Vec<u32>,
    /// The workers whose scripts have run to their ends, each with the attempt.
    finished: Vec<(WorkerId, u32)>,
}

impl Simulation {
    fn new(seed: u64, kind: Kind) -> Self {
        let template = json!({"spec": {"containers": [{"name": "train", "command": ["python"]}]}});
        let mut spec =
            json!({"replicas": 3, "maxReplicas": MAX_REPLICAS, "backoffLimit": 100, "template": template});
        spec["slotsPerWorker"] = json!(1 + seed / 6 % 2);
        // Only a job that asks for resources is placed as a gang.
        if seed / 12 % 2 == 1 {
            spec["template"]["spec"]["containers"][0]["resources"] = json!({"limits": {"cpu": 1}});
        }
        match kind {
            Kind::Elastic => spec["minReplicas"] = json!(1 + seed % 2),
            Kind::FixedSize => spec["checkpoint"] = json!({"url": "s3://bucket"}),
        }
        let job: HorovodJob =
            serde_json::from_value(json!({"metadata": {"name": "net", "uid": "1"}, "spec": spec})).unwrap();
        Self {
            seed,
            kind,
            planted: None,
            random: seed,
            calm: true,
            gentle: false,
            weather: Weather::default(),
            version: 0,
            cached: (job.clone(), 0),
            deposed: None,
            job,
            announced: MembershipState::default(),
            pods: BTreeMap::new(),
            agents: BTreeMap::new(),
            observed: Observed { now: Timestamp(1_000_000), ..Observed::default() },
            made: 0,
            starts: 0,
            memberships: HashMap::new(),
            own_faults: 0,
            unsaved: false,
            ending: false,
            returned: Vec::new(),
            finished: Vec::new(),
        }
    }

    fn below(&mut self, bound: usize) -> usize {
        self.random =
            self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.random >> 33) as usize % bound
    }

    fn arrives(&mut self) -> bool {
        self.calm || self.below(4) > 0
    }

    fn state(&self) -> State {
        State::load(&self.job).unwrap()
    }

    fn status(&self) -> &HorovodJobStatus {
        self.job.status.as_ref().unwrap()
    }

    #[track_caller]
    fn check(&self, holds: bool, violation: &str) {
        assert!(holds, "{violation}, in schedule {} of {:?}: {:?}", self.seed, self.kind, self.job.status);
    }

    fn turn(&mut self) {
        self.let_the_deposed_act();
        self.observed.now.0 += if self.calm { 4000 } else { self.below(3000) as u64 };
        self.reconcile();
        self.schedule();
        for id in self.agents.keys().cloned().collect::<Vec<_>>() {
            self.exchange(&id);
            if !self.agents[&id].cut_off {
                self.work(&id);
            }
            self.reap(&id);
        }
        self.notice_hang_ups();
    }

    fn is_settled(&self) -> bool {
        let (Some(status), wanted) = (&self.job.status, self.job.spec.desired_workers() as usize) else {
            return false;
        };
        let is_heard = |(id, agent): (&WorkerId, &Agent)| {
            self.observed
                .last_report
                .get(id)
                .is_some_and(|last_report| *last_report.report == *agent.report())
        };
        let is_listed = |id: &WorkerId| status.pods.iter().any(|entry| entry.name == id.0);
        status.phase == Phase::Complete
            || (self.cached.1 == self.version
                && !(self.ending && wanted > 0)
                && self.agents.iter().all(is_heard)
                && self.agents.keys().all(is_listed)
                && status.conditions[0].status == "True"
                && self.announced.terminating().next().is_none()
                && status.phase == if wanted == 0 { Phase::Paused } else { Phase::Running }
                && (self.announced.members().len(), self.agents.len()) == (wanted, wanted)
                && self.agents.values().all(|agent| agent.trains_in(&self.announced)))
    }

    fn settle(&mut self) {
        self.calm = true;
        self.weather = Weather::default();
        for _ in 0..TURNS_TO_SETTLE {
            self.turn();
            if self.is_settled() {
                return;
            }
            // Skip a long back-off.
            if let Some(Gang { stage: GangStage::BackingOff { until }, .. }) = self.state().gang {
                self.observed.now = self.observed.now.max(until);
            }
            self.observed.now = self.observed.now.max(self.announced.backoff_until().unwrap_or_default());
        }
        let reports: Vec<_> = self.agents.iter().map(|(id, agent)| (id, agent.report())).collect();
        self.check(false, &format!("the job never settled, with {reports:?}"));
    }
}
