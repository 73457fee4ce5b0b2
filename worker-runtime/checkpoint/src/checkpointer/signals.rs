//! What the script's thread and the checkpointer's threads tell each other, and wait for.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::schedule::{Role, Schedule};
use crate::SaveId;
use crate::commit::{Assurance, Commit, Watcher};

/// One commit may have been under way when a save fell due. More show a script that saves by itself.
const MAX_MISSED_COMPARISONS: u32 = 1;

/// What a checkpointer asks of the next commit. Each includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Demand {
    /// It may be an ordinary one.
    #[default]
    Nothing,
    /// The ranks must compare their weights first.
    Comparison,
    /// It is to become a checkpoint.
    Checkpoint,
}

/// How far the checkpointer's background work has been wound down.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Training,
    /// The caller makes the last save itself, for which the lease must still be renewed.
    LastSave,
    #[default]
    Stopped,
}

/// Which commit the saving thread would take now.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Wanted {
    /// No save is due, or one is under way.
    #[default]
    None,
    Compared,
    /// No compared commit has come in time. The script hangs, or its peers are gone.
    Any,
}

/// What the saving thread of a sharded state is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Share {
    #[default]
    Idle,
    /// The ranks have agreed to save the last commit, which the thread has yet to take.
    Ordered(SaveId),
    /// It writes its share. On rank 0 it then waits for the others'.
    Saving,
    /// The same, and no other rank is writing any more.
    SavingAlone,
}

#[derive(Default)]
struct Inputs {
    share: Share,
    role: Role,
    phase: Phase,
    /// A save is due until one has taken a commit of this step or a later one.
    requested_step: Option<u64>,
    /// The last commit, and when it was made.
    last_commit: Option<(Instant, Commit)>,
    has_unsaved_commit: bool,
    wanted: Wanted,
    /// The uncompared commits since the save fell due.
    missed_comparisons: u32,
    uncompared_step: Option<u64>,
}

impl Inputs {
    fn timing(&self, schedule: &Schedule) -> Option<(Instant, Duration)> {
        schedule.timing(self.role, self.requested_step.is_some())
    }

    fn is_before_requested_step(&self, commit: Commit) -> bool {
        self.requested_step.is_some_and(|step| commit.progress.step < step)
    }

    /// When to save the last commit, if no other follows it. The save has been due since `due`.
    fn deadline(&self, due: Instant, timeout: Duration) -> Option<Instant> {
        let (made, commit) = self.last_commit.filter(|_| self.has_unsaved_commit)?;
        let awaits_comparison =
            commit.assurance != Assurance::Agreed && self.missed_comparisons <= MAX_MISSED_COMPARISONS;
        // Saving an earlier commit would only hold up the requested one.
        let awaits_step = self.role == Role::Periodic && self.is_before_requested_step(commit);
        Some(if awaits_comparison || awaits_step { made + timeout } else { due })
    }
}

/// Wakes the checkpointer's threads. No other lock is taken under this one.
#[derive(Default)]
pub(super) struct Signals {
    inputs: Mutex<Inputs>,
    changed: Condvar,
}

impl Signals {
    pub(super) fn role(&self) -> Role {
        self.inputs.lock().role
    }

    pub(super) fn is_writer(&self) -> bool {
        self.role() != Role::Standby
    }

    pub(super) fn set_role(&self, role: Role) {
        self.inputs.lock().role = role;
        self.changed.notify_all();
    }

    pub(super) fn set_phase(&self, phase: Phase) {
        self.inputs.lock().phase = phase;
        self.changed.notify_all();
    }

    pub(super) fn request_save(&self, step: u64) {
        let mut inputs = self.inputs.lock();
        inputs.requested_step = inputs.requested_step.max(Some(step));
        self.changed.notify_all();
    }

    /// For the saving thread, after an attempt that has failed.
    pub(super) fn mark_unsaved_commit(&self) {
        self.inputs.lock().has_unsaved_commit = true;
    }

    pub(super) fn demand(&self) -> Demand {
        let inputs = self.inputs.lock();
        match inputs.role {
            _ if inputs.phase != Phase::Training => Demand::Nothing,
            Role::Standby => Demand::Nothing,
            _ if inputs.wanted != Wanted::None => Demand::Checkpoint,
            // Any commit may be the last.
            Role::Urgent => Demand::Comparison,
            Role::Periodic if inputs.uncompared_step.is_some() => Demand::Comparison,
            Role::Periodic => Demand::Nothing,
        }
    }

    pub(super) fn uncompared_step(&self) -> Option<u64> {
        self.inputs.lock().uncompared_step
    }

