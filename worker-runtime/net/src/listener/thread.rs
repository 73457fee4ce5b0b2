//! A listener on a thread of its own, for code that has no asynchronous runtime.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;

use socket2::Socket;
use tokio::sync::oneshot;

use super::accept::{Limits, Listener};
use crate::handshake::{self, Authenticated, Key};

/// Accepts the peers that hold a key, until it is dropped. It sleeps while no connection is pending.
pub struct AcceptThread {
    /// The thread ends when the sender is dropped.
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl AcceptThread {
    /// Serves listening `sockets` as the server `id`. `on_peer` is called on the thread, and must not block.
    pub fn spawn(
        sockets: impl IntoIterator<Item = Socket>,
        limits: Limits,
        key: &Key,
        id: u64,
        on_peer: impl Fn(Authenticated) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let on_peer = Arc::new(on_peer);
        for socket in sockets {
            let _context = runtime.enter();
            let key = key.clone();
            let mut listener =
                Listener::new(socket, limits, move |new| handshake::accept(new, key.clone(), id))?;
            let on_peer = on_peer.clone();
            runtime.spawn(async move {
                loop {
                    if let Ok(connection) = listener.accept().await {
                        on_peer(connection);
                    }
                }
            });
        }
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::Builder::new().name("roundel-accept".into()).spawn(move || {
            let _ = runtime.block_on(stopped);
        })?;
        Ok(Self { running: Some((stop, thread)) })
    }
}

impl Drop for AcceptThread {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
