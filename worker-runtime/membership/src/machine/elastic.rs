//! Changes the membership of a job whose script is in `elastic.run`, while its processes go on.
//!
//! A new worker is first a *joiner*: its processes run, but nobody waits for them until they ask to
//! be admitted. A worker that got notice becomes a *leaver*: it is in no new epoch, but trains on
//! in its old one until the next commit. A *superseded* one stays a member until a successor has the state.

use std::collections::HashSet;
use std::time::Duration;

use super::ledger::ranks_of;
use super::standing::Standing;
use super::{Cause, Incident, Inputs, Loss, Member, Stage, Step, StopCause, Worker, blame, silence};
use crate::{Activity, MembershipId, Timestamp};

/// Workers that come within this time of each other cost one epoch.
pub(super) const SETTLE: Duration = Duration::from_secs(10);
/// How long an agent may be out of touch while the others need it.
const CONTACT_WITHIN: Duration = Duration::from_secs(10);

/// What an elastic job remembers on top of its members. It starts afresh with each attempt.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Elasticity {
    /// The script has entered `elastic.run`, so it can follow a change of membership.
    pub active: bool,
    /// How many workers were wanted when the attempt began. It is 0 if the job was not elastic.
    pub wanted_at_start: usize,
    /// Workers whose processes run, but which have not been admitted.
    pub joiners: Vec<Member>,
    /// Workers that train on in an older epoch until its next commit.
    pub leavers: Vec<Member>,
    /// The epoch has too few members, so they wait for the next.
    pub held: bool,
    /// Earlier epochs have lost a member, and must be left at once.
    pub min_valid_id: MembershipId,
    /// The last epoch with a counted failure. When a bug ends every rank, that is one failure.
    pub blamed: MembershipId,
    /// When a worker last came or went.
    pub changed_at: Timestamp,
    /// The end of the back-off, before which no joiner starts.
    pub restart_at: Timestamp,
    /// How often in a row newcomers have been started in vain.
    pub failed_joins: u32,
    /// The ledger's revision at the last of those. A worker with a higher life was started since.
    pub failed_join_revision: u64,
    /// How often in a row the members have given an epoch up, with no new step in between.
    pub resets: u32,
    /// The furthest step at any of those.
    pub reset_step: u64,
}

/// The members, joiners and leavers as they stand.
pub(super) struct Company<'a> {
    pub(super) members: &'a [Standing<'a>],
    pub(super) joiners: &'a [Standing<'a>],
    pub(super) leavers: &'a [Standing<'a>],
}

/// Who would be in the next epoch.
struct Lineup<'a> {
    members: Vec<Member>,
    leaving: Vec<&'a Standing<'a>>,
    /// A member that stays has given the current epoch up.
    broke: bool,
}

impl Step {
    /// Returns `false` if the script cannot follow, so that the job must be handled as a whole.
    pub(super) fn adapt(&mut self, situation: &Inputs<'_>, company: &Company<'_>) -> bool {
        let Some(least) = situation.least.filter(|_| self.ledger.is_elastic()) else { return false };
        let members = company.members;
        self.ledger.elastic.active |= members.iter().any(Standing::holds_state);
        let is_over = |member: &Standing<'_>| {
            (member.has_success() && !member.is_newcomer()) || member.any_is(Activity::Left)
        };
        if !self.ledger.elastic.active || situation.wanted == 0 || members.iter().any(is_over) {
            return false;
        }
        // Who holds the state is known only from reports.
        if members.iter().any(Standing::is_unheard)
            && !self.is_past(situation, situation.listening_since + CONTACT_WITHIN)
        {
            return true;
        }

        let (gone, alive) = self.sort_out(situation, members);
        if !alive.iter().any(|member| member.holds_state() || member.is_unheard()) {
            // Nobody can hand the state on, so the job starts again.
            self.dropped.clear();
            self.ledger.stage = Stage::Stopping { since: situation.now, cause: StopCause::Fault };
            return true;
        }
        let known: HashSet<_> = self.ledger.everyone().map(|member| member.worker.clone()).collect();
        let Lineup { members: next, leaving, broke } =
            self.line_up(situation, alive, company, !gone.is_empty());

