//! Rank 0's side.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::seal::Sealed;
use super::{BootstrapAddress, Bootstrapped, Introduction, News, Participant, say};
use crate::wire::GREETING_TIMEOUT;
use crate::{local, network};

const LONGEST_INTRODUCTION: usize = 4 << 10;
const REMINDER: Duration = Duration::from_secs(60);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const MOST_RANKS_NAMED: usize = 10;

/// A meeting that ranks can come to.
pub struct BootstrapServer {
    me: Participant,
    door: TcpListener,
    /// What the other ranks need.
    pub address: BootstrapAddress,
}

struct Guest {
    introduction: Introduction,
    /// The two ends of its connection.
    came_from: IpAddr,
    came_to: IpAddr,
    news: UnboundedSender<News>,
}

enum Event {
    Came(Guest),
    Left(usize),
}

type Guests = BTreeMap<usize, Guest>;

impl BootstrapServer {
    /// Listens on the first of `ports` that is free. Port 0 stands for any.
    pub fn open(me: Participant, ports: &[u16], secret: String) -> io::Result<Self> {
        // Guests that go by a host name may come to any address.
        let address = me.address()?.filter(|_| me.one_machine || ports == [0]);
        let door = ports.iter().find_map(|port| network::listen(address, *port).ok());
        let door = door.ok_or_else(|| io::Error::other(format!("none of the ports {ports:?} is free")))?;
        let mut addresses: Vec<_> = network::addresses().into_iter().map(|(_, ip)| ip).collect();
        addresses.retain(|ip| address.is_none_or(|address| address == *ip));
        addresses.sort_by_key(IpAddr::is_loopback);
        let hosts = addresses.iter().map(IpAddr::to_string).collect();
        Ok(Self {
            me,
            address: BootstrapAddress { hosts, ports: vec![door.local_addr()?.port()], secret },
            door,
        })
    }

    /// Waits for all ranks, for as long as `patience`.
    pub fn run(self, patience: Duration) -> io::Result<Bootstrapped> {
        let Self { me, door, address: BootstrapAddress { secret, .. } } = self;
        let (listener, own) = me.prepare()?;
        me.block_on(async {
            let (mut guests, mut lines) = (Guests::new(), JoinSet::new());
            let outcome = gather(door, &secret, me.size, patience, &mut guests, &mut lines).await;
            let salt = local::secret()?;
            for guest in guests.values() {
                let _ = guest.news.send(match &outcome {
                    Ok(()) => {
                        News::Complete { peers: peers(&own, &guests, guest.came_to), salt: salt.clone() }
                    }
                    Err(error) => News::Failed(error.to_string()),
                });
            }
            let delivered = async {
                for guest in guests.values() {
                    guest.news.closed().await;
                }
            };
            let _ = timeout(GREETING_TIMEOUT, delivered).await;
            let peers = outcome.map(|()| peers(&own, &guests, Ipv4Addr::LOCALHOST.into()))?;
            Ok(Bootstrapped { listener, assignment: me.assignment(&peers, &secret, &salt) })
        })
    }
}

/// It closes the door, so a rank that calls `init` again cannot come to the same meeting.
async fn gather(
    door: TcpListener,
    secret: &str,
    size: usize,
    patience: Duration,
    guests: &mut Guests,
    lines: &mut JoinSet<io::Result<()>>,
) -> io::Result<()> {
    door.set_nonblocking(true)?;
    let (door, started) = (tokio::net::TcpListener::from_std(door)?, Instant::now());
    let (sender, mut events) = unbounded_channel();
    let mut reminders = tokio::time::interval_at(started + REMINDER, REMINDER);
    let fail = |problem: String| Err(io::Error::other(problem));
    while guests.len() + 1 < size {
        tokio::select! {
            call = door.accept() => match call {
                Ok((stream, _)) => _ = lines.spawn(serve(stream, secret.to_owned(), sender.clone())),
                Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
            },
            Some(_) = lines.join_next() => {}
            Some(event) = events.recv() => match event {
                Event::Left(rank) => return fail(format!("rank {rank} left before all ranks had come")),
                Event::Came(guest) => {
                    let Introduction { rank, size: theirs, .. } = guest.introduction;
                    if guests.insert(rank, guest).is_some() || !(1..size).contains(&rank) || theirs != size {
                        return fail(format!("a process came as rank {rank} of {theirs}, which is not a free one of {size}"));
                    }
                }
            },
            _ = reminders.tick() => {
                let message = format!("is still waiting for {} to call hvd.init().", absent(guests, size));
                say(0, &message);
                guests.values().for_each(|guest| _ = guest.news.send(News::Waiting(message.clone())));
            }
            () = tokio::time::sleep_until(started + patience) => {
                return fail(format!(
                    "{} did not call hvd.init() within {} s (HOROVOD_START_TIMEOUT), or cannot reach rank 0",
                    absent(guests, size),
                    patience.as_secs()
                ));
            }
        }
    }
    Ok(())
}

async fn serve(stream: TcpStream, secret: String, events: UnboundedSender<Event>) -> io::Result<()> {
    let [came_from, came_to] = [stream.peer_addr()?, stream.local_addr()?].map(|end| end.ip().to_canonical());
    let mut line = Sealed::new(stream, &secret, LONGEST_INTRODUCTION)?;
    line.send(&()).await?;
    let introduction: Introduction = timeout(GREETING_TIMEOUT, line.receive()).await??;
    let (rank, (news, mut due)) = (introduction.rank, unbounded_channel());
    let _ = events.send(Event::Came(Guest { introduction, came_from, came_to, news }));
    loop {
        tokio::select! {
            Some(news) = due.recv() => {
                line.send(&news).await?;
                if !matches!(news, News::Waiting(_)) {
                    return Ok(());
                }
            }
            _ = line.receive::<()>() => {
                let _ = events.send(Event::Left(rank));
                return Ok(());
            }
        }
    }
}

/// All ranks, for one that reaches rank 0's machine at `here`. Machines count in the order of their first ranks.
fn peers(own: &Introduction, guests: &Guests, here: IpAddr) -> Vec<(SocketAddr, usize)> {
    let mut machines = HashMap::new();
    let others = guests.values().map(|guest| (&guest.introduction, guest.came_from));
    let peer = |(rank, seen_at): (&Introduction, IpAddr)| {
        let next = (rank.address.unwrap_or(seen_at), machines.len());
        let (address, machine) = *machines.entry(rank.machine.clone()).or_insert(next);
        (SocketAddr::new(address, rank.port), machine)
    };
    [(own, here)].into_iter().chain(others).map(peer).collect()
}

fn absent(guests: &Guests, size: usize) -> String {
    let ranks: Vec<_> =
        (1..size).filter(|rank| !guests.contains_key(rank)).map(|rank| rank.to_string()).collect();
    match ranks.split_at_checked(MOST_RANKS_NAMED) {
        Some((named, rest @ [_, ..])) => format!("ranks {} and {} more", named.join(", "), rest.len()),
        _ if ranks.len() == 1 => format!("rank {}", ranks[0]),
        _ => format!("ranks {}", ranks.join(", ")),
    }
}
