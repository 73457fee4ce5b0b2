//! This machine's addresses, and TCP sockets that listen on them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use nix::net::if_::InterfaceFlags;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};

/// Names the interface on which ranks reach each other, where the choice is not left to Roundel.
pub const INTERFACE_VARIABLE: &str = "HOROVOD_GLOO_IFACE";

/// Each address of an interface that is up, with the interface's name. IPv4 comes first.
pub fn addresses() -> Vec<(String, IpAddr)> {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let mut found: Vec<(String, IpAddr)> = interfaces
        .filter(|interface| interface.flags.contains(InterfaceFlags::IFF_UP))
        .filter_map(|interface| {
            let address = interface.address?;
            // A link-local address means nothing without the other machine's name for the link.
            let v6 = address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local());
            let ip = address.as_sockaddr_in().map(|v4| v4.ip().into()).or(v6.map(IpAddr::from))?;
            Some((interface.interface_name, ip))
        })
        .collect();
    found.sort_by_key(|(_, ip)| ip.is_ipv6());
    found
}

/// The address of the first of these interfaces, separated by commas, that this machine has.
pub fn address_of(names: &str) -> io::Result<IpAddr> {
    let own = addresses();
    let found = names.split(',').find_map(|wanted| own.iter().find(|(name, _)| name == wanted.trim()));
    found.map(|(_, ip)| *ip).ok_or_else(|| {
        let own: Vec<_> = own.iter().map(|(name, ip)| format!("{name} ({ip})")).collect();
        let problem = format!("this machine has no network interface {names:?}, only {}", own.join(", "));
        io::Error::new(io::ErrorKind::InvalidInput, problem)
    })
}

/// A socket of this type, and the address that stands for all of this machine's, in both families.
pub fn on_all_addresses(kind: Type) -> io::Result<(Socket, IpAddr)> {
    match Socket::new(Domain::IPV6, kind, None) {
        Ok(socket) => socket.set_only_v6(false).map(|()| (socket, Ipv6Addr::UNSPECIFIED.into())),
        Err(_) => Ok((Socket::new(Domain::IPV4, kind, None)?, Ipv4Addr::UNSPECIFIED.into())),
    }
}

/// Listens on `address`, or on all. Port 0 takes a free one.
pub fn listen(address: Option<IpAddr>, port: u16) -> io::Result<TcpListener> {
    let (socket, address) = match address {
        Some(address) => {
            (Socket::new(Domain::for_address((address, 0).into()), Type::STREAM, None)?, address)
        }
        None => on_all_addresses(Type::STREAM)?,
    };
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::new(address, port).into())?;
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}

/// Raises the limit on open files. Each peer takes a descriptor, and the usual soft limit is 1,024.
pub fn allow_many_connections() {
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
}