        let unstarted = situation
            .workers
            .iter()
            .filter(|worker| !known.contains(&worker.id) && !self.is_deferred(worker));
        let newcomer = company.joiners.iter().find_map(blame::of_newcomer);
        let newcomer = newcomer.or_else(|| company.joiners.iter().find_map(Standing::incident_of_loss));
        let newcomer = newcomer.map(|incident| Incident { rank: None, ..incident });
        let newcomer = newcomer.or_else(|| blame::before_start(unstarted));
        let held = next.len() < least.min(situation.wanted) || ranks_of(&next) < situation.least_ranks;
        self.ledger.elastic.forget_failed_joins(members, situation.wanted);
        self.blame_departures(situation, gone.iter().chain(&leaving).copied(), newcomer, held);
        let same_company = gone.is_empty() && leaving.is_empty() && next.len() == members.len();
        if broke && same_company && self.ledger.stage != Stage::Failed {
            self.count_reset(situation, members);
        }
        if self.ledger.stage == Stage::Failed {
            self.ledger.members.clear();
            self.ledger.elastic = Elasticity::default();
            return true;
        }
        let leaver_vanished = self.ledger.elastic.keep_leavers(company.leavers, &leaving);
        if broke || !same_company || self.ledger.elastic.held != held {
            self.ledger.membership_id.0 += 1;
            self.ledger.members = next;
            (self.ledger.elastic.held, self.ledger.elastic.changed_at) = (held, situation.now);
        }
        if !gone.is_empty() || broke || leaver_vanished {
            self.ledger.elastic.min_valid_id = self.ledger.membership_id;
        }
        self.start_joiners(situation);
        true
    }

    /// Parts the members that can take part in no further collective from the others.
    fn sort_out<'a>(
        &mut self,
        situation: &Inputs<'_>,
        members: &'a [Standing<'a>],
    ) -> (Vec<&'a Standing<'a>>, Vec<&'a Standing<'a>>) {
        let needed = members.iter().any(|member| member.any_is(Activity::Connecting))
            && members.iter().any(Standing::is_out_of_touch);
        let since = self.ledger.elastic.changed_at.max(situation.listening_since);
        let overdue = needed && self.is_past(situation, since + CONTACT_WITHIN);
        let silent = silence::silent(members);
        let is_cut_off = |member: &Standing<'_>| {
            silent.contains(&member.first_rank) || (overdue && member.is_out_of_touch())
        };
        let (gone, alive): (Vec<_>, Vec<_>) =
            members.iter().partition(|member| member.is_broken() || is_cut_off(member));
        let cut_off = gone.iter().filter(|member| !member.is_broken());
        self.dropped = cut_off.map(|member| member.member.worker.clone()).collect();
        (gone, alive)
    }

    fn line_up<'a>(
        &mut self,
        situation: &Inputs<'_>,
        alive: Vec<&'a Standing<'a>>,
        company: &Company<'_>,
        lost_some: bool,
    ) -> Lineup<'a> {
        // The last holders of the state stay, doomed or not, until they have passed it on.
        let has_heir = alive.iter().any(|member| member.holds_state() && !member.is_doomed());
        let (mut leaving, mut staying): (Vec<_>, Vec<_>) =
            alive.into_iter().partition(|member| has_heir && member.is_doomed());
        staying.sort_by_key(|member| !member.holds_state());
        let broke = staying.iter().any(|member| member.has_abandoned(self.ledger.membership_id))
            && self.is_past(situation, self.reset_due(situation, company.members));
        let lasting = staying.iter().filter(|member| member.is_lasting()).count();
        let successors = staying.iter().filter(|member| member.is_lasting() && member.holds_state()).count();
        let mut superseded = staying.iter().filter(|member| member.is_superseded()).count();
        while has_heir
            && superseded + successors > situation.wanted
            && let Some(last) = staying.iter().rposition(|member| member.is_superseded())
        {
            leaving.push(staying.remove(last));
            superseded -= 1;
        }
        let mut room =
            situation.wanted.min(situation.most - usize::from(successors == 0)).saturating_sub(lasting);
        if successors == 0 && superseded > 0 {
            // Until one newcomer has shown that it can take the state, only one member makes way.
            room = room.min(situation.most.saturating_sub(staying.len()).max(usize::from(lasting == 0)));
        }
        let urgent = lost_some || !leaving.is_empty() || broke || !has_heir;
        let admitted = self.admit(situation, company.joiners, room, urgent);
        while staying.len() + admitted.len() > situation.most
            && let Some(last) = staying.iter().rposition(|member| !member.is_lasting())
            && (last > 0 || successors > 0)
        {
            leaving.push(staying.remove(last));
        }
        let members = staying.iter().map(|member| member.member.clone()).chain(admitted).collect();
        Lineup { members, leaving, broke }
    }

    fn blame_departures<'a>(
        &mut self,
        situation: &Inputs<'_>,
        departed: impl Iterator<Item = &'a Standing<'a>>,
        mut newcomer: Option<Incident>,
        held: bool,
    ) {
        let mut failure = None;
        for member in departed {
            let lost = member
                .loss()
                .or_else(|| self.dropped.contains(&member.member.worker).then_some(Loss::Silent));
            if let Some(loss) = lost {
                let rank = (!member.is_newcomer()).then_some(member.first_rank);
                self.record(
                    situation,
                    Incident { rank, ..member.incident(member.first_rank, Cause::Loss(loss)) },
                );
            } else if member.is_newcomer() {
                newcomer = newcomer.or_else(|| blame::of_newcomer(member));
            } else if failure.is_none() && !member.ended_by(self.ledger.elastic.blamed) {
                failure = blame::first_failure([member]);
            }
        }
        if failure.is_some() {
            self.ledger.elastic.blamed = self.ledger.membership_id;
        }
        let newcomer =
            if situation.excuses_newcomers(held) { newcomer.map(Incident::excused) } else { newcomer };
        if let Some(incident) = failure.or(newcomer) {
            self.record(situation, incident);
        }
    }

    /// Takes from the joiners those that enter the next epoch, and forgets those that never will.
    fn admit(
        &mut self,
        situation: &Inputs<'_>,
        joiners: &[Standing<'_>],
        room: usize,
        urgent: bool,
    ) -> Vec<Member> {
        let viable: Vec<_> = joiners
            .iter()
            .filter(|joiner| blame::of_newcomer(joiner).is_none() && !joiner.is_doomed())
            .collect();
        let asking = viable.iter().filter(|joiner| joiner.asks_to_join());
        let mut admitted: Vec<_> = asking.take(room).map(|joiner| joiner.member.clone()).collect();
        let more_to_come = (1..room).contains(&admitted.len()) && !urgent && !self.ledger.elastic.held;
        if more_to_come && !self.is_past(situation, self.ledger.elastic.changed_at + SETTLE) {
            admitted.clear();
        }
        let entering: HashSet<_> = admitted.iter().map(|member| &member.worker).collect();
        let waiting =
            viable.iter().map(|joiner| joiner.member).filter(|joiner| !entering.contains(&joiner.worker));
        self.ledger.elastic.joiners = waiting.cloned().collect();
        admitted
    }

    fn start_joiners(&mut self, situation: &Inputs<'_>) {
        let known: HashSet<_> = self.ledger.everyone().map(|member| &member.worker).collect();
        let is_free = |worker: &&Worker| !known.contains(&worker.id) && !self.dropped.contains(&worker.id);
        // No two starts in one worker share a life, since each takes a revision of its own.
        let incarnation = self.ledger.revision + 1;
        let free = situation.workers.iter().filter(is_free).filter_map(Worker::as_member);
        let new: Vec<_> = free.map(|member| Member { incarnation, ..member }).collect();
        if !new.is_empty() && self.is_past(situation, self.ledger.elastic.restart_at) {
            self.ledger.elastic.joiners.extend(new);
            self.ledger.elastic.changed_at = situation.now;
        }
    }
}

impl Elasticity {
    /// Failed joins are over once a later newcomer has the state, or the job needs none.
    fn forget_failed_joins(&mut self, members: &[Standing<'_>], wanted: usize) {
        let holders = || members.iter().filter(|member| member.holds_state() && member.is_lasting());
        if holders().count() >= wanted
            || holders().any(|holder| holder.member.incarnation > self.failed_join_revision)
        {
            self.failed_joins = 0;
            self.failed_join_revision = 0;
        }
    }

    /// Returns whether a leaver has vanished, perhaps without closing its links.
    fn keep_leavers(&mut self, old: &[Standing<'_>], new: &[&Standing<'_>]) -> bool {
        let (left, training): (Vec<_>, Vec<_>) = old.iter().partition(|leaver| leaver.has_stopped());
        self.leavers = training.iter().chain(new).map(|leaver| leaver.member.clone()).collect();
        left.iter().any(|leaver| !leaver.has_reported_its_end())
    }
}
