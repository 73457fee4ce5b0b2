//! The side of every rank but the first.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::task::JoinSet;

use super::seal::Sealed;
use super::{BootstrapAddress, Bootstrapped, News, Participant, say};

const LONGEST_NEWS: usize = 16 << 20;
const ANSWER_WITHIN: Duration = Duration::from_secs(4);
/// The head start of each address over the next, so that ranks agree on a network if several work.
const HEAD_START: Duration = Duration::from_millis(100);

/// Goes to the meeting, and waits for all others. [`io::ErrorKind::NotConnected`] means that rank 0
/// was not found, and may yet come.
pub fn connect(me: Participant, address: &BootstrapAddress) -> io::Result<Bootstrapped> {
    let (listener, introduction) = me.prepare()?;
    me.block_on(async {
        let mut line = find(address).await?;
        let lost = |error| io::Error::other(format!("rank 0 left before all ranks had come ({error})"));
        line.send(&introduction).await.map_err(lost)?;
        loop {
            match line.receive().await.map_err(lost)? {
                News::Waiting(message) => say(me.rank, &message),
                News::Failed(problem) => return Err(io::Error::other(problem)),
                News::Complete { peers, salt } => {
                    return Ok(Bootstrapped {
                        listener,
                        assignment: me.assignment(&peers, &address.secret, &salt),
                    });
                }
            }
        }
    })
}

async fn find(server: &BootstrapAddress) -> io::Result<Sealed> {
    let (mut calls, mut problems, mut delay) = (JoinSet::new(), Vec::new(), Duration::ZERO);
    for host in &server.hosts {
        match tokio::net::lookup_host((host.as_str(), 0)).await {
            Err(error) => problems.push(format!("{host}: {error}")),
            Ok(addresses) => addresses.for_each(|address| {
                for &port in &server.ports {
                    let address = SocketAddr::new(address.ip(), port);
                    let call = call(address, server.secret.clone(), delay);
                    calls.spawn(async move { call.await.map_err(|error| format!("{address}: {error}")) });
                }
                delay += HEAD_START;
            }),
        }
    }
    while let Some(outcome) = calls.join_next().await {
        match outcome? {
            Ok(line) => return Ok(line),
            Err(problem) => problems.push(problem),
        }
    }
    Err(io::Error::new(io::ErrorKind::NotConnected, problems.join("; ")))
}

/// Rank 0 speaks first, so nothing is sent to whatever else has the port.
async fn call(address: SocketAddr, secret: String, delay: Duration) -> io::Result<Sealed> {
    tokio::time::sleep(delay).await;
    let greeting = async {
        let mut line = Sealed::new(TcpStream::connect(address).await?, &secret, LONGEST_NEWS)?;
        line.receive::<()>().await.map(|()| line)
    };
    tokio::time::timeout(ANSWER_WITHIN, greeting).await.map_err(|_| io::ErrorKind::TimedOut)?
}
