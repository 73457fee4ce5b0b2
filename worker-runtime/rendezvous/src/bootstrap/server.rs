//! Rank 0's side.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::time::Duration;

use roundel_net::handshake::{self, Authenticated, Key, SignedStream};
use roundel_net::listener::{Limits, Listener};
use roundel_net::{network, random_secret};
use socket2::SockAddr;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::participant::{Bootstrapped, Participant};
use super::protocol::{BootstrapAddress, Endpoint, JoinRequest, Response, SERVER_ID};

const MAX_REQUEST_BYTES: usize = 4 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the last responses may take to leave.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(10);
const REMINDER_INTERVAL: Duration = Duration::from_secs(60);
const MAX_NAMED_RANKS: usize = 10;

/// Listens for the other ranks, and tells all of them where each one is.
pub struct BootstrapServer {
    me: Participant,
    /// Where this rank accepts its peers afterwards. `None` stands for all addresses.
    bind_address: Option<IpAddr>,
    socket: TcpListener,
    /// What the other ranks need.
    pub address: BootstrapAddress,
}

/// A rank that has joined.
struct Client {
    request: JoinRequest,
    /// The two ends of its connection.
    remote_ip: IpAddr,
    local_ip: IpAddr,
    responses: UnboundedSender<Response>,
}

enum Event {
    Joined(Client),
    Left { rank: usize },
}

#[derive(Default)]
struct Clients {
    by_rank: BTreeMap<usize, Client>,
    /// One task for each authenticated connection.
    tasks: JoinSet<io::Result<()>>,
}

impl BootstrapServer {
    /// Listens on the first of `ports` that is free. Port 0 stands for any.
    pub fn open(me: Participant, ports: &[u16], secret: String) -> io::Result<Self> {
        let bind_address = me.bind_address()?;
        // With agreed ports the clients go by a host name, which may lead to any address.
        let address = bind_address.filter(|_| me.one_machine || ports == [0]);
        let socket = ports.iter().find_map(|port| network::listen(address, *port).ok());
        let socket =
            socket.ok_or_else(|| io::Error::other(format!("none of the ports {ports:?} is free")))?;
        let mut addresses: Vec<_> = network::addresses().into_iter().map(|(_, ip)| ip).collect();
        addresses.retain(|ip| address.is_none_or(|address| address == *ip));
        addresses.sort_by_key(IpAddr::is_loopback);
        let hosts = addresses.iter().map(IpAddr::to_string).collect();
        let address = BootstrapAddress { hosts, ports: vec![socket.local_addr()?.port()], secret };
        Ok(Self { me, bind_address, socket, address })
    }

    /// Waits until all ranks have joined, or `start_timeout` has passed.
    pub fn run(self, start_timeout: Duration) -> io::Result<Bootstrapped> {
        let Self { me, bind_address, socket, address } = self;
        let (listener, own) = me.listen(bind_address)?;
        me.block_on(async {
            let mut clients = Clients::default();
            let outcome = clients.await_all(me, socket, address.key(), start_timeout).await;
            let salt = random_secret()?;
            for client in clients.by_rank.values() {
                let _ = client.responses.send(match &outcome {
                    Ok(()) => Response::Complete {
                        endpoints: clients.endpoints(&own, client.local_ip),
                        salt: salt.clone(),
                    },
                    Err(error) => Response::Failed(error.to_string()),
                });
            }
            let delivered = async {
                for client in clients.by_rank.values() {
                    client.responses.closed().await;
                }
            };
            let _ = timeout(DELIVERY_TIMEOUT, delivered).await;
            outcome?;
            let endpoints = clients.endpoints(&own, Ipv4Addr::LOCALHOST.into());
            Ok(Bootstrapped { listener, assignment: me.assignment(&endpoints, &address.secret, &salt) })
        })
    }
}

