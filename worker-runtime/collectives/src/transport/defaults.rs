//! Which transports a mesh has.

use std::sync::Arc;

use super::interface::Transport;
use super::shared_memory::SharedMemory;
use super::socket::{Tcp, UnixSocket};

/// The best first. Two ranks use the first that connects them, and the next if that cannot be set up.
pub(crate) fn default_transports() -> Vec<Arc<dyn Transport>> {
    vec![Arc::new(SharedMemory), Arc::new(UnixSocket), Arc::new(Tcp)]
}
