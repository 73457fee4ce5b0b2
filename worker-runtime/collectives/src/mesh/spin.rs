//! How long a wait spins before it sleeps. Spinning saves a wakeup, but takes a core.

use std::time::Duration;

/// Spins that do not yet offer the core to other threads.
const MAX_BUSY_SPINS: u32 = 64;
/// Each wait in a row that outlasts the spin halves the next one's, busy spins included, down to
/// this many times. On a socket each spin is a system call, so a slow link would keep a core busy.
const MAX_HALVINGS: u32 = 5;

pub(super) struct SpinLimit {
    /// This host has more ranks than cores, so a spinning rank may hold up the one that it waits for.
    is_oversubscribed: bool,
    halvings: u32,
    last_wait_was_long: bool,
}

impl SpinLimit {
    pub(super) fn new(ranks_on_host: usize) -> Self {
        Self { is_oversubscribed: is_oversubscribed(ranks_on_host), halvings: 0, last_wait_was_long: false }
    }

    pub(super) fn busy_spins(&self, spin: Duration) -> u32 {
        if spin.is_zero() || self.is_oversubscribed { 0 } else { MAX_BUSY_SPINS >> self.halvings }
    }

    /// How much of `spin` a wait may spend yielding the core.
    pub(super) fn yield_time(&self, spin: Duration) -> Duration {
        spin / (1 << if self.is_oversubscribed { MAX_HALVINGS } else { self.halvings })
    }

    /// Called once for each wait that outlasts its busy spins.
    pub(super) fn start_wait(&mut self) {
        let was_long = std::mem::take(&mut self.last_wait_was_long);
        self.halvings = if was_long { MAX_HALVINGS.min(self.halvings + 1) } else { 0 };
    }

    pub(super) fn record_sleep(&mut self, waited: Duration, spin: Duration) {
        self.last_wait_was_long = waited > spin;
    }
}

fn is_oversubscribed(ranks: usize) -> bool {
    // A rank that is bound to one core has most likely been given its own.
    #[cfg(target_os = "linux")]
    if rustix::thread::sched_getaffinity(None).is_ok_and(|allowed| allowed.count() == 1) {
        return false;
    }
    // This count of cores heeds a CPU quota.
    ranks > std::thread::available_parallelism().map_or(1, usize::from)
}
