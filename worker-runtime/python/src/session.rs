//! A process's part in its job: joining, changes of membership, and leaving.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use roundel_membership::ProcessEvent;
use roundel_session::{CheckpointRole, RankSource};

use crate::engine::Engine;
use crate::errors::{exception, interrupted};
use crate::launch::Bootstrapped;
use crate::tensor;

/// This process's engine, from `init` to `shutdown`.
#[pyclass(frozen, module = "horovod._roundel")]
pub(crate) struct Session(pub(crate) Arc<roundel_session::Session>);

#[pymethods]
impl Session {
    #[new]
    #[pyo3(signature = (frameworks, place = None, ranks = Vec::new()))]
    fn new(
        py: Python<'_>,
        frameworks: Vec<(String, String)>,
        place: Option<&Bootstrapped>,
        ranks: Vec<usize>,
    ) -> PyResult<Self> {
        crate::stacks::prepare(py);
        roundel_gpu::free_caches_with(tensor::free_framework_caches);
        let entry = place
            .and_then(|place| place.0.lock().take())
            .map_or(RankSource::Agent(ranks), RankSource::Bootstrap);
        let session = py.detach(|| roundel_session::Session::start(entry, frameworks, Some(interrupted)));
        Ok(Self(Arc::new(session.map_err(|error| exception(py, error))?)))
    }

    fn topology(&self) -> (usize, usize, usize, usize, usize, usize, bool) {
        let place = self.0.topology();
        (
            place.rank,
            place.size,
            place.local_rank,
            place.local_size,
            place.cross_rank,
            place.cross_size,
            place.homogeneous,
        )
    }

    fn engine(&self) -> Engine {
        Engine(self.0.clone())
    }

    fn successor(&self, py: Python<'_>, synced: bool, step: u64) -> PyResult<Option<Self>> {
        let next = py.detach(|| self.0.successor(synced, step)).map_err(|error| exception(py, error))?;
        Ok(next.map(|next| Self(Arc::new(next))))
    }

    fn report_synced(&self, training: bool) {
        self.0.report_synced(training);
    }

    fn report_pace(&self, step: u64, training_milliseconds: u64, steps_per_hour: u64, rolled_back: u64) {
        self.0.report_pace(step, training_milliseconds, steps_per_hour, rolled_back);
    }

    fn report_dismissible(&self, dismissible: bool) {
        self.0.note(&ProcessEvent::StopsAtCommit(dismissible));
    }

    fn report_saved(&self, step: u64) {
        self.0.note(&ProcessEvent::Saved(step));
    }

    fn report_resumed(&self, step: Option<u64>, damage: Option<String>) {
        self.0.note(&ProcessEvent::Resumed(step, damage));
    }

    fn report_out_of_memory(&self) {
        self.0.note(&ProcessEvent::OutOfMemory);
    }

    fn report_earlier_run(&self, note: String) {
        self.0.note(&ProcessEvent::EarlierRun(note));
    }

    fn report_store(&self, problem: Option<String>) {
        self.0.note(&ProcessEvent::StoreProblem(problem));
    }

    fn keeps_checkpoints(&self) -> bool {
        self.0.checkpoint_role() != CheckpointRole::None
    }

    fn must_save_at_once(&self) -> bool {
        self.0.checkpoint_role() == CheckpointRole::AtOnce
    }

    fn saved_step(&self) -> Option<u64> {
        self.0.saved_step()
    }

    fn is_dismissed(&self) -> bool {
        self.0.is_dismissed()
    }

    fn is_elastic(&self) -> bool {
        self.0.is_elastic()
    }

    fn is_admitted(&self) -> bool {
        self.0.is_admitted()
    }

    fn is_outdated(&self) -> bool {
        self.0.is_outdated()
    }

    fn start_timeline(&self, py: Python<'_>, path: PathBuf, mark_cycles: bool) -> PyResult<()> {
        py.detach(|| self.0.start_timeline(path, mark_cycles)).map_err(|error| exception(py, error))
    }

    fn stop_timeline(&self, py: Python<'_>) {
        py.detach(|| self.0.stop_timeline());
    }

    fn stop_engine(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.stop_engine()).map_err(|error| exception(py, error))
    }

    fn shut_down(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.shut_down()).map_err(|error| exception(py, error))
    }

    /// For a forked child: the engine's threads and sockets are its parent's, so it must never drop them.
    fn disown(&self) {
        std::mem::forget(self.0.clone());
    }
}

pub(crate) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Session>()?;
    module.add_class::<crate::checkpoint::Store>()?;
    crate::launch::add_to(module)
}
