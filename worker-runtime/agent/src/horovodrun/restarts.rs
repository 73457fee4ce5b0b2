//! Whether the launcher starts all ranks again after a fault that has stopped them.

use std::io;

use roundel_membership::machine::{self, MembershipState, RestartPolicy, Worker};

use super::options::Options;
use crate::program::Program;
use crate::protection;

/// So many failures in a row are retried although no step was gained, unless there is a `--reset-limit`.
const MAX_RETRIES: u32 = 3;

/// Which scripts are restarted. One that has entered `elastic.run` follows faults by itself.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    None,
    ProtectedTrainers,
    All,
}

pub(super) struct Restarts {
    scope: Scope,
    /// There is none if `--reset-limit` takes its place.
    max_retries: Option<u32>,
    furthest_step: u64,
    /// The failures since that step was reached.
    failures: u32,
}

impl Restarts {
    pub(super) fn new(options: &Options, program: &Program) -> io::Result<Self> {
        let scope = match (protection::is_enabled(program)?, options.is_elastic()) {
            (true, true) => Scope::All,
            (true, false) if protection::has_checkpoints(program) => Scope::ProtectedTrainers,
            _ => Scope::None,
        };
        let max_retries = options.reset_limit.is_none().then_some(MAX_RETRIES);
        Ok(Self { scope, max_retries, furthest_step: 0, failures: 0 })
    }

    /// What is to follow the next fault.
    pub(super) fn policy(&mut self, state: &MembershipState, workers: &[Worker]) -> RestartPolicy<'static> {
        let reports = workers.iter().filter_map(|worker| worker.last_report.as_ref());
        let processes = reports.flat_map(|last| &last.report.processes);
        let step = processes.filter_map(|process| Some(process.throughput?.step)).max().unwrap_or(0);
        let is_protected = machine::usable_sizes(workers).is_some();
        // Any other script may start from the top each time, so its steps show no progress.
        if is_protected && step > self.furthest_step {
            (self.furthest_step, self.failures) = (step, 0);
        }
        let is_in_scope = match self.scope {
            Scope::None => false,
            Scope::ProtectedTrainers => is_protected,
            Scope::All => !state.is_in_elastic_run(),
        };
        if is_in_scope && self.max_retries.is_none_or(|max| self.failures < max) {
            RestartPolicy::Always
        } else {
            RestartPolicy::Never
        }
    }

    pub(super) fn count_failure(&mut self) {
        self.failures += 1;
    }

    /// A job of a fixed size cannot start again without one of its hosts.
    pub(super) fn note_lost_host(&mut self) {
        if self.scope == Scope::ProtectedTrainers {
            self.scope = Scope::None;
        }
    }
}
