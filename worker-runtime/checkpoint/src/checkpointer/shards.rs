//! A state of which each rank holds a part that no other has. The ranks resume it and save it together.

use std::sync::atomic::Ordering;

use super::lifecycle::Checkpointer;
use super::saver::{Outcome, Saver};
use super::signals::{Phase, Share};
use crate::{Error, PartBuffers, Progress, SaveId, SearchResult, resume};

/// The job's ranks, as one of them reaches the others from the script's thread.
pub trait Ranks {
    /// What a failed collective gives.
    type Error: From<Error>;

    /// This one's number.
    fn rank(&self) -> u64;

    /// A collective. Gives the greatest of each of the ranks' `numbers`.
    fn max<const N: usize>(&self, name: &str, numbers: [i64; N]) -> Result<[i64; N], Self::Error>;
}

/// Stands for the step when a rank finds no checkpoint.
const NO_STEP: i64 = -1;

impl Checkpointer {
    /// A collective. [`resume`](Self::resume), with each rank reading its own shards of one checkpoint.
    pub fn resume_shards<R: Ranks>(
        &self,
        ranks: &R,
        launch_id: u64,
        commit: impl FnOnce(Progress) -> Result<(), R::Error>,
    ) -> Result<Option<u64>, R::Error> {
        if self.caught_up.get().is_some() {
            return Ok(None);
        }
        self.shared.saver.rank.store(ranks.rank(), Ordering::Relaxed);
        let mut import = self.shared.saver.serializer.begin_import();
        let found = self.read_common_start(ranks, launch_id, &mut *import)?;
        if ranks.rank() == 0 {
            return self.start_from(found, import, commit);
        }
        if let Some(header) = found.header {
            import.finish()?;
            commit(header.progress())?;
        }
        self.caught_up.get_or_init(|| ());
        Ok(found.header.map(|header| header.ranks))
    }

    /// A rank sees only the damage in what it reads, so the ranks go back until all have read the same step.
    fn read_common_start<R: Ranks>(
        &self,
        ranks: &R,
        launch_id: u64,
        buffers: &mut dyn PartBuffers,
    ) -> Result<SearchResult, R::Error> {
        let Saver { settings, store, reporter, .. } = &self.shared.saver;
        let (rank, saved_step) = (ranks.rank(), self.launcher().saved_step());
        let (mut newest, mut damage) = (u64::MAX, Vec::new());
        loop {
            if rank == 0 {
                self.wait_for_folder(launch_id, || Ok(()))?;
            }
            ranks.max("elastic.folder", [0])?;
            let (found, problem) = match resume::find_start(store, settings, saved_step, newest, buffers) {
                Ok(found) => (found, None),
                Err(error) => (SearchResult::default(), Some(self.reason_to_wait(error)?)),
            };
            let step = found.header.map_or(NO_STEP, |header| header.step as i64);
            let own = [if problem.is_some() { rank as i64 } else { -1 }, step, -step];
            let [blocked, highest, lowest] = ranks.max("elastic.start", own).map(|[a, b, c]| [a, b, -c])?;
            if rank != 0 {
                for sentence in found.damage.iter().chain(&problem) {
                    tracing::warn!("{sentence}");
                }
            }
            damage.extend(found.damage);
            if blocked < 0 && lowest == highest {
                return Ok(SearchResult { header: found.header, damage });
            }
            if blocked < 0 && lowest != NO_STEP {
                if step > lowest {
                    damage
                        .push(format!("The checkpoint of step {step} is damaged in another rank's shards."));
                }
                newest = lowest as u64;
                continue;
            }
            if rank == 0 {
                reporter.lock().problem(problem.unwrap_or_else(|| match blocked {
                    -1 => format!(
                        "Waiting to resume, because the ranks see different files in {}.",
                        settings.run_folder()
                    ),
                    _ => format!(
                        "Waiting to resume, because rank {blocked} cannot read its shards. Its log says why."
                    ),
                }));
            }
            self.interrupt.sleep(settings.store_retry_interval)?;
            newest = u64::MAX;
            damage.clear();
        }
    }

    /// A collective, right after each commit. Has every rank begin to save that commit in the background if
    /// `is_due` on all, and none is still writing an earlier one.
    pub fn save_shards_if<R: Ranks>(&self, ranks: &R, is_due: bool, step: u64) -> Result<(), R::Error> {
        let signals = &self.shared.signals;
        let share = signals.share();
        let is_writing_for_rank_0 = share != Share::Idle && ranks.rank() != 0;
        let is_against = !is_due || share != Share::Idle;
        let own = [is_against.into(), is_writing_for_rank_0.into(), SaveId::draw(step).nonce.into()];
        let [is_any_against, is_any_writing, nonce] = ranks.max("elastic.shards", own)?;
        if is_any_against == 0 {
            signals.set_share(Share::Ordered(SaveId { step, nonce: nonce as u32 }));
            // The next commit must not replace this one before the thread has taken it.
            let has_failed = || self.shared.failure.get().is_some();
            self.interrupt
                .wait_for(|limit| (signals.wait_until_taken(limit) || has_failed()).then_some(()))?;
        } else if is_any_writing == 0 {
            signals.note_idle_peers();
        }
        Ok(())
    }

    /// A collective, after the last commit. Ends background saving, and returns once that commit is stored.
    /// It fails if a rank is lost, since no other has that rank's shards.
    pub fn save_last_shards<R: Ranks>(&self, ranks: &R, step: u64) -> Result<(), R::Error> {
        let (saver, rank) = (&self.shared.saver, ranks.rank());
        self.shared.signals.set_phase(Phase::LastSave);
        loop {
            let [nonce] = ranks.max("elastic.last_save", [SaveId::draw(step).nonce.into()])?;
            let save = SaveId { step, nonce: nonce as u32 };
            let lease = self.lease_if_saving().filter(|_| rank == 0);
            let written = saver.save_share(save, lease.as_ref(), self.interrupt, || ())?;
            ranks.max("elastic.last_shards", [0])?;
            let outcome = match (rank, written) {
                (0, Some(written)) => saver.publish(save, &written, self.interrupt),
                (0, None) => Ok(Outcome::StoreUnavailable),
                _ => Ok(Outcome::Saved),
            };
            let must_retry = matches!(outcome, Ok(Outcome::StoreUnavailable));
            if !matches!(outcome, Ok(Outcome::Saved)) {
                saver.give_up(save, self.interrupt)?;
            }
            if ranks.max("elastic.last_manifest", [must_retry.into()])? == [0] {
                return Ok(outcome.map(drop)?);
            }
            self.interrupt.sleep(saver.settings.store_retry_interval)?;
        }
    }
}
