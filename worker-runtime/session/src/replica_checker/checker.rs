//! When replicas are compared, and what becomes of a job whose ranks differ.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use roundel_checkpoint::{Assurance, Checkpointer, LastCommit};
use roundel_membership::{MembershipId, ProcessEvent};

use super::comparison::Comparison;
use super::finding::Difference;
use super::verdict::Verdict;
use crate::config::COMPARE_REPLICAS;
use crate::{Error, ReplicaKind, Replicas, Result, Session, State, Version};

/// Training goes on for this many times as long as a comparison took. That leaves half of 1% for those
/// that checkpoints and resizes ask for.
const TRAINING_PER_COMPARISON: u32 = 200;
/// A process that has needed so many is taken to be on a broken machine.
const MAX_HEALINGS: u32 = 3;
const MAX_REPORT_CHARACTERS: usize = 1000;

/// Where the ranks compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Occasion {
    Training,
    /// The training function has returned.
    End,
}

/// What is known of the live state.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Standing {
    #[default]
    Uncompared,
    InDoubt,
    /// As of this step.
    Agreed(u64),
    /// The ranks differ as of this step, but by the script's own doing.
    ChangedByScript(u64),
}

/// The state that is compared, since its last sync.
struct Watch {
    last_commit: Arc<LastCommit>,
    membership_id: MembershipId,
    /// Those that all ranks have made together.
    commits: u64,
    standing: Standing,
    written_by_rank: Vec<String>,
    /// A harmless difference comes back at every comparison, and is worth one warning.
    has_warned: bool,
}

#[derive(Default)]
struct Memory {
    watch: Option<Watch>,
    next_comparison: Option<Instant>,
    healings: u32,
    last_healing: String,
    has_seen_setting_healed: bool,
}

/// A process's part in the comparisons of its job.
#[derive(Default)]
pub(crate) struct ReplicaChecker(Mutex<Memory>);

/// One comparison, and what it needs.
struct Round<'a> {
    checker: &'a ReplicaChecker,
    session: &'a Session,
    state: &'a dyn State,
    checkpointer: Option<&'a Checkpointer>,
    step: u64,
    occasion: Occasion,
}

impl ReplicaChecker {
    /// Compares `state` from now on. All ranks must call this, after a sync.
    pub(crate) fn watch(&self, state: &dyn State, membership_id: MembershipId) {
        self.0.lock().watch = Some(Watch {
            last_commit: state.last_commit().clone(),
            membership_id,
            commits: 0,
            standing: Standing::default(),
            written_by_rank: Vec::new(),
            has_warned: false,
        });
    }

    pub(crate) fn unwatch(&self, state: &dyn State) {
        self.0.lock().watch.take_if(|watch| Arc::ptr_eq(&watch.last_commit, state.last_commit()));
    }

    /// Gives `None` unless `last_commit` is that of the watched state.
    fn with_watch<T>(&self, last_commit: &LastCommit, access: impl FnOnce(&mut Watch) -> T) -> Option<T> {
        self.0
            .lock()
            .watch
            .as_mut()
            .filter(|watch| std::ptr::eq(&*watch.last_commit, last_commit))
            .map(access)
    }

    /// What is known of a commit that is made now, at `step`.
    pub(crate) fn assurance(&self, last_commit: &LastCommit, step: u64) -> Assurance {
        match self.with_watch(last_commit, |watch| watch.standing) {
            None => Assurance::Agreed,
            Some(Standing::Agreed(at) | Standing::ChangedByScript(at)) if at == step => Assurance::Agreed,
            Some(Standing::InDoubt) => Assurance::InDoubt,
            Some(_) => Assurance::Uncompared,
        }
    }

    /// Whether the ranks were last found to differ by the script's doing, so that going on needs a sync.
    pub(crate) fn is_changed_by_script(&self) -> bool {
        self.0
            .lock()
            .watch
            .as_ref()
            .is_some_and(|watch| matches!(watch.standing, Standing::ChangedByScript(_)))
    }

    /// Only one rank's answer may count, since it follows that rank's clock.
    pub(crate) fn is_due(&self, state: &dyn State, now: Instant) -> bool {
        let is_watched = self.with_watch(state.last_commit(), |_| ()).is_some();
        is_watched && self.0.lock().next_comparison.is_none_or(|due| due <= now)
    }

    /// Says that the ranks commit without a comparison.
    pub(crate) fn skip(&self, state: &dyn State) {
        self.with_watch(state.last_commit(), |watch| {
            if watch.standing != Standing::InDoubt {
                watch.standing = Standing::Uncompared;
            }
        });
    }

    pub(crate) fn count_commit(&self, state: &dyn State) {
        self.with_watch(state.last_commit(), |watch| watch.commits += 1);
    }

