//! What an agent does with its worker's processes: when to start them, what to tell them, how to stop
//! them, and whose doing each exit was.
//!
//! A [`Supervisor`] takes [`Event`]s and the time, and gives [`Action`]s and its next deadline. The agent
//! carries the actions out on real processes, and the planner's simulation on models of them.
//!
//! A process is stopped in steps, so that it loses as little as it can:
//!
//! ```text
//! it keeps checkpoints:    StopRequested ── 20 s, or rank 0's last save ──┐
//! it is exiting already:   10 s ──────────────────────────────────────────┼─► SIGTERM ── 5 s ──► SIGKILL
//! otherwise:               at once ───────────────────────────────────────┘
//! ```
//!
//! Once a pod has got SIGTERM, the kubelet's grace period takes the place of these timeouts.

mod interface;
mod last_save;
mod peers;
mod process;
#[cfg(test)]
mod tests;
mod worker;

pub use interface::{
    Action, CANNOT_START, DEFAULT_GRACE_PERIOD, Event, ExitStatus, KillCause, MAX_MISSED_HEARTBEATS, Mode,
    Outcome, Signal, SignalTarget, Time,
};
pub use worker::Supervisor;
