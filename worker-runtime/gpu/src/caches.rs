//! The frameworks' caches of GPU memory, which the driver cannot use until they are emptied.

use std::sync::OnceLock;

static FREE_CACHES: OnceLock<fn()> = OnceLock::new();

/// Sets the call that makes the process's frameworks give their unused memory back. Any thread may make it.
pub fn free_caches_with(free_caches: fn()) {
    FREE_CACHES.get_or_init(|| free_caches);
}

/// Makes that call, if one has been set.
pub(crate) fn free() {
    if let Some(free_caches) = FREE_CACHES.get() {
        tracing::debug!("emptying the frameworks' caches of GPU memory");
        free_caches();
    }
}
