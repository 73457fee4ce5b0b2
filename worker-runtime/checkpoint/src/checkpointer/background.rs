//! The checkpointer's two threads. Neither needs the script's thread, which may hang in a collective.

use std::convert::Infallible;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::saver::{Outcome, Saver};
use super::schedule::Schedule;
use super::signals::{Share, Signals};
use crate::lease::{Lease, RENEWAL_INTERVAL};
use crate::{Error, InterruptCheck, Result, SaveId};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(2);
/// As much as a thread of Python's has, since pickling recurses.
const STACK_BYTES: usize = 8 << 20;

/// What the threads share with their checkpointer.
pub(super) struct Shared {
    pub(super) saver: Saver,
    pub(super) signals: Arc<Signals>,
    /// The error that has ended a thread.
    pub(super) failure: OnceLock<Error>,
}

/// A thread that can be waited for with interrupts. Its end closes the channel.
pub(super) struct Thread(Receiver<Infallible>);

impl Thread {
    pub(super) fn spawn(
        name: &str,
        shared: &Arc<Shared>,
        lease: &Lease,
        work: fn(&Shared, &Lease) -> Result<()>,
    ) -> Result<Self> {
        let (running, ended) = mpsc::channel();
        let (shared, lease) = (shared.clone(), lease.clone());
        std::thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(move || {
            if let Err(error) = work(&shared, &lease) {
                let problem = format!("Cannot save checkpoints: {error}");
                shared.saver.reporter.lock().problem(problem);
                let _ = shared.failure.set(error);
            }
            drop(running);
        })?;
        Ok(Self(ended))
    }

    pub(super) fn join(&self, interrupt: InterruptCheck) -> Result<()> {
        interrupt
            .wait_for(|limit| (self.0.recv_timeout(limit) != Err(RecvTimeoutError::Timeout)).then_some(()))
    }
}

pub(super) fn save_when_due(Shared { saver, signals, .. }: &Shared, lease: &Lease) -> Result<()> {
    let mut schedule = Schedule::new(saver.settings.interval, Instant::now());
    while signals.wait_until_due(&schedule) {
        let started = Instant::now();
        match saver.save(lease, InterruptCheck::default()) {
            Ok(Outcome::Saved) => schedule.record_success(started, Instant::now()),
            Ok(Outcome::NothingToSave) => {}
            // Weights that are not finite end no job here, since its script may yet bring them back.
            Ok(Outcome::StoreUnavailable) | Err(Error::NotFinite(_)) => {
                schedule.record_failure(started, Instant::now());
                signals.mark_unsaved_commit();
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Every rank writes its share, and rank 0 then makes a checkpoint of all.
pub(super) fn save_shares_when_ordered(shared: &Shared, lease: &Lease) -> Result<()> {
    let Shared { saver, signals, .. } = shared;
    let mut schedule = Schedule::new(saver.settings.interval, Instant::now());
    while let Some(save) = signals.wait_for_order(&schedule) {
        let (started, lease) = (Instant::now(), Some(lease).filter(|_| signals.is_writer()));
        let written =
            saver.save_share(save, lease, InterruptCheck::default(), || signals.set_share(Share::Saving))?;
        if lease.is_some() {
            let published = written.map(|own| {
                wait_for_shares(shared, save).then(|| saver.publish(save, &own, InterruptCheck::default()))
            });
            match published.flatten() {
                Some(Ok(Outcome::Saved)) => schedule.record_success(started, Instant::now()),
                None | Some(Ok(_) | Err(Error::NotFinite(_))) => {
                    saver.give_up(save, InterruptCheck::default())?;
                    schedule.record_failure(started, Instant::now());
                }
                Some(Err(error)) => return Err(error),
            }
        }
        signals.set_share(Share::Idle);
    }
    Ok(())
}

/// The store tells of the others' shares, so a checkpoint does not wait for the next commit. That tells of a
/// rank that has failed to write. Returns false if training has ended with shares missing, which is no fault
/// of the store.
fn wait_for_shares(Shared { saver, signals, .. }: &Shared, save: SaveId) -> bool {
    let mut interval = MIN_POLL_INTERVAL;
    while !saver.has_all_shares(save) {
        if !signals.wait_for_peers(interval) {
            return signals.share() == Share::SavingAlone || saver.has_all_shares(save);
        }
        interval = MAX_POLL_INTERVAL.min(interval * 2);
    }
    true
}

/// This has a thread of its own, because an upload may take longer than a lease lasts.
pub(super) fn renew_lease(Shared { signals, .. }: &Shared, lease: &Lease) -> Result<()> {
    while signals.pause(RENEWAL_INTERVAL) {
        if signals.is_writer() {
            match lease.renew() {
                // The next save reports a store that is down.
                Err(Error::Unavailable(cause)) => tracing::debug!("cannot renew the lease: {cause}"),
                renewed => renewed?,
            }
        }
    }
    Ok(())
}
