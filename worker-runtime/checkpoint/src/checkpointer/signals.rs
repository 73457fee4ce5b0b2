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
    is_requested: bool,
    /// When the last commit was made, and what is known of it.
    last_commit: Option<(Instant, Assurance)>,
    has_unsaved_commit: bool,
    wanted: Wanted,
    /// The uncompared commits since the save fell due.
    missed_comparisons: u32,
    uncompared_step: Option<u64>,
}

impl Inputs {
    /// When to save the last commit, if no other follows it. The save has been due since `due`.
    fn deadline(&self, due: Instant, timeout: Duration) -> Option<Instant> {
        let (made, assurance) = self.last_commit.filter(|_| self.has_unsaved_commit)?;
        let waits = assurance != Assurance::Agreed && self.missed_comparisons <= MAX_MISSED_COMPARISONS;
        Some(if waits { made + timeout } else { due })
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

    pub(super) fn request_save(&self) {
        self.inputs.lock().is_requested = true;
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
            let (wanted, wake_at) = match schedule.timing(inputs.role, inputs.is_requested) {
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
                    if inputs.last_commit.is_some_and(|(_, assurance)| assurance != Assurance::Agreed) {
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
            let due = schedule.timing(inputs.role, inputs.is_requested).map(|(due, _)| due);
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
        inputs.last_commit = Some((Instant::now(), commit.assurance));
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
        inputs.is_requested = false;
        inputs.has_unsaved_commit = false;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Progress;

    const SECOND: Duration = Duration::from_secs(1);

    fn commit(assurance: Assurance) -> Commit {
        Commit { number: 1, progress: Progress { step: 7, ..Progress::default() }, assurance }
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
            signals.request_save();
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
    fn a_commit_that_no_other_follows_is_saved_uncompared_and_the_next_is_compared() {
        let (signals, schedule) = (training(), Schedule::new(SECOND / 100, Instant::now()));
        signals.committed(commit(Assurance::Uncompared));
        assert!(signals.wait_until_due(&schedule) && signals.admits(commit(Assurance::Uncompared)));
        assert_eq!((signals.demand(), signals.uncompared_step()), (Demand::Comparison, Some(7)));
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
