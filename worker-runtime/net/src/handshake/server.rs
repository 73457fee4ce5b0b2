//! The handshake's accepting end.

use std::io;

use socket2::Socket;

use super::messages::{Authenticated, Key, RESPONSE_BYTES, Transcript};
use crate::socket;

/// Authenticates the client on a non-blocking socket, as the server `id`. It reads nothing past the
/// handshake, and has no timeout of its own: that is the [listener](crate::listener)'s.
pub async fn accept(socket: Socket, key: Key, id: u64) -> io::Result<Authenticated> {
    if !socket.local_addr()?.is_unix() {
        socket.set_tcp_nodelay(true)?;
    }
    let mut transcript = Transcript::new(&key, id);
    socket::send_with_file(&socket, &transcript.challenge()?, None)?;

    let socket = socket::register(socket)?;
    let mut response = [0; RESPONSE_BYTES];
    let mut received = 0;
    while received < RESPONSE_BYTES {
        let mut readiness = socket.readable().await?;
        match socket::receive(&socket, &mut response[received..])? {
            0 => readiness.clear_ready(),
            count => received += count,
        }
    }
    let client = transcript.check_response(&response).ok_or(io::ErrorKind::PermissionDenied)?;
    socket::send_with_file(&socket, &transcript.confirmation(), None)?;
    Ok(transcript.finish_as_server(socket.into_inner(), client))
}
