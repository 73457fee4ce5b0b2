//! Limits on each IP address, so that no address can keep the others from authenticating.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::throttle::Throttle;

/// An address may fail to authenticate twice a second, after a burst of 32 times.
const FAILURE_COST: Duration = Duration::from_millis(500);
const FAILURE_BURST: Duration = Duration::from_secs(16);
const CLEANUP_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Usage {
    pending: usize,
    failures: Throttle,
}

#[derive(Default)]
struct Table {
    usage: HashMap<IpAddr, Usage>,
    cleaned_at: Option<Instant>,
}

pub(super) struct AddressLimiter {
    max_pending: usize,
    table: Arc<Mutex<Table>>,
}

impl AddressLimiter {
    pub(super) fn new(max_pending: usize) -> Self {
        Self { max_pending, table: Arc::default() }
    }

    /// `None` if the address is over a limit.
    pub(super) fn acquire(&self, address: IpAddr) -> Option<Permit> {
        let mut table = self.table.lock();
        let now = Instant::now();
        if table.cleaned_at.is_none_or(|at| at + CLEANUP_INTERVAL < now) {
            table.cleaned_at = Some(now);
            table
                .usage
                .retain(|_, usage| usage.pending > 0 || !usage.failures.wait(Duration::ZERO, now).is_zero());
        }
        let usage = table.usage.entry(address).or_default();
        if usage.pending >= self.max_pending || !usage.failures.wait(FAILURE_BURST, now).is_zero() {
            return None;
        }
        usage.pending += 1;
        Some(Permit { table: self.table.clone(), address, cost: FAILURE_COST })
    }
}

/// One pending connection. Dropping it counts as a failure of its address.
pub(super) struct Permit {
    table: Arc<Mutex<Table>>,
    address: IpAddr,
    /// What the address is charged when this is dropped.
    cost: Duration,
}

impl Permit {
    pub(super) fn succeed(mut self) {
        self.cost = Duration::ZERO;
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some(usage) = self.table.lock().usage.get_mut(&self.address) {
            usage.pending -= 1;
            usage.failures.charge(self.cost, Instant::now());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_failures_use_up_an_address_and_only_its_own() {
        let limiter = AddressLimiter::new(16);
        let [noisy, quiet] = [1, 2].map(|n| IpAddr::from([127, 0, 0, n]));
        for _ in 0..1000 {
            limiter.acquire(noisy).unwrap().succeed();
        }
        let failures = (0..1000).filter_map(|_| limiter.acquire(noisy)).count();
        assert!((32..100).contains(&failures), "{failures}");
        let at_once: Vec<_> = (0..100).filter_map(|_| limiter.acquire(quiet)).collect();
        assert_eq!(at_once.len(), 16);
    }
}