    /// Fails on a rank that keeps parting. Call this after a commit, so that the others lose no step with it.
    pub(crate) fn require_reliable(&self) -> Result<()> {
        let Memory { healings, last_healing, .. } = &*self.0.lock();
        if *healings < MAX_HEALINGS {
            return Ok(());
        }
        Err(Error::Parted(format!(
            "This rank has parted from the others {healings} times, so it stops. {last_healing}"
        )))
    }

    /// A collective, if `state` is watched. It fails unless the ranks agree, or can be made to.
    pub(crate) fn compare(
        &self,
        session: &Session,
        state: &dyn State,
        checkpointer: Option<&Checkpointer>,
        step: u64,
        occasion: Occasion,
    ) -> Result<()> {
        if self.with_watch(state.last_commit(), |_| ()).is_none() {
            return Ok(());
        }
        Round { checker: self, session, state, checkpointer, step, occasion }.run(Some(|_| true))
    }

    /// A collective. Rank 0 is about to give its state to all, so those with the same commit check it.
    pub(crate) fn compare_before_sync(
        &self,
        session: &Session,
        state: &dyn State,
        checkpointer: Option<&Checkpointer>,
    ) -> Result<()> {
        let last_commit = state.last_commit();
        let (assurance, progress) = (last_commit.assurance()?, last_commit.progress()?.unwrap_or_default());
        let own = self
            .with_watch(last_commit, |watch| (watch.membership_id, watch.commits, progress.step))
            .filter(|_| assurance.is_some() && !self.is_changed_by_script());
        let held =
            session.allgather("elastic.replicas.commits", &(own, assurance == Some(Assurance::InDoubt)))?;
        let (Some(commit @ (_, _, step)), is_in_doubt) = held[0] else { return Ok(()) };
        if held.iter().filter(|(other, _)| *other == Some(commit)).count() > 1 {
            let round =
                Round { checker: self, session, state, checkpointer, step, occasion: Occasion::Training };
            // Reset callbacks have run, and may count on the sync to spread the settings of rank 0.
            round.run((own == Some(commit)).then_some(|kind| kind != ReplicaKind::Setting))
        } else if is_in_doubt {
            Err(Error::Parted(format!(
                "The ranks' weights differed after step {step}, and the ranks that could tell whose are \
                 right have been lost. So training stops, and this state is not saved."
            )))
        } else {
            Ok(())
        }
    }
}

