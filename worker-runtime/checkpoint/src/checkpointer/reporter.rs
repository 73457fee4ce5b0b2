//! Tells the user and the launcher how checkpointing goes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::schedule::Role;
use crate::Holding;

const MAX_REPORT_CHARACTERS: usize = 1000;
const REMINDER_INTERVAL: Duration = Duration::from_secs(60);

/// What a checkpointer tells its launcher.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The run has found where to start.
    Resumed {
        /// The step of the checkpoint, if it starts from one.
        step: Option<u64>,
        /// The damaged checkpoints that it has passed over.
        damage: Option<String>,
    },
    /// The run starts from the top, and this says what a job of the same name had saved.
    EarlierRun(String),
    /// The checkpoint of this step is in the store.
    Saved(u64),
    /// Why checkpoints cannot be read or saved.
    Problem(String),
    /// The store has been found usable.
    StoreUsable,
    /// From now on the process saves its next commit if it is asked to stop.
    Started(Holding),
    /// The process saves no more.
    Stopped,
}

/// The checkpointer's view of whatever has started the process.
pub trait Launcher: Send + Sync {
    /// The step of the job's last checkpoint, if the launcher knows of one.
    fn saved_step(&self) -> Option<u64>;

    /// Calls `set_role` now and at each change, in place of an earlier one. It does not block.
    fn watch_role(&self, set_role: Box<dyn Fn(Role) + Send>);

    /// Passes `event` on.
    fn report(&self, event: Event);
}

pub(super) struct Reporter {
    pub(super) launcher: Arc<dyn Launcher>,
    last_problem: Option<(String, Instant)>,
}

impl Reporter {
    pub(super) fn new(launcher: Arc<dyn Launcher>) -> Self {
        Self { launcher, last_problem: None }
    }

    /// A problem that lasts is repeated only once a minute.
    pub(super) fn problem(&mut self, problem: String) {
        let is_repeated =
            |(last, at): &(String, Instant)| *last == problem && at.elapsed() < REMINDER_INTERVAL;
        if !self.last_problem.as_ref().is_some_and(is_repeated) {
            tracing::error!("{problem}");
            self.launcher.report(Event::Problem(shortened(&problem)));
            self.last_problem = Some((problem, Instant::now()));
        }
    }

    pub(super) fn resumed(&mut self, step: Option<u64>, damage: &[String]) {
        for sentence in damage {
            tracing::warn!("{sentence}");
        }
        let damage = (!damage.is_empty()).then(|| shortened(&damage.join(" ")));
        self.last_problem = None;
        self.launcher.report(Event::Resumed { step, damage });
        self.launcher.report(Event::StoreUsable);
    }

    pub(super) fn earlier_run(&self, description: &str) {
        tracing::warn!("{description}");
        self.launcher.report(Event::EarlierRun(shortened(description)));
    }

    pub(super) fn saved(&mut self, step: u64) {
        self.last_problem = None;
        self.launcher.report(Event::Saved(step));
    }
}

fn shortened(text: &str) -> String {
    text.chars().take(MAX_REPORT_CHARACTERS).collect()
}
