//! What the launcher and a remote agent say to each other. The framing is `roundel_net`'s.
//! Both ends have the same version, which the greeting proves.

use std::ffi::OsString;

use roundel_membership::supervisor::Signal;
use roundel_membership::{Directive, Report};
use serde::{Deserialize, Serialize};

use crate::output::StreamId;
use crate::program::Variables;

/// The agent's first line, followed by its version. A login shell may print anything before it.
pub(super) const GREETING: &str = "roundel-agent remote ";
pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");
/// This leaves room for the largest environment, membership or report.
pub(super) const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// The function of `horovod.run` and its results are the user's own, and may be whole models.
pub(super) const MAX_RAW_BYTES: usize = usize::MAX;

/// The launcher's first message.
#[derive(Serialize, Deserialize)]
pub(super) struct LaunchSpec {
    pub(super) command: Vec<OsString>,
    pub(super) variables: Variables,
    pub(super) working_folder: OsString,
    pub(super) hostname: String,
    pub(super) slots: u16,
    /// The network interfaces that the user has named, with commas between them.
    pub(super) interfaces: Option<String>,
    /// Whether the function of `horovod.run` follows, as raw bytes.
    pub(super) has_call: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) enum ToAgent {
    Directive(Directive),
    /// The launcher has got this signal.
    Signal(Signal),
}

#[derive(Serialize, Deserialize)]
pub(super) enum ToLauncher {
    Report(Report),
    /// Some of this stream follows, as raw bytes.
    Output(StreamId),
    /// Makes sshd notice when the launcher's machine is gone.
    KeepAlive,
}
