//! The clock that the membership crate does without.

use std::time::SystemTime;

use roundel_membership::Timestamp;

/// Reads the wall clock.
pub fn now() -> Timestamp {
    SystemTime::now().into()
}
