//! How `kubectl horovod checkpoint` reaches a training process from within its pod.
//!
//! To connect is to ask. The process answers with the step that it has reached.

use std::io::{self, BufReader, ErrorKind, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use roundel_net::{framing, socket};
use socket2::{Domain, SockAddr, Socket, Type};

const MAX_ANSWER_BYTES: usize = 64;
/// A process answers at once, unless it is frozen.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);

/// `port` is where the process accepts its peers, which no other process of its network has.
fn address(port: u16) -> io::Result<SockAddr> {
    socket::unix_address(&format!("roundel-checkpoint-{port}"))
}

/// The process's end.
#[derive(Debug)]
pub struct Listener(UnixListener);

impl Listener {
    /// Opens the socket of the process that has this port.
    pub fn open(port: u16) -> io::Result<Self> {
        Ok(Self(socket::listen_unix(&address(port)?)?.into()))
    }

    /// Never returns. Calls `save` for each request of this process's own user, and answers with its result.
    pub fn serve(&self, save: impl Fn() -> u64) {
        for mut stream in self.0.incoming().flatten().filter(is_own_user) {
            // The save goes on if its caller has gone.
            let _ = framing::encode(&save()).and_then(|answer| stream.write_all(&answer));
        }
    }
}

/// An abstract socket has no permissions. Other systems have a file in the user's own folder.
fn is_own_user(stream: &UnixStream) -> bool {
    #[cfg(target_os = "linux")]
    return rustix::net::sockopt::socket_peercred(stream)
        .is_ok_and(|peer| peer.uid == rustix::process::geteuid());
    #[cfg(not(target_os = "linux"))]
    stream.peer_addr().is_ok()
}

/// Has the process with this port save its next commit, and returns the step that it has reached.
pub fn send(port: u16) -> io::Result<u64> {
    let stream = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    stream.connect(&address(port)?).map_err(|error| match error.kind() {
        ErrorKind::ConnectionRefused | ErrorKind::NotFound => {
            io::Error::other("rank 0 keeps no checkpoints, since its script has not entered hvd.elastic.run")
        }
        _ => error,
    })?;
    stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    framing::read(BufReader::new(UnixStream::from(stream)), MAX_ANSWER_BYTES)
        .map_err(|error| io::Error::other(format!("rank 0 has not answered: {error}")))
}
