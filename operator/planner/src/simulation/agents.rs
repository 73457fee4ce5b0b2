//! What agents and their scripts do.

use roundel_membership::machine::{MembershipState, Stage};
use roundel_membership::{
    Activity, Directive, ElasticStatus, Exit, ExitCause, Host, Membership, MembershipId, Order, Process,
    Rank, Report, Role, Throughput, Timestamp, WorkerId,
};

use super::{Kind, Simulation};

pub(super) struct Agent {
    pub(super) report: Report,
    pub(super) directive: Option<Directive>,
    /// Its node is silent, toward the operator and its peers.
    pub(super) cut_off: bool,
}

impl Agent {
    pub(super) fn new(host: Host) -> Self {
        Self { report: Report::idle(host), directive: None, cut_off: false }
    }

    /// The model runs one process. The worker's other slots keep in step with it, but for a fault
    /// of the program, which befalls the last slot and ends the others as its echo.
    pub(super) fn report_of_all_slots(&self) -> Report {
        let (mut report, slots) = (self.report.clone(), self.report.host.ports.len() as u32);
        let Some(model) = report.processes.pop() else { return report };
        for slot in 0..slots {
            let mut process = Process { rank: Rank(model.rank.0 * slots + slot), ..model.clone() };
            if slot > 0 {
                process = Process {
                    rank: process.rank,
                    progress: process.progress,
                    exit: process.exit,
                    ..Process::default()
                };
            }
            if let Some(exit) = process.exit.as_mut().filter(|exit| exit.code != 0 && slot + 1 < slots)
                && exit.cause == ExitCause::Own
            {
                exit.cause = ExitCause::PeerLost;
            }
            report.processes.push(process);
        }
        report
    }

    fn process(&mut self) -> Option<&mut Process> {
        self.report.processes.first_mut().filter(|process| process.exit.is_none())
    }

    pub(super) fn exit(&mut self, code: i32, cause: ExitCause) {
        if let Some(process) = self.process() {
            process.exit =
                Some(Exit { code, reason: None, cause, at: Timestamp(0), last_lines: String::new() });
        }
    }

    fn progress(&self) -> Option<ElasticStatus> {
        self.report.processes.first().filter(|process| process.exit.is_none() && !self.cut_off)?.progress
    }

    pub(super) fn trains_in(&self, state: &MembershipState) -> bool {
        let training = ElasticStatus {
            membership_id: state.membership_id(),
            activity: Activity::Training,
            synced: true,
        };
        (self.report.attempt, self.report.is_busy(), self.report.leaving) == (state.attempt(), true, false)
            && self.progress() == state.is_elastic().then_some(training)
    }
}

impl Simulation {
    fn agent(&mut self, id: &WorkerId) -> &mut Agent {
        self.agents.get_mut(id).unwrap()
    }

    /// What the agent and its script would do next.
    pub(super) fn work(&mut self, id: &WorkerId) {
        let Agent { report, directive, .. } = &self.agents[id];
        let Some(Order::Run { attempt, incarnation: life, membership, finishing }) =
            directive.clone().map(|directive| directive.order)
        else {
            return self.stop(id);
        };
        if (attempt, life) != (report.attempt, report.incarnation) {
            if report.leaving || report.is_busy() {
                return self.stop(id);
            }
            if life == 0 && membership.position == 0 {
                self.check(!(self.gentle && self.unsaved), "the last copy of the state was destroyed");
            }
            self.starts += 1;
            let saves_on_stop = self.kind == Kind::FixedSize && membership.position == 0;
            let report = &mut self.agent(id).report;
            report.attempt = attempt;
            report.incarnation = life;
            report.processes =
                vec![Process { rank: Rank(membership.position as u32), saves_on_stop, ..Process::default() }];
            if life > 0 && self.weather.crashes_newcomers {
                self.agent(id).exit(1, ExitCause::Own);
            }
        } else if report.is_busy() {
            match self.kind {
                Kind::Elastic => self.run_elastically(id, &membership, finishing),
                Kind::FixedSize if report.leaving => self.stop(id),
                Kind::FixedSize => self.run_at_fixed_size(id, &membership),
            }
        }
    }