    /// Waits until `schedule` asks for a save, and has a commit for it. Returns false once training ends.
    pub(super) fn wait_until_due(&self, schedule: &Schedule) -> bool {
        let mut inputs = self.inputs.lock();
        while inputs.phase == Phase::Training {
            let now = Instant::now();
            let (wanted, wake_at) = match inputs.timing(schedule) {
                Some((due, timeout)) if due <= now => (Wanted::Compared, inputs.deadline(due, timeout)),
                timing => (Wanted::None, timing.map(|(due, _)| due)),
            };
            inputs.wanted = wanted;
            match wake_at {
                None => self.changed.wait(&mut inputs),
                Some(time) if time > now => {
                    self.changed.wait_until(&mut inputs, time);
                }
                Some(_) => {
                    if inputs.last_commit.is_some_and(|(_, commit)| commit.assurance != Assurance::Agreed) {
                        inputs.wanted = Wanted::Any;
                    }
                    inputs.has_unsaved_commit = false;
                    return true;
                }
            }
        }
        false
    }

    /// Waits for `duration`. Returns false at once when the checkpointer stops.
    pub(super) fn pause(&self, duration: Duration) -> bool {
        let mut inputs = self.inputs.lock();
        self.changed.wait_while_for(&mut inputs, |inputs| inputs.phase != Phase::Stopped, duration);
        inputs.phase != Phase::Stopped
    }
}

/// For a sharded state, which is saved only at a commit that all ranks have agreed to save.
impl Signals {
    pub(super) fn share(&self) -> Share {
        self.inputs.lock().share
    }

    pub(super) fn set_share(&self, share: Share) {
        self.inputs.lock().share = share;
        self.changed.notify_all();
    }

    pub(super) fn note_idle_peers(&self) {
        let mut inputs = self.inputs.lock();
        if inputs.share == Share::Saving {
            inputs.share = Share::SavingAlone;
            self.changed.notify_all();
        }
    }

    /// Demands a checkpoint whenever `schedule` asks for one, until there is an order. Gives `None` once
    /// training ends.
    pub(super) fn wait_for_order(&self, schedule: &Schedule) -> Option<SaveId> {
        let mut inputs = self.inputs.lock();
        while inputs.phase == Phase::Training {
            if let Share::Ordered(save) = inputs.share {
                inputs.wanted = Wanted::Any;
                return Some(save);
            }
            let due = inputs.timing(schedule).map(|(due, _)| due);
            let later = due.filter(|due| *due > Instant::now());
            inputs.wanted = if due.is_some() && later.is_none() { Wanted::Compared } else { Wanted::None };
            match later {
                Some(due) => drop(self.changed.wait_until(&mut inputs, due)),
                None => self.changed.wait(&mut inputs),
            }
        }
        None
    }

    /// Whether the thread has taken the commit of its order, within `limit`.
    pub(super) fn wait_until_taken(&self, limit: Duration) -> bool {
        let is_waiting = |inputs: &mut Inputs| {
            matches!(inputs.share, Share::Ordered(_)) && inputs.phase == Phase::Training
        };
        let mut inputs = self.inputs.lock();
        self.changed.wait_while_for(&mut inputs, is_waiting, limit);
        !is_waiting(&mut inputs)
    }

    /// Waits for `duration`. Returns false at once when no further share can be expected.
    pub(super) fn wait_for_peers(&self, duration: Duration) -> bool {
        let may_come = |inputs: &mut Inputs| inputs.share == Share::Saving && inputs.phase == Phase::Training;
        let mut inputs = self.inputs.lock();
        self.changed.wait_while_for(&mut inputs, may_come, duration);
        may_come(&mut inputs)
    }
}

impl Watcher for Signals {
    /// A commit wakes the thread only while a save is due, so that frequent commits stay cheap.
    fn committed(&self, commit: Commit) {
        let mut inputs = self.inputs.lock();
        inputs.last_commit = Some((Instant::now(), commit));
        inputs.has_unsaved_commit = true;
        if commit.assurance == Assurance::Agreed {
            inputs.uncompared_step = None;
        }
        if inputs.wanted == Wanted::None {
            inputs.missed_comparisons = 0;
        } else {
            inputs.missed_comparisons += u32::from(commit.assurance == Assurance::Uncompared);
            self.changed.notify_all();
        }
    }

