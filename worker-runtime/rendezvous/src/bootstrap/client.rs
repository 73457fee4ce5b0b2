//! The side of every rank but rank 0.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use roundel_net::handshake::{Authenticated, ConnectError, Connector, Key, SignedStream};
use tokio::task::JoinSet;

use super::participant::{Bootstrapped, Participant};
use super::protocol::{BootstrapAddress, Response, SERVER_ID};

const MAX_RESPONSE_BYTES: usize = 16 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// The head start of each address over the next, so that ranks agree on a network if several work.
const HEAD_START: Duration = Duration::from_millis(100);

/// Joins rank 0's bootstrap, and waits for all other ranks. [`io::ErrorKind::NotConnected`] means that
/// rank 0 was not found, and may yet start.
pub fn connect(me: Participant, server: &BootstrapAddress) -> io::Result<Bootstrapped> {
    let (listener, request) = me.listen(me.bind_address()?)?;
    me.block_on(async {
        let mut stream = SignedStream::new(find_server(server, me.rank).await?, MAX_RESPONSE_BYTES)?;
        let lost = |error| io::Error::other(format!("rank 0 left before all ranks had come ({error})"));
        stream.send(&request).await.map_err(lost)?;
        loop {
            match stream.receive().await.map_err(lost)? {
                Response::Waiting { absent } => me.warn_of_absent(&absent),
                Response::Failed(problem) => return Err(io::Error::other(problem)),
                Response::Complete { endpoints, salt } => {
                    let assignment = me.assignment(&endpoints, &server.secret, &salt);
                    return Ok(Bootstrapped { listener, assignment });
                }
            }
        }
    })
}

/// Tries all of the server's addresses and ports, and takes the first that authenticates.
async fn find_server(server: &BootstrapAddress, rank: usize) -> io::Result<Authenticated> {
    let mut attempts = JoinSet::new();
    let mut problems = Vec::new();
    let mut delay = Duration::ZERO;
    for host in &server.hosts {
        let addresses = match tokio::net::lookup_host((host.as_str(), 0)).await {
            Ok(addresses) => addresses,
            Err(error) => {
                problems.push(format!("{host}: {error}"));
                continue;
            }
        };
        for address in addresses {
            for &port in &server.ports {
                let address = SocketAddr::new(address.ip(), port);
                let attempt = connect_after(delay, address, server.key(), rank);
                attempts.spawn(async move { attempt.await.map_err(|error| format!("{address}: {error}")) });
            }
            delay += HEAD_START;
        }
    }
    while let Some(outcome) = attempts.join_next().await {
        match outcome? {
            Ok(connection) => return Ok(connection),
            Err(problem) => problems.push(problem),
        }
    }
    Err(io::Error::new(io::ErrorKind::NotConnected, problems.join("; ")))
}

async fn connect_after(
    delay: Duration,
    address: SocketAddr,
    key: Key,
    rank: usize,
) -> Result<Authenticated, ConnectError> {
    tokio::time::sleep(delay).await;
    let handshake = Connector::start(&address.into(), &key, rank as u64, SERVER_ID)?.finish();
    tokio::time::timeout(CONNECT_TIMEOUT, handshake)
        .await
        .map_err(|_| io::Error::from(io::ErrorKind::TimedOut))?
}
