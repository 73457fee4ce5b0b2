//! How ranks find each other when another launcher started them, and there is no agent.
//!
//! Rank 0 opens a [`BootstrapServer`], and the launcher carries the [`BootstrapAddress`] to the others. They dial
//! all its addresses, and the connection that works shows which of each machine's addresses to use.

mod guest;
mod host;
mod seal;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::guest::connect;
pub use self::host::BootstrapServer;
use crate::network;
use roundel_membership::RankAssignment;
use roundel_membership::{Host, Membership, MembershipId, MembershipKey};

const INTERRUPT_CHECK: Duration = Duration::from_millis(100);

/// Where rank 0 waits, and what to show there.
#[derive(Clone)]
pub struct BootstrapAddress {
    /// Names or addresses, the likeliest first.
    pub hosts: Vec<String>,
    /// It listens on one of these.
    pub ports: Vec<u16>,
    /// Known only to the job's ranks.
    pub secret: String,
}

/// One of the ranks that meet.
#[derive(Clone, Copy)]
pub struct Participant {
    /// Its rank.
    pub rank: usize,
    /// How many meet.
    pub size: usize,
    /// The launcher says that all are on this machine, so none listens beyond loopback.
    pub one_machine: bool,
    /// Asked every 100 ms whether to give up.
    pub interrupted: Option<fn() -> bool>,
}

/// What a meeting gives each rank.
pub struct Bootstrapped {
    /// Where it accepts its peers.
    pub listener: TcpListener,
    /// Who they are.
    pub assignment: RankAssignment,
}

#[derive(Clone, Serialize, Deserialize)]
struct Introduction {
    rank: usize,
    size: usize,
    machine: String,
    port: u16,
    /// The address that it listens on, unless it listens on all.
    address: Option<IpAddr>,
}

#[derive(Clone, Serialize, Deserialize)]
enum News {
    Waiting(String),
    Failed(String),
    /// Each rank's address and the number of its machine. The salt makes the key this meeting's own.
    Complete {
        peers: Vec<(SocketAddr, usize)>,
        salt: String,
    },
}

impl Participant {
    fn address(&self) -> io::Result<Option<IpAddr>> {
        match std::env::var(network::INTERFACE_VARIABLE) {
            _ if self.one_machine => Ok(Some(Ipv4Addr::LOCALHOST.into())),
            Ok(names) if !names.is_empty() => network::address_of(&names).map(Some),
            _ => Ok(None),
        }
    }

    fn prepare(&self) -> io::Result<(TcpListener, Introduction)> {
        network::allow_many_connections();
        let address = self.address()?;
        let listener = network::listen(address, 0)?;
        let port = listener.local_addr()?.port();
        Ok((listener, Introduction { rank: self.rank, size: self.size, machine: machine(), port, address }))
    }

    fn block_on<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let interruption = async {
            while !self.interrupted.is_some_and(|interrupted| interrupted()) {
                tokio::time::sleep(INTERRUPT_CHECK).await;
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(async {
            tokio::select! {
                outcome = work => outcome,
                () = interruption => Err(io::ErrorKind::Interrupted.into()),
            }
        });
        // A DNS look-up may still be blocking one of its threads.
        runtime.shutdown_background();
        outcome
    }

    fn assignment(&self, peers: &[(SocketAddr, usize)], secret: &str, salt: &str) -> RankAssignment {
        let mut hosts: Vec<Host> = Vec::new();
        let mut slots = Vec::new();
        for &(address, machine) in peers {
            if machine == hosts.len() {
                hosts.push(Host { address: address.ip(), ports: Vec::new() });
            }
            slots.push((machine, hosts[machine].ports.len()));
            hosts[machine].ports.push(address.port());
        }
        let first = |machine| hosts[..machine].iter().map(|host| host.ports.len()).sum::<usize>();
        let order = slots.iter().map(|&(machine, slot)| first(machine) + slot).collect();
        let ((position, slot), membership_id) = (slots[self.rank], MembershipId(1));
        let key = MembershipKey::derive(secret.as_bytes(), salt, membership_id);
        let membership = Membership {
            membership_id,
            key,
            hosts,
            position,
            elastic: None,
            checkpointed: false,
            saved_step: None,
        };
        RankAssignment { membership, slot, session: 0, order }
    }
}

/// Equal for processes that can share memory. Containers may share a name, and not a network.
fn machine() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let network = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    format!("{:?} {boot} {network:?}", rustix::system::uname().nodename())
}

fn say(rank: usize, message: &str) {
    let _ = io::Write::write_all(&mut io::stderr(), format!("roundel: rank {rank} {message}\n").as_bytes());
}
