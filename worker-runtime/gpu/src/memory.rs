//! What to do when the driver has no memory. It cannot use what a framework has cached.

use std::sync::OnceLock;

use crate::{Device, Error, Result};

static FREE_CACHES: OnceLock<fn()> = OnceLock::new();

/// Sets the call that makes the process's frameworks give their unused memory back. Any thread may make it.
pub fn free_caches_with(free_caches: fn()) {
    FREE_CACHES.get_or_init(|| free_caches);
}

impl Device {
    /// This may wait for all work on the GPU, so no collective should be queued there.
    pub(crate) fn free_caches(&self) -> Result<()> {
        FREE_CACHES.get().map_or(Ok(()), |free_caches| self.as_current(free_caches))
    }

    /// If `attempt` finds no memory, frees the caches once `come_to_rest` has returned, and tries again.
    pub(crate) fn with_room<T>(
        &self,
        come_to_rest: impl FnOnce() -> Result<()>,
        attempt: impl Fn() -> Result<T>,
    ) -> Result<T> {
        match attempt() {
            Err(Error::OutOfMemory) => {
                come_to_rest()?;
                self.free_caches()?;
                attempt()
            }
            outcome => outcome,
        }
    }
}