    fn admits(&self, commit: Commit) -> bool {
        let mut inputs = self.inputs.lock();
        if commit.assurance != Assurance::Agreed {
            if inputs.phase == Phase::Training && inputs.wanted != Wanted::Any {
                return false;
            }
            inputs.uncompared_step = Some(commit.progress.step);
        }
        inputs.wanted = Wanted::None;
        inputs.missed_comparisons = 0;
        if !inputs.is_before_requested_step(commit) {
            inputs.requested_step = None;
        }
        inputs.has_unsaved_commit = false;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Progress;

    const SECOND: Duration = Duration::from_secs(1);
    const STEP: u64 = 7;

    fn commit_at(step: u64, assurance: Assurance) -> Commit {
        Commit { number: 1, progress: Progress { step, ..Progress::default() }, assurance }
    }

    fn commit(assurance: Assurance) -> Commit {
        commit_at(STEP, assurance)
    }

    fn training() -> Signals {
        let signals = Signals::default();
        signals.set_phase(Phase::Training);
        signals.set_role(Role::Periodic);
        signals
    }

    fn wait_for_demand(signals: &Signals) {
        while signals.demand() != Demand::Checkpoint {
            std::thread::yield_now();
        }
    }

    #[test]
    fn a_save_that_is_due_demands_a_compared_commit_until_it_has_one() {
        let (signals, schedule) = (training(), Schedule::new(3600 * SECOND, Instant::now()));
        signals.committed(commit(Assurance::Uncompared));
        assert_eq!(signals.demand(), Demand::Nothing);
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| signals.wait_until_due(&schedule));
            signals.request_save(STEP);
            wait_for_demand(&signals);
            signals.committed(commit(Assurance::Uncompared));
            signals.committed(commit(Assurance::Agreed));
            assert!(waiter.join().unwrap());
        });
        assert!(!signals.admits(commit(Assurance::Uncompared)));
        assert_eq!(signals.demand(), Demand::Checkpoint);
        assert!(signals.admits(commit(Assurance::Agreed)));
        assert_eq!((signals.demand(), signals.uncompared_step()), (Demand::Nothing, None));
    }

    #[test]
    fn a_request_stands_until_a_commit_of_its_step_is_taken() {
        let (signals, now) = (training(), Instant::now());
        let schedule = Schedule::new(3600 * SECOND, now);
        signals.request_save(STEP);
        signals.request_save(STEP - 1);
        let is_still_due = [STEP - 1, STEP].map(|step| {
            assert!(signals.admits(commit_at(step, Assurance::Agreed)));
            signals.inputs.lock().timing(&schedule).is_some_and(|(due, _)| due <= now)
        });
        assert_eq!(is_still_due, [true, false]);
    }

    #[test]
    fn a_commit_before_the_requested_step_waits_for_the_next_unless_the_state_is_in_danger() {
        let (signals, due) = (training(), Instant::now());
        signals.request_save(STEP);
        let cases = [(Role::Periodic, STEP - 1), (Role::Urgent, STEP - 1), (Role::Periodic, STEP)];
        let waits = cases.map(|(role, step)| {
            signals.set_role(role);
            signals.committed(commit_at(step, Assurance::Agreed));
            signals.inputs.lock().deadline(due, SECOND) > Some(due)
        });
        assert_eq!(waits, [true, false, false]);
    }

    #[test]
    fn a_commit_that_no_other_follows_is_saved_uncompared_and_the_next_is_compared() {
        let (signals, schedule) = (training(), Schedule::new(SECOND / 100, Instant::now()));
        signals.committed(commit(Assurance::Uncompared));
        assert!(signals.wait_until_due(&schedule) && signals.admits(commit(Assurance::Uncompared)));
        assert_eq!((signals.demand(), signals.uncompared_step()), (Demand::Comparison, Some(STEP)));
        signals.committed(commit(Assurance::Agreed));
        assert_eq!((signals.demand(), signals.uncompared_step()), (Demand::Nothing, None));
    }

    #[test]
    fn a_script_that_saves_without_the_other_ranks_is_not_waited_for() {
        let (signals, due) = (training(), Instant::now());
        signals.inputs.lock().wanted = Wanted::Compared;
        let waits = [(); 2].map(|()| {
            signals.committed(commit(Assurance::Uncompared));
            signals.inputs.lock().deadline(due, SECOND) > Some(due)
        });
        assert_eq!(waits, [true, false]);
    }

    #[test]
    fn a_change_of_role_wakes_the_thread_for_a_commit_that_is_not_due() {
        let (signals, schedule) = (training(), Schedule::new(3600 * SECOND, Instant::now()));
        signals.committed(commit(Assurance::Agreed));
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| signals.wait_until_due(&schedule));
            signals.set_role(Role::Urgent);
            assert!(waiter.join().unwrap());

            let waiter = scope.spawn(|| signals.wait_until_due(&schedule));
            signals.set_phase(Phase::LastSave);
            assert!(!waiter.join().unwrap(), "one commit was due twice");
        });
    }
}