impl Clients {
    /// Closes `socket` when it returns, so a rank that calls `init` again cannot join the same bootstrap.
    async fn await_all(
        &mut self,
        me: Participant,
        socket: TcpListener,
        key: Key,
        start_timeout: Duration,
    ) -> io::Result<()> {
        let size = me.size;
        let authenticate = |socket| handshake::accept(socket, key.clone(), SERVER_ID);
        let mut listener = Listener::new(socket, Limits::for_peers(size), authenticate)?;
        let started = Instant::now();
        let (sender, mut events) = unbounded_channel();
        let mut reminders = tokio::time::interval_at(started + REMINDER_INTERVAL, REMINDER_INTERVAL);
        let fail = |problem: String| Err(io::Error::other(problem));
        while self.by_rank.len() + 1 < size {
            tokio::select! {
                accepted = listener.accept() => if let Ok(connection) = accepted {
                    self.tasks.spawn(serve(connection, sender.clone()));
                },
                Some(_) = self.tasks.join_next() => {}
                Some(event) = events.recv() => match event {
                    Event::Left { rank } => return fail(format!("rank {rank} left before all ranks had come")),
                    Event::Joined(client) => {
                        let JoinRequest { rank, size: claimed, .. } = client.request;
                        let is_taken = self.by_rank.insert(rank, client).is_some();
                        if is_taken || !(1..size).contains(&rank) || claimed != size {
                            return fail(format!(
                                "a process came as rank {rank} of {claimed}, which is not a free one of {size}"
                            ));
                        }
                    }
                },
                _ = reminders.tick() => {
                    let absent = self.absent(size);
                    me.warn_of_absent(&absent);
                    for client in self.by_rank.values() {
                        let _ = client.responses.send(Response::Waiting { absent: absent.clone() });
                    }
                }
                () = tokio::time::sleep_until(started + start_timeout) => {
                    return fail(format!(
                        "{} did not call hvd.init() within {} s (HOROVOD_START_TIMEOUT), or cannot reach rank 0",
                        self.absent(size),
                        start_timeout.as_secs()
                    ));
                }
            }
        }
        Ok(())
    }

    /// Each rank's endpoint, for a rank that reaches rank 0's machine at `server_ip`.
    fn endpoints(&self, own: &JoinRequest, server_ip: IpAddr) -> Vec<Endpoint> {
        let mut machines = HashMap::new();
        let others = self.by_rank.values().map(|client| (&client.request, client.remote_ip));
        let endpoint = |(request, seen_at): (&JoinRequest, IpAddr)| {
            let if_new = (request.address.unwrap_or(seen_at), machines.len());
            let (ip, machine) = *machines.entry(request.machine.clone()).or_insert(if_new);
            Endpoint { address: SocketAddr::new(ip, request.port), machine }
        };
        [(own, server_ip)].into_iter().chain(others).map(endpoint).collect()
    }

    /// Names the ranks that have not joined.
    fn absent(&self, size: usize) -> String {
        let ranks: Vec<_> =
            (1..size).filter(|rank| !self.by_rank.contains_key(rank)).map(|rank| rank.to_string()).collect();
        match ranks.split_at_checked(MAX_NAMED_RANKS) {
            Some((named, rest @ [_, ..])) => format!("ranks {} and {} more", named.join(", "), rest.len()),
            _ if ranks.len() == 1 => format!("rank {}", ranks[0]),
            _ => format!("ranks {}", ranks.join(", ")),
        }
    }
}

/// A client may connect by several addresses at once. Only the connection that brings a request counts.
async fn serve(connection: Authenticated, events: UnboundedSender<Event>) -> io::Result<()> {
    let ip =
        |end: SockAddr| end.as_socket().map(|end| end.ip().to_canonical()).ok_or(io::ErrorKind::Unsupported);
    let remote_ip = ip(connection.socket.peer_addr()?)?;
    let local_ip = ip(connection.socket.local_addr()?)?;
    let mut stream = SignedStream::new(connection, MAX_REQUEST_BYTES)?;
    let request: JoinRequest = timeout(REQUEST_TIMEOUT, stream.receive()).await??;
    let rank = request.rank;
    let (responses, mut unsent) = unbounded_channel();
    let _ = events.send(Event::Joined(Client { request, remote_ip, local_ip, responses }));
    loop {
        tokio::select! {
            Some(response) = unsent.recv() => {
                stream.send(&response).await?;
                if !matches!(response, Response::Waiting { .. }) {
                    return Ok(());
                }
            }
            // A client sends nothing more, so this is the end of its connection.
            _ = stream.receive::<()>() => {
                let _ = events.send(Event::Left { rank });
                return Ok(());
            }
        }
    }
}
