//! The ways in which a worker is taken away.

use std::fmt;

/// Why a worker was taken away.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Loss {
    /// It was deleted, and nothing says why.
    Deleted,
    /// It was evicted or preempted, or its node shut down. The text is the cluster's.
    Disrupted(String),
    /// Its node got this taint, and is about to go.
    Notice(String),
    /// Its node would not start it. The text is the node's.
    Refused(String),
    /// Its agent got SIGTERM, and nothing says why.
    Signalled,
    /// It no longer answers its peers or the rendezvous.
    Silent,
    /// Its node no longer knows how it ended.
    Vanished,
}

/// Completes "The worker was lost: ".
impl fmt::Display for Loss {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Deleted => formatter.write_str("it was deleted"),
            Self::Disrupted(text) => formatter.write_str(text),
            Self::Notice(taint) => write!(formatter, "its node got the taint {taint}"),
            Self::Refused(text) => write!(formatter, "its node did not start it: {text}"),
            Self::Signalled => formatter.write_str("it was told to terminate"),
            Self::Silent => formatter.write_str("it stopped answering"),
            Self::Vanished => formatter.write_str("its node lost track of it"),
        }
    }
}
