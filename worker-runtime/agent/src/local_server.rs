//! The Unix socket on which training processes connect to their agent, in `hvd.init()`.

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use roundel_net::random_secret;
use roundel_rendezvous::local::{self, Channel, MessageReceiver};
use tracing::debug;

use crate::child_events::{ChildEvent, ChildEventSender};

/// A process's right to connect. It lasts until this is dropped.
pub(crate) struct Registration {
    /// What the process presents.
    pub(crate) token: String,
    client: Arc<Client>,
}

impl Registration {
    /// Waits until all that the process has sent so far is in the event queue. A process that never
    /// pauses, or has frozen in the middle of a message, is waited for only until `deadline`.
    pub(crate) fn wait_for_sent_messages(&self, deadline: Instant) {
        let has_unqueued = |connection: &mut Option<Connection>| {
            connection.as_ref().is_some_and(|open| open.reader == Reader::Busy || open.channel.is_readable())
        };
        self.client.changed.wait_while_until(&mut self.client.connection.lock(), has_unqueued, deadline);
    }
}

/// A registered process. It may connect again and again, but has one connection at a time.
struct Client {
    events: ChildEventSender,
    connection: Mutex<Option<Connection>>,
    changed: Condvar,
}

struct Connection {
    channel: Arc<Channel>,
    reader: Reader,
}

/// Whether a connection's thread may hold messages that are neither in the socket nor in the event queue.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reader {
    Idle,
    Busy,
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
        let client = Arc::new(Client { events, connection: Mutex::default(), changed: Condvar::new() });
        let mut clients = self.clients.lock();
        clients.retain(|_, client| client.strong_count() > 0);
        clients.insert(secret, Arc::downgrade(&client));
        Ok(Registration { token, client })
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
    client.events.send(ChildEvent::Connected(channel.clone()));
    while client.pass_on_next_message(&channel, &mut inbox).is_ok() {}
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
            if earlier.channel.is_open() {
                return Err(io::ErrorKind::AlreadyExists.into());
            }
            self.changed.wait(&mut connection);
        }
        *connection = Some(Connection { channel: channel.clone(), reader: Reader::Busy });
        Ok(())
    }

    fn pass_on_next_message(&self, channel: &Channel, inbox: &mut MessageReceiver) -> io::Result<()> {
        if !inbox.has_read_ahead() {
            self.set_reader(Reader::Idle);
            channel.wait_until_readable()?;
            self.set_reader(Reader::Busy);
        }
        self.events.send(ChildEvent::Message(inbox.receive()?));
        Ok(())
    }

    fn set_reader(&self, reader: Reader) {
        if let Some(connection) = &mut *self.connection.lock() {
            connection.reader = reader;
        }
        self.changed.notify_all();
    }

    fn release(&self) {
        *self.connection.lock() = None;
        self.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};
    use std::time::Duration;

    use roundel_membership::{Host, ProcessEvent, RankAssignment, Slot};

    use super::*;
    use crate::child_events::ChildEvents;
    use crate::fixture::membership_of;

    /// A registration, and the process's end of its connection.
    fn connect(events: &mut ChildEvents) -> (Registration, Channel) {
        let registration = LocalServer::start().unwrap().register(events.new_sender(Slot(0))).unwrap();
        let token = registration.token.clone();
        let joining = thread::spawn(move || Channel::join(&token).unwrap().0);
        let Some((_, ChildEvent::Connected(channel))) = events.receiver.blocking_recv() else { panic!() };
        let membership = membership_of(Host { address: Ipv4Addr::LOCALHOST.into(), ports: vec![1] });
        let assignment = RankAssignment { membership, slot: 0, session: 0, order: Vec::new() };
        channel.send_assignment(&TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap(), &assignment).unwrap();
        (registration, joining.join().unwrap())
    }

    #[test]
    fn every_message_sent_before_the_wait_is_queued_after_it() {
        let mut events = ChildEvents::new();
        let (registration, process) = connect(&mut events);
        for count in (1..=10).cycle().take(500) {
            (0..count).for_each(|_| process.send(&ProcessEvent::StopsAtCommit(true)).unwrap());
            registration.wait_for_sent_messages(Instant::now() + Duration::from_secs(600));
            assert_eq!(std::iter::from_fn(|| events.receiver.try_recv().ok()).count(), count);
        }
    }

    #[test]
    fn the_wait_ends_although_the_queue_is_full() {
        let mut events = ChildEvents::new();
        let (registration, process) = connect(&mut events);
        let room = events.receiver.max_capacity();
        (0..=room).for_each(|_| process.send(&ProcessEvent::Heartbeat).unwrap());
        let deadline = Instant::now() + Duration::from_millis(50);
        registration.wait_for_sent_messages(deadline);
        assert!(Instant::now() >= deadline);
    }
}