    /// Rank 0 saves first, which takes a while, and needs a store that works.
    fn stop(&mut self, id: &WorkerId) {
        if self.agent(id).process().is_some_and(|process| process.saves_on_stop) {
            if !self.use_the_store(id) || !(self.calm || self.below(4) == 0) {
                return;
            }
            self.unsaved = false;
        }
        self.agent(id).exit(143, ExitCause::Stopped);
    }

    fn use_the_store(&mut self, id: &WorkerId) -> bool {
        let (problem, now) = (self.weather.breaks_the_store.then(|| "It is down.".into()), self.observed.now);
        let checkpoints = &mut self.agent(id).report.processes[0].checkpoints;
        if checkpoints.problem != problem || checkpoints.tried_at.0 == 0 {
            checkpoints.problem = problem;
            checkpoints.tried_at = now;
        }
        checkpoints.problem.is_none()
    }

    fn finish(&mut self, id: &WorkerId) {
        if self.calm || self.below(3) == 0 {
            self.agent(id).exit(0, ExitCause::Own);
            self.finished.push((id.clone(), self.agents[id].report.attempt.0));
        }
    }

    fn run_at_fixed_size(&mut self, id: &WorkerId, membership: &Membership) {
        if membership.position == 0 {
            self.unsaved = true;
            self.agent(id).report.processes[0].throughput = Some(Throughput {
                membership_id: membership.membership_id,
                step: 1,
                ..Throughput::default()
            });
            if self.calm || self.below(4) == 0 {
                self.use_the_store(id);
            }
        }
        let mut peers = self.memberships.get(&membership.membership_id).into_iter().flatten();
        if self.ending {
            self.finish(id);
        } else if membership.position > 0 && peers.any(|peer| !self.agents.contains_key(peer)) {
            self.agent(id).exit(1, ExitCause::PeerLost);
        }
    }

    fn run_elastically(&mut self, id: &WorkerId, membership: &Membership, finishing: bool) {
        let (agent, role) = (&self.agents[id], membership.elastic.unwrap().role);
        let (attempt, life) = (agent.report.attempt.0, agent.report.incarnation);
        let mut progress = agent.progress().unwrap_or(ElasticStatus {
            membership_id: MembershipId(0),
            activity: Activity::Waiting,
            synced: false,
        });
        let company = self.memberships.get(&progress.membership_id).into_iter().flatten();
        let peers: Vec<_> = company.map(|peer| self.agents.get(peer).and_then(Agent::progress)).collect();
        let together = peers.iter().all(|peer| {
            peer.is_some_and(|peer| {
                peer.membership_id == progress.membership_id && peer.activity != Activity::Waiting
            })
        });
        let has_returned = self.returned.contains(&attempt);
        match progress.activity {
            Activity::Left => return self.finish(id),
            Activity::Training if has_returned => progress.activity = Activity::Left,
            Activity::Waiting if role == Role::Leaver => return self.agent(id).exit(0, ExitCause::Own),
            _ if finishing || has_returned => return self.agent(id).exit(1, ExitCause::PeerLost),
            Activity::Waiting
                if role == Role::Member && membership.membership_id > progress.membership_id =>
            {
                progress.membership_id = membership.membership_id;
                progress.activity = Activity::Connecting;
            }
            _ if membership.membership_id > progress.membership_id => progress.activity = Activity::Waiting,
            Activity::Connecting if together => {
                self.check(
                    peers[0].unwrap().synced || life == 0,
                    "rank 0 would sync the others from nothing",
                );
                progress.activity = Activity::Training;
                progress.synced = true;
            }
            Activity::Training if !together => progress.activity = Activity::Waiting,
            Activity::Training => {
                self.unsaved = true;
                let is_last_step =
                    self.ending && peers.iter().flatten().all(|peer| peer.activity == Activity::Training);
                // The last check for news is a collective, so no rank returns from an epoch that is over.
                if is_last_step
                    && self.announced.membership_id() == progress.membership_id
                    && self.announced.stage() == Stage::Running
                {
                    self.returned.push(attempt);
                }
            }
            _ => {}
        }
        self.agent(id).report.processes[0].progress = Some(progress);
    }
}
