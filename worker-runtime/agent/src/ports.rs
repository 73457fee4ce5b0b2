//! A worker's ports. The system chooses them all, so jobs that share a host's network never collide.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, UdpSocket};

use roundel_membership::{Host, Slot};
use roundel_net::network;
use socket2::{Socket, Type};

/// The system chooses only the first slot's TCP port, so the two ports that follow from it may be taken.
const MAX_BIND_RETRIES: u32 = 100;

pub(crate) struct Ports {
    address: IpAddr,
    /// One for each slot.
    listeners: Vec<TcpListener>,
    _reserved_master_port: Socket,
}

impl Ports {
    /// Also returns the socket for pings, which has the number of the first slot's port.
    pub(crate) fn bind(address: IpAddr, slots: u16) -> io::Result<(Self, UdpSocket)> {
        let mut retries = 0;
        loop {
            match Self::try_to_bind(address, slots) {
                Ok(bound) => return Ok(bound),
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && retries < MAX_BIND_RETRIES => {
                    retries += 1;
                }
                Err(error) => return Err(io::Error::other(format!("cannot listen on {address}: {error}"))),
            }
        }
    }

    fn try_to_bind(address: IpAddr, slots: u16) -> io::Result<(Self, UdpSocket)> {
        let first = network::listen(Some(address), 0)?;
        let ping_socket = UdpSocket::bind(first.local_addr()?)?;
        let reserved = reserve(master_port(first.local_addr()?.port()))?;
        let mut listeners = vec![first];
        for _ in 1..slots {
            listeners.push(network::listen(Some(address), 0)?);
        }
        Ok((Self { address, listeners, _reserved_master_port: reserved }, ping_socket))
    }

    pub(crate) fn listener(&self, Slot(slot): Slot) -> &TcpListener {
        &self.listeners[slot]
    }

    /// Where peers reach this worker. One that listens on all addresses gives loopback.
    pub(crate) fn host(&self) -> io::Result<Host> {
        let address = if self.address.is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { self.address };
        let ports = self.listeners.iter().map(|listener| Ok(listener.local_addr()?.port()));
        Ok(Host { address, ports: ports.collect::<io::Result<_>>()? })
    }
}

/// The port that a worker keeps free for `torch.distributed`. It follows from the first slot's port, so
/// every agent can work out rank 0's from the membership.
pub(crate) fn master_port(first_port: u16) -> u16 {
    first_port ^ 1
}

/// Binds a port without listening. The kernel then gives it to nobody by chance, but a server that asks
/// for it may still listen on it.
fn reserve(port: u16) -> io::Result<Socket> {
    let (socket, any_address) = network::on_all_addresses(Type::STREAM)?;
    socket.bind(&SocketAddr::new(any_address, port).into())?;
    // Reuse is allowed only after the bind, or two agents could reserve the same port.
    socket.set_reuse_address(true)?;
    Ok(socket)
}
