//! Between the state machine's moments and Kubernetes' timestamps.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, Time};
use k8s_openapi::jiff::Timestamp;
use roundel_rendezvous::Moment;

pub fn timestamp(moment: Moment) -> Timestamp {
    Timestamp::from_millisecond(moment.0 as i64).unwrap_or_default()
}

/// In whole seconds, as it will be stored, so that a stored status equals the planned one.
pub fn time(moment: Moment) -> Time {
    Time(timestamp(Moment(moment.0 / 1000 * 1000)))
}

pub fn moment(timestamp: Timestamp) -> Moment {
    Moment(timestamp.as_millisecond().max(0) as u64)
}

pub fn micro_time(moment: Moment) -> MicroTime {
    MicroTime(timestamp(moment))
}
