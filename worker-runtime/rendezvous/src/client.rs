//! An agent's end of its connection to the rendezvous.

use std::convert::Infallible;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use roundel_membership::{Directive, Report};
use roundel_net::framing::MessageStream;
use roundel_net::socket;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::hello::{ADMISSION_TIMEOUT, Hello, Reply, VERSION};
use crate::tls::{self, SERVER_NAME, TlsError};

type Stream = MessageStream<TlsStream<TcpStream>>;

const MAX_DIRECTIVE_BYTES: usize = 16 << 20;
const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// A dropped SYN is retried ever more slowly, so a new connection is the faster way.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// What an agent gives to whatever carries its messages: reports to read, and a place to put directives.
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
        Ok(Self { tls: tls::connector(authority_pem)?, address, job, token_file })
    }

    /// Stays connected for ever. `on_change` hears of each new error, and of each success.
    pub async fn run(self, mut agent: Connection, mut on_change: impl FnMut(Result<(), &str>)) -> Infallible {
        let mut backoff = MIN_BACKOFF;
        let mut last_error = String::new();
        loop {
            let attempt = tokio::time::timeout(ADMISSION_TIMEOUT, self.connect()).await;
            let error = match attempt.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())) {
                Ok(stream) => {
                    on_change(Ok(()));
                    backoff = MIN_BACKOFF;
                    last_error.clear();
                    let Err(error) = exchange_messages(stream, &mut agent).await;
                    error.to_string()
                }
                Err(error) => error.to_string(),
            };
            if error != last_error {
                on_change(Err(&error));
                last_error = error;
            }
            tokio::time::sleep(backoff).await;
            backoff = MAX_BACKOFF.min(backoff * 2);
        }
    }

    async fn connect(&self) -> io::Result<Stream> {
        let token = std::fs::read_to_string(&self.token_file).map_err(|error| {
            io::Error::other(format!("cannot read {}: {error}", self.token_file.display()))
        })?;
        let hello = Hello { version: VERSION, job: self.job.clone(), token };
        let mut address = self.address.clone();
        loop {
            let stream = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(&address)).await;
            let stream = stream.map_err(|_| io::ErrorKind::TimedOut)??;
            socket::keep_alive(&stream)?;
            let name = SERVER_NAME.try_into().map_err(io::Error::other)?;
            let mut stream = Stream::new(self.tls.connect(name, stream).await?, MAX_DIRECTIVE_BYTES);
            stream.send(&hello).await?;
            match stream.receive().await?.message {
                Reply::Admitted => return Ok(stream),
                Reply::Redirect { address: leader } if address == self.address => address = leader,
                Reply::Redirect { .. } => return Err(io::Error::other("no replica is the leader")),
                Reply::Refused { reason } => return Err(io::Error::other(format!("refused: {reason}"))),
            }
        }
    }
}

async fn exchange_messages(mut stream: Stream, agent: &mut Connection) -> io::Result<Infallible> {
    agent.reports.mark_changed();
    loop {
        tokio::select! {
            directive = stream.receive() => agent.direct(directive?.message),
            Ok(()) = agent.reports.changed() => {
                let report = agent.reports.borrow_and_update().clone();
                stream.send(&report).await?;
            }
        }
    }
}
