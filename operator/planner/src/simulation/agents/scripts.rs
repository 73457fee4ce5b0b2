//! What the training processes do: a script of fixed size with checkpoints, and one in `elastic.run`.

use roundel_membership::machine::Stage;
use roundel_membership::{
    Activity, ElasticStatus, ExitCause, MembershipId, ProcessEvent, Rank, Role, Slot, Throughput, WorkerId,
};

use super::agent::Agent;
use super::process::{ModelProcess, ProcessState};
use crate::simulation::{Kind, Simulation};

/// The exit code of a process that does not handle SIGTERM.
const TERMINATED: i32 = 143;

impl Simulation {
    /// One turn of a worker: its agent's, and then each of its processes'.
    pub(in crate::simulation) fn work(&mut self, id: &WorkerId) {
        let now = self.observed.now;
        self.agent(id).wake(now);
        for slot in (0..self.agents[id].processes.len()).map(Slot) {
            match (self.process(id, slot).state, self.kind) {
                (ProcessState::Starting, _) => self.start_script(id, slot),
                (ProcessState::Running, Kind::FixedSize) => self.run_at_fixed_size(id, slot),
                (ProcessState::Running, Kind::Elastic) => self.run_elastically(id, slot),
                (ProcessState::AskedToStop, _) => self.save_and_exit(id, slot),
                (ProcessState::Signalled, _) => self.agent(id).end_process(slot, TERMINATED, ExitCause::Own),
                (ProcessState::Exited(_), _) => {}
            }
        }
    }

    fn agent(&mut self, id: &WorkerId) -> &mut Agent {
        self.agents.get_mut(id).unwrap()
    }

    fn process(&self, id: &WorkerId, Slot(slot): Slot) -> &ModelProcess {
        &self.agents[id].processes[slot]
    }

    fn is_rank_0(&self, id: &WorkerId, slot: Slot) -> bool {
        self.process(id, slot).assignment.rank() == Rank(0)
    }

    /// Whether the worker's processes were started in a job that was under way.
    fn is_newcomer(&self, id: &WorkerId) -> bool {
        self.agents[id].report().incarnation > 0
    }

    fn start_script(&mut self, id: &WorkerId, slot: Slot) {
        self.starts += u32::from(slot == Slot(0));
        if self.is_rank_0(id, slot) && !self.is_newcomer(id) {
            self.check(!(self.gentle && self.unsaved), "the last copy of the state was destroyed");
        }
        if self.is_newcomer(id) && self.weather.crashes_newcomers {
            return self.agent(id).end_process(slot, 1, ExitCause::Own);
        }
        self.agent(id).connect(slot);
        if self.kind == Kind::FixedSize {
            self.agent(id).say(slot, ProcessEvent::StopsAtCommit(true));
        }
    }

    /// Rank 0 saves first, which takes a while, and needs a store that works.
    fn save_and_exit(&mut self, id: &WorkerId, slot: Slot) {
        if self.is_rank_0(id, slot) {
            if !self.use_the_store(id, slot) || !(self.calm || self.below(4) == 0) {
                return;
            }
            self.agent(id).say(slot, ProcessEvent::Saved(1));
            self.unsaved = false;
        }
        self.agent(id).end_process(slot, 0, ExitCause::Own);
    }

    /// Returns whether the store works. The process reports its first use, and then each change.
    fn use_the_store(&mut self, id: &WorkerId, slot: Slot) -> bool {
        let problem = self.weather.breaks_the_store.then(|| "It is down.".to_owned());
        let works = problem.is_none();
        let reported = &self.agents[id].report().processes[slot.0].checkpoints;
        if reported.problem != problem || reported.tried_at.0 == 0 {
            self.agent(id).say(slot, ProcessEvent::StoreProblem(problem));
        }
        works
    }

    /// The script comes to its end, which takes each rank a different time.
    fn finish(&mut self, id: &WorkerId, slot: Slot) {
        if !(self.calm || self.below(3) == 0) {
            return;
        }
        let agent = &self.agents[id];
        let finished = agent.processes.iter().filter(|process| process.state == ProcessState::Exited(0));
        if finished.count() + 1 == agent.processes.len() {
            self.finished.push((id.clone(), agent.report().attempt.0));
        }
        self.agent(id).end_process(slot, 0, ExitCause::Own);
    }

