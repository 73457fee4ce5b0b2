//! What `kubectl horovod timeline` runs in rank 0's pod, whose image may have no other tool.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// How long rank 0 may be silent on top of the recording. It sends a trace's header at once, unless it
/// is frozen or serves another client.
const READ_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) fn print(port: u16, seconds: u32) -> io::Result<()> {
    let mut stream = UnixStream::connect(roundel_membership::timeline_socket(port)).map_err(|error| {
        io::Error::other(format!(
            "rank 0 offers no timeline: {error}. It must have called hvd.init(), and /dev/shm must be writable."
        ))
    })?;
    stream.set_read_timeout(Some(Duration::from_secs(seconds.into()) + READ_TIMEOUT))?;
    stream.write_all(&seconds.to_le_bytes())?;
    io::copy(&mut stream, &mut io::stdout().lock())
        .map_err(|error| io::Error::other(format!("rank 0 has not finished the timeline: {error}")))?;
    io::stdout().flush()
}
