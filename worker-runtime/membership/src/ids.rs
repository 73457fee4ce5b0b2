//! The numbers, names, times and keys that the protocols are made of.

use std::fmt;
use std::ops::Add;
use std::time::{Duration, SystemTime};

use ring::hmac;
use serde::{Deserialize, Serialize};

macro_rules! identifier {
    ($(#[$attribute:meta])* $name:ident($inner:ty)) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    };
}

identifier! {
    /// A process's number in a membership.
    #[derive(Copy)]
    Rank(u32)
}
identifier! {
    /// A process's number in its worker. It stays the same when the process's rank changes.
    #[derive(Copy)]
    Slot(usize)
}
identifier! {
    /// The number of one membership. The first is 1.
    #[derive(Copy)]
    MembershipId(u32)
}
identifier! {
    /// The number of one start of a job's processes. The first is 1.
    #[derive(Copy)]
    Attempt(u32)
}
identifier! {
    /// A worker's name, never reused within a job.
    WorkerId(String)
}

/// Wall-clock time in milliseconds since 1970, so that it can be stored and sent to other machines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp(pub u64);

impl Timestamp {
    /// The time from `self` to `later`, or zero if that has passed.
    pub fn until(self, later: Self) -> Duration {
        Duration::from_millis(later.0.saturating_sub(self.0))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64)
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis() as u64))
    }
}

/// The secret with which the ranks of one membership authenticate each other.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MembershipKey(#[serde(with = "hex")] pub Vec<u8>);

impl MembershipKey {
    /// Every operator replica that holds `secret` derives the same key, so none needs to store it.
    pub fn derive(secret: &[u8], job: &str, membership_id: MembershipId) -> Self {
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret);
        // The label is fixed: after an upgrade the operator must derive the keys that running jobs have.
        // Running jobs hold keys that were derived from this text, so it cannot change.
        Self(hmac::sign(&key, format!("epoch {membership_id} of {job}").as_bytes()).as_ref().to_vec())
    }
}

impl fmt::Debug for MembershipKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("MembershipKey(..)")
    }
}
