//! Between the state machine's moments and Kubernetes' timestamps.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, Time};
use k8s_openapi::jiff;
use roundel_membership::Timestamp;

pub fn timestamp(moment: Timestamp) -> jiff::Timestamp {
    jiff::Timestamp::from_millisecond(moment.0 as i64).unwrap_or_default()
}

/// In whole seconds, as it will be stored, so that a stored status equals the planned one.
pub fn time(moment: Timestamp) -> Time {
    Time(timestamp(Timestamp(moment.0 / 1000 * 1000)))
}

pub fn moment(timestamp: jiff::Timestamp) -> Timestamp {
    Timestamp(timestamp.as_millisecond().max(0) as u64)
}

pub fn micro_time(moment: Timestamp) -> MicroTime {
    MicroTime(timestamp(moment))
}
