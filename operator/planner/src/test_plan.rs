//! The three steps of a pass in one call, for the tests and the simulation.

use roundel_api::{HorovodJob, HorovodJobStatus};

use crate::{Actions, Change, Installation, Observed, State, decide, render};

pub struct Plan {
    pub state: State,
    pub change: Change,
    /// The status that the job has once the operator has stored what it must.
    pub status: HorovodJobStatus,
    pub actions: Actions,
}

pub fn plan(job: &HorovodJob, observed: &Observed, installation: &Installation) -> Plan {
    let stored = State::load(job).unwrap();
    let (state, actions) = decide(job, &stored, observed, installation);
    let change = state.change_from(&stored, job);
    let status = if change == Change::None { job.status.clone().unwrap() } else { render(job, &state) };
    Plan { state, change, status, actions }
}
