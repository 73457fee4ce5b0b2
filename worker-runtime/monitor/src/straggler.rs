//! Finds ranks that keep the others waiting: those that wait far less than the rest. It reads no clock.

use std::time::Duration;

use roundel_engine::tracker::Time;
use roundel_membership::{Counters, Diagnosis, Rank};

/// A rank is named once it has been slow in this many windows in a row.
pub(crate) const SLOW_WINDOWS: u32 = 3;
/// A window lasts until it holds this many collectives, so one long pause spoils only one.
const MIN_WINDOW_COLLECTIVES: u64 = 4;
/// A slow rank costs the median rank at least one part in this many of its time.
const SLOW_DIVISOR: u64 = 5;

#[derive(Default)]
pub(crate) struct Stragglers {
    window_start: Option<(Time, Vec<Counters>)>,
    /// For each rank, in how many windows in a row it has been slow.
    streaks: Vec<u32>,
    /// The stragglers, in the order of their ranks.
    pub(crate) named: Vec<Rank>,
}

impl Stragglers {
    pub(crate) fn observe(&mut self, counters: &[Counters], now: Time, slow_after: Duration) {
        let (since, before) = self.window_start.get_or_insert_with(|| (now, counters.into()));
        let growth = |read: fn(&Counters) -> u64| -> Vec<u64> {
            counters.iter().zip(&*before).map(|(new, old)| read(new).saturating_sub(read(old))).collect()
        };
        let waits = growth(|each| each.wait_nanoseconds);
        let counts = growth(|each| each.collectives);
        let length = now - *since;
        let median_wait = median(&waits);
        let median_count = median(&counts);
        if Duration::from_nanos(length) < slow_after / SLOW_WINDOWS || median_count < MIN_WINDOW_COLLECTIVES {
            return;
        }
        self.window_start = Some((now, counters.into()));
        self.streaks.resize(counters.len(), 0);
        for (rank, streak) in self.streaks.iter_mut().enumerate() {
            // A rank outside the process sets at work waits little too.
            let takes_part = counts[rank] * 2 > median_count;
            let is_slow = takes_part && median_wait.saturating_sub(waits[rank]) > length / SLOW_DIVISOR;
            *streak = if is_slow { streak.saturating_add(1) } else { 0 };
        }
        let slow = (0..).map(Rank).zip(&self.streaks).filter(|(_, streak)| **streak >= SLOW_WINDOWS);
        self.named = slow.map(|(rank, _)| rank).take(Diagnosis::MAX_NAMED_RANKS).collect();
    }
}

fn median(values: &[u64]) -> u64 {
    *values.to_vec().select_nth_unstable(values.len() / 2).1
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each second gives its collectives, and the ranks' waits in milliseconds.
    fn named(seconds: &[([u64; 3], [u64; 3])]) -> Vec<u32> {
        let (mut stragglers, mut counters) = (Stragglers::default(), [Counters::default(); 3]);
        stragglers.observe(&counters, 0, Duration::from_secs(3));
        for ((counts, waits), second) in seconds.iter().zip(1..) {
            for (rank, each) in counters.iter_mut().enumerate() {
                each.collectives += counts[rank];
                each.wait_nanoseconds += waits[rank] * 1_000_000;
            }
            stragglers.observe(&counters, second * 1_000_000_000, Duration::from_secs(3));
        }
        stragglers.named.iter().map(|rank| rank.0).collect()
    }

    #[test]
    fn a_rank_is_named_after_three_slow_windows_and_until_a_good_one() {
        let (slow, even) = (([9; 3], [500, 10, 480]), ([9; 3], [500, 400, 480]));
        assert_eq!(named(&[slow; 3]), [1]);
        assert_eq!(named(&[slow, even, slow, slow]), [0; 0]);
        assert_eq!(named(&[slow, slow, slow, even]), [0; 0]);
    }

    #[test]
    fn one_long_pause_or_a_rank_that_takes_no_part_names_nobody() {
        let mut pause = vec![([0; 3], [0, 1000, 1000]); 20];
        pause.push(([9; 3], [0; 3]));
        assert_eq!(named(&pause), [0; 0]);
        assert_eq!(named(&[([9, 0, 9], [500, 0, 500]); 5]), [0; 0]);
    }
}
