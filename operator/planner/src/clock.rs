//! Converts between the state machine's timestamps and those of Kubernetes.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, Time};
use k8s_openapi::jiff;
use roundel_membership::Timestamp;

fn to_kubernetes(timestamp: Timestamp) -> jiff::Timestamp {
    jiff::Timestamp::from_millisecond(timestamp.0 as i64).unwrap_or_default()
}

pub fn from_kubernetes(timestamp: jiff::Timestamp) -> Timestamp {
    Timestamp(timestamp.as_millisecond().max(0) as u64)
}

/// Rounds down as a [`Time`] does, so that a deadline follows from the time that the status shows.
pub fn whole_seconds(timestamp: Timestamp) -> Timestamp {
    Timestamp(timestamp.0 / 1000 * 1000)
}

pub fn time(timestamp: Timestamp) -> Time {
    Time(to_kubernetes(whole_seconds(timestamp)))
}

pub fn micro_time(timestamp: Timestamp) -> MicroTime {
    MicroTime(to_kubernetes(timestamp))
}
