//! Points NCCL and PyTorch's Gloo at the network on which the worker's peers reach it. Left alone, NCCL
//! takes the first interface that it likes and Gloo goes by the hostname, and either may lead nowhere.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use roundel_net::network;

use crate::program::Program;

const NCCL_VARIABLE: &str = "NCCL_SOCKET_IFNAME";
const GLOO_VARIABLE: &str = "GLOO_SOCKET_IFNAME";

/// Names the interface that has `address`, for each library for which the user has not chosen one.
pub(crate) fn set_defaults(program: &mut Program, address: IpAddr) {
    let Some((name, _)) = network::addresses().into_iter().find(|(_, own)| *own == address) else { return };
    if !is_chosen_for_nccl(program) {
        // Without the equals sign, NCCL would take the name for a prefix.
        program.set(NCCL_VARIABLE, format!("={name}"));
    }
    if program.variable(GLOO_VARIABLE).is_none() {
        program.set(GLOO_VARIABLE, name);
    }
}

fn is_chosen_for_nccl(program: &Program) -> bool {
    let files = [
        program.variable("NCCL_CONF_FILE").map(PathBuf::from),
        program.variable("HOME").map(|home| Path::new(&home).join(".nccl.conf")),
        Some("/etc/nccl.conf".into()),
    ];
    let mut contents = files.into_iter().flatten().filter_map(|file| std::fs::read_to_string(file).ok());
    program.variable(NCCL_VARIABLE).is_some()
        || contents.any(|text| text.lines().any(|line| line.trim_start().starts_with(NCCL_VARIABLE)))
}
