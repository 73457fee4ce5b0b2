//! Counts the epochs that NCCL has ended with no commit between, so that a wrong network setting
//! cannot make an elastic job reset for ever. A collective that works is no proof of health, since
//! each epoch begins with broadcasts and NCCL connects anew for each algorithm.

use roundel_engine::{Error, Result};

const MAX_FAILURES: u32 = 5;

#[derive(Clone, Copy, Default)]
pub(crate) struct Streak {
    step: u64,
    failures: u32,
}

impl Streak {
    /// The streak after an epoch that ended at the committed `step`, perhaps with a failure of NCCL's.
    pub(crate) fn after(self, step: u64, failure: Option<&str>) -> Result<Self> {
        let failures = if step > self.step { 0 } else { self.failures } + u32::from(failure.is_some());
        match failure {
            Some(cause) if failures >= MAX_FAILURES => Err(Error::NcclKeepsFailing(failures, cause.into())),
            _ => Ok(Self { step, failures }),
        }
    }
}