impl Round<'_> {
    /// `is_compared` chooses among the replicas. A rank that has no say gives `None`.
    fn run(&self, is_compared: Option<fn(ReplicaKind) -> bool>) -> Result<()> {
        let started = Instant::now();
        let Some(replicas) = self.state.replicas(Version::Live)? else { return Ok(()) };
        let comparison = self.read(&*replicas, is_compared)?;
        let mut has_fault = false;
        if comparison.digests_agree()? {
            self.set_standing(Standing::Agreed(self.step));
        } else if comparison.has_absent_ranks()? {
            self.checker.skip(self.state);
        } else {
            self.set_standing(Standing::InDoubt);
            self.state.last_commit().cast_doubt()?;
            // An error leaves the next commit due, so a script that catches it gets it again.
            self.checker.0.lock().next_comparison = None;
            has_fault = self.resolve(&comparison, &*replicas)?;
        }
        let cost = started.elapsed();
        tracing::debug!("the replicas of step {} were compared in {cost:?}", self.step);
        // After a healing the next commit is compared too, which shows whether it has lasted.
        self.checker.0.lock().next_comparison =
            (!has_fault).then(|| Instant::now() + cost * TRAINING_PER_COMPARISON);
        Ok(())
    }

    fn read<'a>(
        &'a self,
        replicas: &'a dyn Replicas,
        is_compared: Option<fn(ReplicaKind) -> bool>,
    ) -> Result<Comparison<'a>> {
        let Some(is_compared) = is_compared else { return Ok(Comparison::new(self.session, replicas, None)) };
        let mut own =
            replicas.read(&self.with_watch(|watch| watch.written_by_rank.clone()).unwrap_or_default())?;
        own.retain(|replica| is_compared(replica.kind));
        Ok(Comparison::new(self.session, replicas, Some(own)))
    }

    fn with_watch<T>(&self, access: impl FnOnce(&mut Watch) -> T) -> Option<T> {
        self.checker.with_watch(self.state.last_commit(), access)
    }

    fn set_standing(&self, standing: Standing) {
        self.with_watch(|watch| watch.standing = standing);
    }

    /// Settles a difference, or fails on all ranks. Returns whether a rank had to be healed of a fault.
    fn resolve(&self, comparison: &Comparison<'_>, replicas: &dyn Replicas) -> Result<bool> {
        let verdict = comparison.examine()?;
        self.with_watch(|watch| watch.written_by_rank.extend_from_slice(&verdict.written_by_rank));
        let Some(worst) = verdict.worst() else {
            self.set_standing(Standing::Agreed(self.step));
            return Ok(false);
        };
        let findings = verdict.describe(self.step);
        if let Some(reason) = self.reason_in_script(comparison, worst)? {
            self.warn_once(&format!("{findings} {reason}"));
            self.set_standing(Standing::ChangedByScript(self.step));
            return Ok(false);
        }
        if !worst.is_fault() {
            comparison.heal(&verdict)?;
            self.warn_once(&format!(
                "{findings} That is rounding, as between different processors. All follow rank {}.",
                verdict.reference
            ));
            self.set_standing(Standing::Agreed(self.step));
            return Ok(false);
        }
        let advice = advice_on(worst, replicas)?;
        self.require_curable(comparison, &verdict, &advice)?;
        comparison.heal(&verdict)?;
        self.record_healing(&verdict, &advice);
        self.set_standing(Standing::Agreed(self.step));
        Ok(true)
    }

    /// A sentence on why the ranks may differ widely in a script that is right, if they may.
    fn reason_in_script(
        &self,
        comparison: &Comparison<'_>,
        worst: Difference,
    ) -> Result<Option<&'static str>> {
        if worst < Difference::Weights {
            return Ok(None);
        }
        let has_committed = self.with_watch(|watch| watch.commits > 0).unwrap_or_default();
        let flags = comparison.any([self.session.has_called_join(), has_committed])?;
        let (has_called_join, has_committed) = (flags[0], flags[1]);
        if has_called_join {
            return Ok(Some(
                "A rank misses steps in join(), so this is left as it is. After join(), broadcast the \
                 weights and the optimizer's state of the rank that it returns.",
            ));
        }
        // One rank may end by loading its best weights, say. In a script that never commits, only a
        // setting tells a fault from that.
        if self.occasion == Occasion::End
            && (has_committed || worst == Difference::Weights)
            && let Some(committed) = self.state.replicas(Version::Committed)?
        {
            let earlier = self.read(&*committed, Some(|_| true))?;
            if earlier.digests_agree()? || !earlier.examine()?.worst().is_some_and(Difference::is_fault) {
                return Ok(Some(
                    "They agreed at the last commit, and training has ended, so this is left as it is.",
                ));
            }
        }
        Ok(None)
    }

    fn require_curable(&self, comparison: &Comparison<'_>, verdict: &Verdict, advice: &str) -> Result<()> {
        let repeats =
            verdict.worst() == Some(Difference::Setting) && self.checker.0.lock().has_seen_setting_healed;
        let obstacle = if !verdict.has_majority() {
            "No majority of the ranks agrees"
        } else if comparison.any([repeats])?[0] {
            "A setting has had to be healed before"
        } else {
            return Ok(());
        };
        let mut message = format!(
            "{} {obstacle}, so training stops, and this state is not saved. {advice}",
            verdict.describe(self.step)
        );
        if let Some(step) = self.checkpointer.and_then(Checkpointer::uncompared_step) {
            message += &format!(" The checkpoint of step {step} could not be compared, and may be affected.");
        }
        Err(Error::Parted(message))
    }

    fn record_healing(&self, verdict: &Verdict, advice: &str) {
        let (rank, findings) = (self.session.topology().rank, verdict.describe(self.step));
        let mut memory = self.checker.0.lock();
        memory.has_seen_setting_healed |= verdict.worst() == Some(Difference::Setting);
        if verdict.is_faulty(rank) {
            memory.healings += 1;
            memory.last_healing = format!("{findings} {advice}");
        }
        drop(memory);
        if rank == 0 {
            self.report_healing(&format!(
                "{findings} Healed from rank {}, with which the majority agrees. {advice}",
                verdict.reference
            ));
            // The last checkpoint may be of a commit that could not be compared, and hold the fault.
            if let Some(checkpointer) = self.checkpointer.filter(|_| verdict.is_faulty(rank)) {
                checkpointer.request_save(self.step);
            }
        }
    }

    fn report_healing(&self, description: &str) {
        tracing::warn!("{description}");
        let shortened = description.chars().take(MAX_REPORT_CHARACTERS).collect();
        self.session.agent().send(&ProcessEvent::Healed(shortened));
    }

    fn warn_once(&self, message: &str) {
        let has_warned = self.with_watch(|watch| std::mem::replace(&mut watch.has_warned, true));
        match self.session.topology().rank {
            0 if has_warned == Some(false) || self.occasion == Occasion::End => tracing::warn!("{message}"),
            0 => tracing::info!("{message}"),
            _ => {}
        }
    }
}

fn advice_on(difference: Difference, replicas: &dyn Replicas) -> Result<String> {
    Ok(match difference {
        Difference::Setting => replicas.advice()?,
        Difference::Weights => format!(
            "Change weights and settings alike on every rank. {} If the ranks are meant to differ, set \
             {COMPARE_REPLICAS}=0.",
            replicas.advice()?
        ),
        _ => "A single element points to a fault of memory or of a processor.".into(),
    })
}
