//! The Unix socket on which training processes connect to their agent, in `hvd.init()`.

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::thread;

use parking_lot::{Condvar, Mutex};
use roundel_net::random_secret;
use roundel_rendezvous::local::{self, Channel};
use tracing::debug;

use crate::child_events::{ChildEvent, ChildEventSender};

/// A process's right to connect. It lasts until this is dropped.
pub(crate) struct Registration {
    /// What the process presents.
    pub(crate) token: String,
    _client: Arc<Client>,
}

/// A registered process. It may connect again and again, but has one connection at a time.
struct Client {
    events: ChildEventSender,
    connection: Mutex<Option<Arc<Channel>>>,
    disconnected: Condvar,
}

/// By each client's secret.
type Clients = Mutex<HashMap<String, Weak<Client>>>;

pub(crate) struct LocalServer {
    socket_name: String,
    clients: Arc<Clients>,
}

impl LocalServer {
    pub(crate) fn start() -> io::Result<Self> {
        let socket_name = random_secret()?;
        let listener = local::listen(&socket_name)?;
        let clients = Arc::<Clients>::default();
        let server = Self { socket_name, clients: clients.clone() };
        thread::Builder::new().name("roundel-accept".into()).spawn(move || {
            for stream in listener.incoming().flatten() {
                let clients = clients.clone();
                let _ = thread::Builder::new().name("roundel-local".into()).spawn(move || {
                    if let Err(error) = serve(stream, &clients) {
                        debug!("refused a connection to the agent: {error}");
                    }
                });
            }
        })?;
        Ok(server)
    }

    /// Lets one process connect, and passes on to `events` what it then does.
    pub(crate) fn register(&self, events: ChildEventSender) -> io::Result<Registration> {
        let secret = random_secret()?;
        let token = format!("{}:{secret}", self.socket_name);
        let client = Arc::new(Client { events, connection: Mutex::default(), disconnected: Condvar::new() });
        let mut clients = self.clients.lock();
        clients.retain(|_, client| client.strong_count() > 0);
        clients.insert(secret, Arc::downgrade(&client));
        Ok(Registration { token, _client: client })
    }
}

/// Passes on the messages of one connection, until it ends.
fn serve(stream: UnixStream, clients: &Clients) -> io::Result<()> {
    let (channel, secret) = Channel::accept(stream)?;
    let client =
        clients.lock().get(&secret).and_then(Weak::upgrade).ok_or(io::ErrorKind::PermissionDenied)?;
    let channel = Arc::new(channel);
    let mut inbox = channel.receiver()?;
    client.claim(&channel)?;
    client.events.send(ChildEvent::Connected(channel));
    while let Ok(message) = inbox.receive() {
        client.events.send(ChildEvent::Message(message));
    }
    client.events.send(ChildEvent::Disconnected);
    client.release();
    Ok(())
}

impl Client {
    /// Makes `channel` the client's connection, unless another is open. One that is closed may have
    /// unread messages, so this waits for its thread, which keeps the events in order.
    fn claim(&self, channel: &Arc<Channel>) -> io::Result<()> {
        let mut connection = self.connection.lock();
        while let Some(earlier) = &*connection {
            if earlier.is_open() {
                return Err(io::ErrorKind::AlreadyExists.into());
            }
            self.disconnected.wait(&mut connection);
        }
        *connection = Some(channel.clone());
        Ok(())
    }

    fn release(&self) {
        *self.connection.lock() = None;
        self.disconnected.notify_all();
    }
}
