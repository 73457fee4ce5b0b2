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
        self.observed.rivals = self.rival().into_iter().collect();
        self.plant_before_planning();
        let mut plan = plan(&self.cached.0, &self.observed, &Installation::default());
        self.plant_in(&mut plan);
        if self.cached.0.status.as_ref() != Some(&plan.status) {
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
        if plan.ledger.stage() == Stage::Running {
            let members: Vec<_> = plan.ledger.members().iter().map(|member| member.worker.clone()).collect();
            self.check(members.len() <= MAX_REPLICAS as usize, "an epoch has too many workers");
            let is_unique =
                *self.memberships.entry(plan.ledger.membership_id()).or_insert(members.clone()) == members;
            self.check(is_unique, "an epoch has two memberships");
        }
        plan.create.iter().for_each(|worker| self.create(&worker.name, plan.blueprint.as_ref().unwrap()));
        plan.ungate.iter().for_each(|name| self.ungate(name));
        plan.delete.iter().for_each(|name| self.delete(name));
        self.announced = plan.ledger;
    }

    pub(super) fn rival(&self) -> Option<Claim> {
        let mut job = self.weather.has_rival.then(|| self.job.clone())?;
        job.metadata.name = Some("rival".into());
        job.spec.min_replicas = None;
        job.spec.replicas = MAX_REPLICAS;
        Claim::of(&job, &Gang { state: GangState::Placing, ..Gang::default() })
    }

    fn plant_before_planning(&mut self) {
        let Some(stored) = self.cached.0.status.as_mut().and_then(|status| status.rendezvous.as_mut()) else {
            return;
        };
        match self.planted {
            Some(Planted::LossIsSuccess) if stored.stage == roundel_api::Stage::Finishing => {
                for member in &mut stored.members {
                    member.finished |= !self.observed.pods.contains_key(&member.pod);
                }
            }
            Some(Planted::FlatBackoff) => {
                stored.retries = None;
                stored.elastic.iter_mut().for_each(|elastic| elastic.failed_joins = 0);
            }
            _ => {}
        }
    }

    fn plant_in(&self, plan: &mut Plan) {
        if self.planted == Some(Planted::OpenGates) {
            plan.ungate.extend(self.observed.pods.keys().cloned());
        }
        let is_doomed = |name: &&String| match self.planted {
            Some(Planted::EagerDeletion) => plan.status.pods.iter().all(|entry| entry.name != **name),
            Some(Planted::FreeSignals) => self.observed.is_signalled(name),
            _ => false,
        };
        plan.delete.extend(self.observed.pods.keys().filter(is_doomed).cloned());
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
            .map(|agent| Silence { peer: agent.report.host.heartbeat_address(), overdue: true })
            .collect();
        let agent = self.agents.get_mut(id).unwrap();
        if agent.cut_off {
            self.observed
                .last_report
                .entry(id.clone())
                .and_modify(|last_report| last_report.connected = false);
            return;
        }
        if directed && agent.directive.as_ref().is_none_or(|known| known.revision < self.announced.revision())
        {
            agent.directive = Some(self.announced.directive(id, &MembershipKey(Vec::new())));
        }
        if reported {
            agent.report.silent = silent;
            self.observed.last_report.insert(
                id.clone(),
                LastReport { report: Arc::new(agent.report_of_all_slots()), connected: true },
            );
        }
    }
}
