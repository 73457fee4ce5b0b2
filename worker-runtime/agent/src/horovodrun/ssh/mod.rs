//! A worker on another host. All that passes between it and the launcher goes through ssh's standard
//! streams, so nothing of the user's is on a command line, and the launcher opens no port.
//!
//! A message is a line of JSON. Some are followed by as many bytes as they say.

pub(super) mod launcher;
pub(crate) mod worker;

use std::ffi::OsString;
use std::io::{self, BufRead, Read};

use roundel_membership::{Directive, Report};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::output::Source;
use crate::program::Variables;

/// The worker's first line, with its version. A login shell may print anything before it.
const GREETING: &str = "roundel-agent remote ";
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The launcher's first message. The function of `horovod.run` follows.
#[derive(Serialize, Deserialize)]
struct Briefing {
    command: Vec<OsString>,
    environment: Variables,
    folder: OsString,
    host: String,
    slots: u16,
    interfaces: Option<String>,
    call_bytes: Option<usize>,
}

#[derive(Serialize, Deserialize)]
enum Down {
    Directive(Directive),
    Terminate,
    Interrupt,
}

#[derive(Serialize, Deserialize)]
enum Up {
    Report(Report),
    /// So many bytes follow.
    Output(Source, usize),
    /// Makes sshd notice when the launcher's machine is gone.
    Heartbeat,
}

fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    Ok((serde_json::to_string(message)? + "\n").into())
}

fn receive<Message: DeserializeOwned>(input: &mut impl BufRead) -> io::Result<Message> {
    let mut line = String::new();
    input.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

fn receive_bytes(input: &mut impl Read, count: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; count];
    input.read_exact(&mut bytes).map(|()| bytes)
}
