//! The operator with its stale caches, and its links to the agents.

use std::mem::replace;

use roundel_membership::MembershipKey;

use super::*;

impl Simulation {
    pub(super) fn reconcile(&mut self) {
        if self.arrives() {
            self.cached = (self.job.clone(), self.version);
        }
        if self.arrives() {
            self.observed.pods = self.pods.clone();
        }
        self.observed.competitors = self.competitor().into_iter().collect();
        self.plant_before_planning();
        let mut plan = plan(&self.cached.0, &self.observed, &Installation::default());
        self.plant_in(&mut plan);
        if plan.change != Change::None {
            if self.cached.1 != self.version && self.planted != Some(Planted::StaleWrites) {
                return;
            }
            self.job.status = Some(plan.status);
            self.version += 1;
            // The operator may die between storing and acting.
            if !self.arrives() {
                return;
            }
        }
        if plan.state.membership.stage() == Stage::Running {
            let members: Vec<_> =
                plan.state.membership.members().iter().map(|member| member.worker.clone()).collect();
            self.check(members.len() <= MAX_REPLICAS as usize, "a membership has too many workers");
            let is_unique =
                *self.memberships.entry(plan.state.membership.membership_id()).or_insert(members.clone())
                    == members;
            self.check(is_unique, "one number names two memberships");
        }
        for worker in &plan.actions.create {
            self.create(&worker.name, plan.actions.pod_template.as_ref().unwrap());
        }
        for name in &plan.actions.ungate {
            self.ungate(name);
        }
        for name in &plan.actions.delete {
            self.delete(name);
        }
        self.announced = plan.state.membership;
    }

    pub(super) fn competitor(&self) -> Option<QueueEntry> {
        let mut job = self.weather.has_competitor.then(|| self.job.clone())?;
        job.metadata.name = Some("competitor".into());
        job.spec.min_replicas = None;
        job.spec.replicas = MAX_REPLICAS;
        let stage = GangStage::Placing { since: self.observed.now, placement: Placement::OnTime };
        QueueEntry::new(&job, &Gang { stage, ..Gang::default() })
    }

    /// Nothing but the state machine can change its state, so these bugs are put into its stored form.
    fn plant_before_planning(&mut self) {
        let Some(planted @ (Planted::LossIsSuccess | Planted::FlatBackoff)) = self.planted else { return };
        let Some(internal) = self.cached.0.status.as_mut().and_then(|status| status.internal.as_mut()) else {
            return;
        };
        let mut state: serde_json::Value = serde_json::from_str(&internal.data).unwrap();
        let stored = &mut state["membership"];
        if planted == Planted::FlatBackoff {
            stored["setbacks"].take();
            stored["failed_joins"].take();
        } else if stored["stage"] == "Finishing" {
            for member in stored["members"].as_array_mut().unwrap() {
                if !self.observed.pods.contains_key(member["worker"].as_str().unwrap()) {
                    member["finished"] = json!(true);
                }
            }
        }
        internal.data = state.to_string();
    }

    fn plant_in(&self, plan: &mut Plan) {
        if self.planted == Some(Planted::OpenGates) {
            plan.actions.ungate.extend(self.observed.pods.keys().cloned());
        }
        let is_deleted = |name: &&String| match self.planted {
            Some(Planted::EagerDeletion) => plan.status.pods.iter().all(|entry| entry.name != **name),
            Some(Planted::FreeSignals) => self.observed.is_signalled(name),
            _ => false,
        };
        plan.actions.delete.extend(self.observed.pods.keys().filter(is_deleted).cloned());
    }

    pub(super) fn notice_hang_ups(&mut self) {
        for (id, last_report) in &mut self.observed.last_report {
            last_report.connected &= self.agents.contains_key(id);
        }
    }

    /// The leader restarts, or loses its Lease and is slow to notice.
    pub(super) fn change_leader(&mut self, lingers: bool) {
        self.deposed = lingers.then(|| (self.cached.clone(), self.observed.clone(), self.announced.clone()));
        self.observed.last_report.clear();
        self.observed.listening_since = self.observed.now;
    }

    /// The old leader plans on its own caches, and some agents still talk to it.
    pub(super) fn let_the_deposed_act(&mut self) {
        let Some((cached, mut observed, announced)) = self.deposed.take().filter(|_| !self.calm) else {
            return;
        };
        observed.now = self.observed.now;
        let swap = |simulation: &mut Self, (cached, observed, announced)| {
            (
                replace(&mut simulation.cached, cached),
                replace(&mut simulation.observed, observed),
                replace(&mut simulation.announced, announced),
            )
        };
        let leader = swap(self, (cached, observed, announced));
        self.reconcile();
        for id in self.agents.keys().cloned().collect::<Vec<_>>() {
            if self.below(2) == 0 {
                self.exchange(&id);
            }
        }
        self.notice_hang_ups();
        self.deposed = Some(swap(self, leader)).filter(|_| self.below(6) > 0);
    }

    pub(super) fn exchange(&mut self, id: &WorkerId) {
        let (directed, reported) = (self.arrives(), self.gentle || self.arrives());
        let silent = self
            .agents
            .values()
            .filter(|agent| agent.cut_off)
            .map(|agent| Silence { peer: agent.report().host.heartbeat_address(), overdue: true })
            .collect();
        let agent = self.agents.get_mut(id).unwrap();
        if agent.cut_off {
            self.observed
                .last_report
                .entry(id.clone())
                .and_modify(|last_report| last_report.connected = false);
            return;
        }
        if directed {
            agent.direct(self.announced.directive(id, &MembershipKey(Vec::new())));
        }
        if reported {
            agent.observe_silence(silent);
            self.observed
                .last_report
                .insert(id.clone(), LastReport { report: Arc::new(agent.report().clone()), connected: true });
        }
    }
}
