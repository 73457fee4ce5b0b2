//! The first exchange on a connection to the rendezvous.

use serde::{Deserialize, Serialize};

pub(crate) const VERSION: u32 = 1;

/// An agent's first message.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hello {
    /// The newest version of the protocol that the agent speaks.
    pub version: u32,
    /// The job that it wants to join.
    pub job: String,
    /// Proof of which worker it is.
    pub token: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Admitted,
    Refused {
        reason: String,
    },
    /// Ask the replica at this address.
    Redirect {
        address: String,
    },
}
