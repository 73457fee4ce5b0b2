//! Waiting for links to become ready.

use std::time::Instant;

use roundel_net::Waker;

use super::config::INTERRUPT_CHECK_INTERVAL;
use super::links::Mesh;
use crate::transport::Direction;
use crate::{Rank, Result};

/// Paces a loop that polls links: it spins, then yields, then sleeps until a link is ready.
#[derive(Default)]
pub(crate) struct Waiter<'a> {
    /// Also ends a sleep.
    waker: Option<&'a Waker>,
    /// When to give up. A wait that has one is not checked for interrupts.
    deadline: Option<Instant>,
    spins: u32,
    yields: u32,
    idle_since: Option<Instant>,
    has_requested_wakeup: bool,
}

impl<'a> Waiter<'a> {
    pub(crate) fn new(waker: Option<&'a Waker>, deadline: Option<Instant>) -> Self {
        Self { waker, deadline, ..Self::default() }
    }

    /// Call after a pass that moved something.
    pub(crate) fn progressed(&mut self) {
        *self = Self::new(self.waker, self.deadline);
    }

    /// Call after a pass that moved nothing. Returns `false` once the deadline has passed.
    pub(crate) fn pause(
        &mut self,
        mesh: &mut Mesh,
        awaited: impl Iterator<Item = (Rank, Direction)> + Clone,
    ) -> Result<bool> {
        let spin = mesh.wait_policy.spin;
        self.spins = self.spins.saturating_add(1);
        if self.spins < mesh.spin_limit.busy_spins(spin) {
            std::hint::spin_loop();
            return Ok(true);
        }
        let now = Instant::now();
        let idle_since = *self.idle_since.get_or_insert_with(|| {
            mesh.spin_limit.start_wait();
            now
        });
        if mesh.spin_limit.may_yield(spin, now - idle_since, self.yields) {
            self.yields += 1;
            std::thread::yield_now();
            return Ok(true);
        }

        let links =
            awaited.clone().filter_map(|(peer, direction)| Some((mesh.links[peer.0].as_ref()?, direction)));
        // The caller makes one more pass after the request, since a peer may have just missed it.
        self.has_requested_wakeup = !self.has_requested_wakeup;
        if self.has_requested_wakeup {
            for (link, direction) in links {
                link.request_wakeup(direction);
            }
            return Ok(true);
        }
        let timeout = match self.deadline {
            Some(deadline) if deadline <= now => return Ok(false),
            Some(deadline) => Some(deadline - now),
            None => mesh.wait_policy.interrupted.map(|_| INTERRUPT_CHECK_INTERVAL),
        };
        let mut watched: Vec<_> = links.map(|(link, direction)| link.poll_fd(direction)).collect();
        watched.extend(self.waker.map(Waker::poll_fd));
        mesh.abort_signal.poll(&mut watched, timeout)?;

        let ready: Vec<bool> = watched.iter().map(|socket| !socket.revents().is_empty()).collect();
        mesh.spin_limit.record_sleep(idle_since.elapsed(), spin);
        for ((peer, _), is_ready) in awaited.zip(&ready) {
            if *is_ready && let Some(link) = &mut mesh.links[peer.0] {
                link.on_ready();
            }
        }
        if let Some(waker) = self.waker
            && ready.last() == Some(&true)
        {
            waker.drain();
        }
        if self.deadline.is_none() && !ready.contains(&true) {
            mesh.wait_policy.check_interrupt()?;
        }
        Ok(true)
    }
}
