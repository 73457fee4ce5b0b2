use std::time::{Duration, Instant};

/// Limits a rate. Each event has a cost in time, and the debt beyond a burst must be waited off.
#[derive(Clone, Copy, Debug, Default)]
pub struct Throttle {
    clear_at: Option<Instant>,
}

impl Throttle {
    /// Adds to the debt.
    pub fn charge(&mut self, cost: Duration, now: Instant) {
        self.clear_at = Some(self.clear_at.map_or(now, |clear_at| clear_at.max(now)) + cost);
    }

    /// How long until the debt is no more than `burst`.
    pub fn wait(&self, burst: Duration, now: Instant) -> Duration {
        self.clear_at.map_or(Duration::ZERO, |at| at.saturating_duration_since(now).saturating_sub(burst))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_free_and_rest_earns_no_credit() {
        let (mut throttle, second) = (Throttle::default(), Duration::from_secs(1));
        let start = Instant::now();
        for now in [start, start + 100 * second] {
            let waits = [(); 4].map(|()| {
                throttle.charge(second, now);
                throttle.wait(2 * second, now).as_secs()
            });
            assert_eq!(waits, [0, 0, 1, 2]);
        }
    }
}
