//! Counts the memberships that NCCL has ended with no commit between, so that a wrong network setting
//! cannot make an elastic job reset for ever. A collective that works is no proof of health, since
//! each membership begins with broadcasts and NCCL connects anew for each algorithm.

use roundel_engine::{Error, Result};

const MAX_CONSECUTIVE_FAILURES: u32 = 5;

#[derive(Clone, Copy, Default)]
pub(crate) struct NcclFailures {
    step: u64,
    count: u32,
}

impl NcclFailures {
    /// The count after a membership that ended at the committed `step`, perhaps with a failure of NCCL's.
    pub(crate) fn after(self, step: u64, failure: Option<&str>) -> Result<Self> {
        let count = if step > self.step { 0 } else { self.count } + u32::from(failure.is_some());
        match failure {
            Some(cause) if count >= MAX_CONSECUTIVE_FAILURES => {
                Err(Error::NcclKeepsFailing(count, cause.into()))
            }
            _ => Ok(Self { step, count }),
        }
    }
}