    fn run_at_fixed_size(&mut self, id: &WorkerId, slot: Slot) {
        let membership_id = self.process(id, slot).assignment.membership.membership_id;
        let is_rank_0 = self.is_rank_0(id, slot);
        if is_rank_0 {
            self.unsaved = true;
            let throughput = Throughput { membership_id, step: 1, ..Throughput::default() };
            self.agent(id).say(slot, ProcessEvent::Throughput(throughput));
            if self.calm || self.below(4) == 0 {
                self.use_the_store(id, slot);
            }
        }
        // A process notices at once that a worker has gone, or a process beside it.
        let mut workers = self.memberships.get(&membership_id).into_iter().flatten();
        let has_lost_a_peer = workers.any(|worker| !self.agents.contains_key(worker))
            || !self.agents[id].processes.iter().all(ModelProcess::is_alive);
        if self.ending {
            self.finish(id, slot);
        } else if has_lost_a_peer && !is_rank_0 {
            self.agent(id).end_process(slot, 1, ExitCause::PeerLost);
        }
    }

    /// How far each rank of a membership has come, or `None` if one of them is not in it.
    fn ranks_in(&self, membership_id: MembershipId) -> Option<Vec<ElasticStatus>> {
        let mut ranks = Vec::new();
        for worker in self.memberships.get(&membership_id)? {
            let agent =
                self.agents.get(worker).filter(|agent| !agent.cut_off && !agent.processes.is_empty())?;
            for process in &agent.processes {
                ranks.push(process.progress.filter(|progress| {
                    process.is_alive()
                        && progress.membership_id == membership_id
                        && progress.activity != Activity::Waiting
                })?);
            }
        }
        Some(ranks)
    }

    fn run_elastically(&mut self, id: &WorkerId, slot: Slot) {
        self.agent(id).say(slot, ProcessEvent::Heartbeat);
        let process = self.process(id, slot);
        let membership = &process.assignment.membership;
        let newest_id = membership.membership_id;
        let role = membership.elastic.unwrap().role;
        let mut progress = process.progress.unwrap_or(ElasticStatus {
            membership_id: MembershipId(0),
            activity: Activity::Waiting,
            synced: false,
        });
        let attempt = self.agents[id].report().attempt.0;
        let has_returned = self.returned.contains(&attempt);
        match (progress.activity, self.ranks_in(progress.membership_id)) {
            (Activity::Left, _) => return self.finish(id, slot),
            (Activity::Training, _) if has_returned => progress.activity = Activity::Left,
            (Activity::Waiting, _) if role == Role::Leaver => {
                return self.agent(id).end_process(slot, 0, ExitCause::Own);
            }
            _ if process.finishing || has_returned => {
                return self.agent(id).end_process(slot, 1, ExitCause::PeerLost);
            }
            (Activity::Waiting, _) if role == Role::Member && newest_id > progress.membership_id => {
                progress.membership_id = newest_id;
                progress.activity = Activity::Connecting;
            }
            _ if newest_id > progress.membership_id => progress.activity = Activity::Waiting,
            (Activity::Connecting, Some(ranks)) => {
                self.check(
                    ranks[0].synced || !self.is_newcomer(id),
                    "rank 0 would sync the others from nothing",
                );
                progress.activity = Activity::Training;
                progress.synced = true;
            }
            (Activity::Training, None) => progress.activity = Activity::Waiting,
            (Activity::Training, Some(ranks)) => {
                self.unsaved = true;
                let is_last_step =
                    self.ending && ranks.iter().all(|rank| rank.activity == Activity::Training);
                // The last check for a new membership is a collective, so no rank returns from an old one.
                if is_last_step
                    && self.announced.membership_id() == progress.membership_id
                    && self.announced.stage() == Stage::Running
                {
                    self.returned.push(attempt);
                }
            }
            (Activity::Waiting | Activity::Connecting, _) => {}
        }
        let agent = self.agent(id);
        if agent.processes[slot.0].progress.replace(progress) != Some(progress) {
            agent.say(slot, ProcessEvent::ElasticStatus(progress));
        }
    }
}
