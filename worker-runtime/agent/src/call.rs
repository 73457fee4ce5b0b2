//! Carries the function of `horovod.run` to a process, and its result back. Both go over the
//! process's standard input, so hosts need no shared files and no further port.

use std::io::{self, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use roundel_net::framing;
use tracing::error;

use crate::output::{OutputSink, StreamId};

/// Returns the socket that is to be the process's standard input. The process waits for our end to close
/// before it exits, so by then its result has been kept.
pub(crate) fn deliver(
    call: Arc<[u8]>,
    output: Arc<dyn OutputSink>,
    stream_id: StreamId,
) -> io::Result<OwnedFd> {
    let (ours, theirs) = UnixStream::pair()?;
    std::thread::Builder::new().name("roundel-call".into()).spawn(move || {
        // If the process fails before it has a result, its exit says why.
        if let Ok(result) = exchange(&ours, &call)
            && let Err(error) = output.open(stream_id).and_then(|mut writer| writer.write_all(&result))
        {
            error!("cannot keep the result of rank {}: {error}", stream_id.rank);
        }
    })?;
    Ok(theirs.into())
}

/// `horovod.runner._call` is the other end. The result is the user's own, so its size has no limit.
fn exchange(stream: &UnixStream, call: &[u8]) -> io::Result<Vec<u8>> {
    framing::write_bytes(stream, call)?;
    framing::read_bytes(BufReader::new(stream), usize::MAX)
}
