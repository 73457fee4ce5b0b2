//! What every rank does in a bootstrap, whether it is the server or a client.

use std::io;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::time::Duration;

use roundel_config::Environment;
use roundel_membership::{Host, Membership, MembershipId, MembershipKey, RankAssignment};
use roundel_net::network;

use super::protocol::{Endpoint, JoinRequest};

const INTERRUPT_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// One of the ranks in a bootstrap.
#[derive(Clone, Copy)]
pub struct Participant {
    /// Its rank.
    pub rank: usize,
    /// How many ranks there are.
    pub size: usize,
    /// The launcher says that all are on this machine, so none listens beyond loopback.
    pub one_machine: bool,
    /// Asked every 100 ms whether to give up.
    pub interrupted: Option<fn() -> bool>,
}

/// What a bootstrap gives each rank.
pub struct Bootstrapped {
    /// Where it accepts its peers.
    pub listener: TcpListener,
    /// Who they are.
    pub assignment: RankAssignment,
}

impl Participant {
    /// The one address to listen on. `None` stands for all.
    pub(super) fn bind_address(&self) -> io::Result<Option<IpAddr>> {
        if self.one_machine {
            return Ok(Some(Ipv4Addr::LOCALHOST.into()));
        }
        let interfaces = Environment::of_process().text(network::INTERFACE_VARIABLE);
        interfaces.map(|names| network::address_of(&names)).transpose()
    }

    /// Opens the listener for this rank's peers, and describes it.
    pub(super) fn listen(&self, address: Option<IpAddr>) -> io::Result<(TcpListener, JoinRequest)> {
        network::allow_many_connections();
        let listener = network::listen(address, 0)?;
        let port = listener.local_addr()?.port();
        Ok((listener, JoinRequest { rank: self.rank, size: self.size, machine: machine_id(), port, address }))
    }

    /// Runs `work` until it ends or the process is interrupted.
    pub(super) fn block_on<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let interruption = async {
            while !self.interrupted.is_some_and(|interrupted| interrupted()) {
                tokio::time::sleep(INTERRUPT_CHECK_INTERVAL).await;
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(async {
            tokio::select! {
                outcome = work => outcome,
                () = interruption => Err(io::ErrorKind::Interrupted.into()),
            }
        });
        // A DNS look-up may still be blocking one of the runtime's threads.
        runtime.shutdown_background();
        outcome
    }

    pub(super) fn warn_of_absent(&self, absent: &str) {
        tracing::warn!("rank {} is still waiting for {absent} to call hvd.init().", self.rank);
    }

    /// A membership lists its ranks machine by machine. The assignment's order restores the launcher's ranks.
    pub(super) fn assignment(&self, endpoints: &[Endpoint], secret: &str, salt: &str) -> RankAssignment {
        let mut hosts: Vec<Host> = Vec::new();
        let mut slots = Vec::new();
        for &Endpoint { address, machine } in endpoints {
            if machine == hosts.len() {
                hosts.push(Host { address: address.ip(), ports: Vec::new() });
            }
            slots.push((machine, hosts[machine].ports.len()));
            hosts[machine].ports.push(address.port());
        }
        let first_rank = |machine| hosts[..machine].iter().map(|host| host.ports.len()).sum::<usize>();
        let order = slots.iter().map(|&(machine, slot)| first_rank(machine) + slot).collect();
        let (position, slot) = slots[self.rank];
        let membership_id = MembershipId(1);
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

/// Equal for processes that can share memory. Containers may share a host name, and not a network.
fn machine_id() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let network = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    format!("{:?} {boot} {network:?}", rustix::system::uname().nodename())
}
