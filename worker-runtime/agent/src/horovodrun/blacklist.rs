//! The hosts that have failed, and when each may be used again.

use std::collections::HashMap;
use std::time::Duration;

use roundel_membership::Timestamp;
use roundel_membership::machine::{MAX_BACKOFF, MIN_BACKOFF, doubled};

/// A wait that doubles with each of a host's failures.
#[derive(Clone, Copy)]
pub(super) struct Cooldown {
    pub(super) min: Duration,
    pub(super) max: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Exclusion {
    Until(Timestamp),
    Permanent,
}

struct FailedHost {
    failures: u32,
    exclusion: Exclusion,
}

pub(super) struct Blacklist {
    /// That of `--blacklist-cooldown-range`.
    cooldown: Option<Cooldown>,
    hosts: HashMap<String, FailedHost>,
}

impl Blacklist {
    pub(super) fn new(cooldown: Option<Cooldown>) -> Self {
        Self { cooldown, hosts: HashMap::new() }
    }

    /// Excludes a host that has failed: for the user's cooldown, or else for good.
    pub(super) fn add(&mut self, host: &str, now: Timestamp) {
        let wait = self.cooldown.map(|cooldown| self.next_wait(host, cooldown));
        self.record(host, wait.map_or(Exclusion::Permanent, |wait| Exclusion::Until(now + wait)));
    }

    /// Excludes a host for a while, also if the user has set no cooldown. Returns for how long.
    pub(super) fn add_temporarily(&mut self, host: &str, now: Timestamp) -> Duration {
        let wait =
            self.next_wait(host, self.cooldown.unwrap_or(Cooldown { min: MIN_BACKOFF, max: MAX_BACKOFF }));
        self.record(host, Exclusion::Until(now + wait));
        wait
    }

    fn next_wait(&self, host: &str, cooldown: Cooldown) -> Duration {
        doubled(cooldown.min, self.failures(host), cooldown.max)
    }

    fn failures(&self, host: &str) -> u32 {
        self.hosts.get(host).map_or(0, |failed| failed.failures)
    }

    fn record(&mut self, host: &str, exclusion: Exclusion) {
        self.hosts.insert(host.into(), FailedHost { failures: self.failures(host) + 1, exclusion });
    }

    pub(super) fn excludes(&self, host: &str, now: Timestamp) -> bool {
        self.hosts.get(host).is_some_and(|failed| match failed.exclusion {
            Exclusion::Until(end) => now < end,
            Exclusion::Permanent => true,
        })
    }

    pub(super) fn excludes_permanently(&self, host: &str) -> bool {
        self.hosts.get(host).is_some_and(|failed| failed.exclusion == Exclusion::Permanent)
    }

    pub(super) fn next_cooldown_end(&self, now: Timestamp) -> Option<Timestamp> {
        let end = |failed: &FailedHost| match failed.exclusion {
            Exclusion::Until(end) if now < end => Some(end),
            _ => None,
        };
        self.hosts.values().filter_map(end).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_excluded_for_good_unless_there_is_a_cooldown_which_doubles() {
        let mut blacklist = Blacklist::new(None);
        blacklist.add("a", Timestamp(0));
        assert!(blacklist.excludes_permanently("a") && !blacklist.excludes("b", Timestamp(0)));
        assert_eq!(blacklist.add_temporarily("b", Timestamp(0)), MIN_BACKOFF);

        let cooldown = Cooldown { min: Duration::from_secs(2), max: Duration::from_secs(5) };
        let mut blacklist = Blacklist::new(Some(cooldown));
        for end in [2000, 4000, 5000].map(Timestamp) {
            blacklist.add("a", Timestamp(0));
            assert_eq!(blacklist.next_cooldown_end(Timestamp(0)), Some(end));
            assert!(blacklist.excludes("a", Timestamp(end.0 - 1)) && !blacklist.excludes("a", end));
        }
    }
}
