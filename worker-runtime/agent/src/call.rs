//! Carries the function of `horovod.run` to a process, and its result back. Both go over the
//! process's standard input, so hosts need no shared files and no further port.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use tracing::error;

use crate::output::{OutputSink, StreamId};

/// Returns the socket that is to be the process's standard input. The process waits for our end to close
/// before it exits, so by then its result has been kept.
pub(crate) fn deliver(
    call: Arc<[u8]>,
    output: Arc<dyn OutputSink>,
    stream_id: StreamId,
) -> io::Result<OwnedFd> {
    let (mut ours, theirs) = UnixStream::pair()?;
    std::thread::Builder::new().name("roundel-call".into()).spawn(move || {
        // If the process fails before it has a result, its exit says why.
        if let Ok(result) = exchange(&mut ours, &call)
            && let Err(error) = output.open(stream_id).and_then(|mut writer| writer.write_all(&result))
        {
            error!("cannot keep the result of rank {}: {error}", stream_id.rank);
        }
    })?;
    Ok(theirs.into())
}

/// Each direction has a length of 8 little-endian bytes and then a pickle, as `horovod.runner._call` expects.
fn exchange(stream: &mut UnixStream, call: &[u8]) -> io::Result<Vec<u8>> {
    stream.write_all(&(call.len() as u64).to_le_bytes())?;
    stream.write_all(call)?;
    let mut length = [0; 8];
    stream.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    let mut result = Vec::new();
    let is_whole = stream.take(length).read_to_end(&mut result)? as u64 == length;
    if is_whole { Ok(result) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}
