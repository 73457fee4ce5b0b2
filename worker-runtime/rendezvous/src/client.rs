use std::convert::Infallible;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::Hello;
use crate::hello::{Reply, VERSION};
use crate::wire::{self, GREETING_TIMEOUT, SERVER_NAME, TlsError, Wire};
use roundel_membership::{Directive, Report};

const LONGEST_DIRECTIVE: usize = 16 << 20;
const FIRST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(2);
/// A dropped SYN is retried ever more slowly, so a new connection is the faster way.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// The rendezvous's ends of an agent's two channels.
pub struct Connection {
    /// The agent's state.
    pub reports: watch::Receiver<Report>,
    /// The newest directive.
    pub directives: watch::Sender<Option<Directive>>,
}

impl Connection {
    /// Passes `directive` on, unless the agent has a newer one.
    pub fn direct(&self, directive: Directive) {
        self.directives.send_if_modified(|current| {
            let newer = current.as_ref().is_none_or(|current| current.revision < directive.revision);
            if newer {
                *current = Some(directive);
            }
            newer
        });
    }
}

/// An agent's connection to the rendezvous.
pub struct Client {
    tls: TlsConnector,
    address: String,
    job: String,
    token_file: PathBuf,
}

impl Client {
    /// Trusts only `authority_pem`. The token is read for each connection, since it is rotated.
    pub fn new(
        address: String,
        authority_pem: &str,
        job: String,
        token_file: PathBuf,
    ) -> Result<Self, TlsError> {
        Ok(Self { tls: wire::connector(authority_pem)?, address, job, token_file })
    }

    /// Stays connected for ever. `on_change` hears of each new error, and of each success.
    pub async fn run(
        self,
        mut uplink: Connection,
        mut on_change: impl FnMut(Result<(), &str>),
    ) -> Infallible {
        let (mut pause, mut last_error) = (FIRST_RETRY, String::new());
        loop {
            let connection = tokio::time::timeout(GREETING_TIMEOUT, self.connect()).await;
            let error = match connection.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())) {
                Ok(wire) => {
                    on_change(Ok(()));
                    (pause, last_error) = (FIRST_RETRY, String::new());
                    let Err(error) = converse(wire, &mut uplink).await;
                    error.to_string()
                }
                Err(error) => error.to_string(),
            };
            if error != last_error {
                on_change(Err(&error));
                last_error = error;
            }
            tokio::time::sleep(pause).await;
            pause = SLOWEST_RETRY.min(pause * 2);
        }
    }

    async fn connect(&self) -> io::Result<Wire<TlsStream<TcpStream>>> {
        let token = std::fs::read_to_string(&self.token_file).map_err(|error| {
            io::Error::other(format!("cannot read {}: {error}", self.token_file.display()))
        })?;
        let hello = Hello { version: VERSION, job: self.job.clone(), token };
        let mut address = self.address.clone();
        loop {
            let stream = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(&address)).await;
            let stream = stream.map_err(|_| io::ErrorKind::TimedOut)??;
            wire::keep_alive(&stream)?;
            let name = SERVER_NAME.try_into().map_err(io::Error::other)?;
            let mut wire = Wire::new(self.tls.connect(name, stream).await?, LONGEST_DIRECTIVE);
            wire.send(&hello).await?;
            match wire.receive().await?.message {
                Reply::Admitted => return Ok(wire),
                Reply::Redirect { address: leader } if address == self.address => address = leader,
                Reply::Redirect { .. } => return Err(io::Error::other("no replica is the leader")),
                Reply::Refused { reason } => return Err(io::Error::other(format!("refused: {reason}"))),
            }
        }
    }
}

async fn converse(mut wire: Wire<TlsStream<TcpStream>>, uplink: &mut Connection) -> io::Result<Infallible> {
    uplink.reports.mark_changed();
    loop {
        tokio::select! {
            directive = wire.receive() => uplink.direct(directive?.message),
            Ok(()) = uplink.reports.changed() => {
                let report = uplink.reports.borrow_and_update().clone();
                wire.send(&report).await?;
            }
        }
    }
}
