//! Points NCCL at the network on which the worker's peers reach it. Left alone, NCCL takes the first
//! interface that it likes, which in a pod with several, or on a host's network, may lead nowhere.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

const VARIABLE: &str = "NCCL_SOCKET_IFNAME";

/// `None` if the user has made a choice, in the environment or in one of NCCL's files.
pub(crate) fn interface_setting(address: IpAddr) -> Option<(&'static str, OsString)> {
    let files = [
        std::env::var_os("NCCL_CONF_FILE").map(PathBuf::from),
        std::env::var_os("HOME").map(|home| Path::new(&home).join(".nccl.conf")),
        Some("/etc/nccl.conf".into()),
    ];
    let mut settings = files.into_iter().flatten().filter_map(|file| std::fs::read_to_string(file).ok());
    if std::env::var_os(VARIABLE).is_some()
        || settings.any(|text| text.lines().any(|line| line.trim_start().starts_with(VARIABLE)))
    {
        return None;
    }
    let holder = nix::ifaddrs::getifaddrs().ok()?.find(|interface| {
        interface.address.is_some_and(|own| match address {
            IpAddr::V4(address) => own.as_sockaddr_in().is_some_and(|own| own.ip() == address),
            IpAddr::V6(address) => own.as_sockaddr_in6().is_some_and(|own| own.ip() == address),
        })
    })?;
    // Without the sign, NCCL would take the name for a prefix.
    Some((VARIABLE, format!("={}", holder.interface_name).into()))
}
