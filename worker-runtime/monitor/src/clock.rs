//! How far rank 0's clock is from this rank's, by the quickest recent round trip.

use roundel_engine::tracker::Time;

/// Two clocks may drift apart by one part in this many, which is how a sample ages.
const DRIFT_DIVISOR: u64 = 20_000;

#[derive(Default)]
pub(crate) struct Clock {
    /// When the best sample was taken, and by how much it may be wrong.
    best: Option<(Time, u64)>,
    /// What to add to this rank's times, in nanoseconds.
    pub(crate) offset: i64,
}

impl Clock {
    /// Rank 0's clock read `received` between this rank's `sent` and `answered`.
    pub(crate) fn sample(&mut self, sent: Time, received: Time, answered: Time) {
        let uncertainty = answered.saturating_sub(sent) / 2;
        if self.best.is_none_or(|(at, old)| uncertainty < old + answered.saturating_sub(at) / DRIFT_DIVISOR) {
            let offset = received.wrapping_sub(sent + uncertainty) as i64;
            // Clocks that may be equal, as on one machine, most likely are.
            self.offset = if offset.unsigned_abs() <= uncertainty { 0 } else { offset };
            self.best = Some((answered, uncertainty));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quickest_round_trip_sets_the_offset_until_it_is_old() {
        let mut clock = Clock::default();
        let mut offset_after = |sent, received, answered| {
            clock.sample(sent, received, answered);
            clock.offset
        };
        assert_eq!(offset_after(1000, 1900, 2000), 0);
        assert_eq!(offset_after(9000, 4010, 9020), -5000);
        assert_eq!(offset_after(10_000, 5900, 11_000), -5000);
        assert_eq!(offset_after(1_000_000_000, 1_000_007_500, 1_000_001_000), 7000);
    }
}
