//! What rank 0 and the other ranks tell each other.

use std::net::{IpAddr, SocketAddr};

use roundel_net::handshake::Key;
use serde::{Deserialize, Serialize};

/// The server's id in the handshake, which is its rank.
pub(super) const SERVER_ID: u64 = 0;

/// Where rank 0 listens, and the secret that it asks for.
#[derive(Clone)]
pub struct BootstrapAddress {
    /// Names or addresses, the likeliest first.
    pub hosts: Vec<String>,
    /// It listens on one of these.
    pub ports: Vec<u16>,
    /// Known only to the job's ranks.
    pub secret: String,
}

impl BootstrapAddress {
    pub(super) fn key(&self) -> Key {
        Key::new(self.secret.as_bytes(), "bootstrap")
    }
}

/// A client's only message.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct JoinRequest {
    pub(super) rank: usize,
    pub(super) size: usize,
    /// Equal for processes that can share memory.
    pub(super) machine: String,
    /// Where it will accept its peers.
    pub(super) port: u16,
    /// The address that it listens on, unless it listens on all.
    pub(super) address: Option<IpAddr>,
}

/// Where a rank accepts its peers.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Endpoint {
    pub(super) address: SocketAddr,
    /// Machines are numbered in the order of their first ranks.
    pub(super) machine: usize,
}

/// The server's messages. All but `Waiting` end the connection.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Response {
    /// Some ranks have not joined, and the text names them.
    Waiting {
        absent: String,
    },
    Failed(String),
    /// The salt gives each bootstrap a membership key of its own.
    Complete {
        endpoints: Vec<Endpoint>,
        salt: String,
    },
}
