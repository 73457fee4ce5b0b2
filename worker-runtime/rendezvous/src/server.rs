use std::hash::Hash;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::protocol::Reply;
use crate::wire::{self, GREETING_TIMEOUT, TlsError, Wire};
use crate::{Directive, Hello, Order, Report, Switchboard, WorkerId};

const LONGEST_HELLO: usize = 16 << 10;
const LONGEST_REPORT: usize = 4 << 20;
const MOST_SLOTS: usize = 256;
/// Callers that have not proved who they are. More wait in the listener's backlog.
const MOST_STRANGERS: usize = 512;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Who a caller has proved to be.
pub struct Identity<Job> {
    /// Its job.
    pub job: Job,
    /// Its worker.
    pub worker: WorkerId,
}

/// Why a caller is turned away. It will try again.
pub enum Refusal {
    /// It may not join, for this reason.
    Denied(String),
    /// Another replica hosts the job, at this address.
    Elsewhere(String),
}

/// Decides who a caller is.
pub trait Gate: Send + Sync + 'static {
    /// How the host tells its jobs apart.
    type Job: Clone + Eq + Hash + Send + Sync;

    /// Checks the token, and that it belongs to the job asked for.
    fn admit(&self, hello: Hello) -> impl Future<Output = Result<Identity<Self::Job>, Refusal>> + Send;
}

/// Connects admitted agents to a [`Switchboard`].
pub struct Server<G: Gate> {
    tls: TlsAcceptor,
    gate: G,
    switchboard: Arc<Switchboard<G::Job>>,
}

impl<G: Gate> Server<G> {
    /// The certificate must be for [`SERVER_NAME`](crate::SERVER_NAME).
    pub fn new(
        certificate_pem: &str,
        key_pem: &str,
        gate: G,
        switchboard: Arc<Switchboard<G::Job>>,
    ) -> Result<Self, TlsError> {
        Ok(Self { tls: wire::acceptor(certificate_pem, key_pem)?, gate, switchboard })
    }

    /// Serves until it is dropped.
    pub async fn serve(self, listener: TcpListener) {
        let server = Arc::new(self);
        let strangers = Arc::new(Semaphore::new(MOST_STRANGERS));
        let mut calls = tokio::task::JoinSet::new();
        while let Ok(permit) = strangers.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((stream, address)) => {
                    let server = server.clone();
                    calls.spawn(async move {
                        if let Err(error) = server.talk(stream, permit).await {
                            tracing::debug!(%address, %error, "a rendezvous connection ended");
                        }
                    });
                }
                Err(error) => {
                    tracing::warn!(%error, "the rendezvous cannot accept a connection");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
            while calls.try_join_next().is_some() {}
        }
    }

    async fn talk(&self, stream: TcpStream, stranger: OwnedSemaphorePermit) -> io::Result<()> {
        let (mut wire, Identity { job, worker }) =
            tokio::time::timeout(GREETING_TIMEOUT, self.greet(stream)).await??;
        drop(stranger);
        wire.allow(LONGEST_REPORT);
        let (line, mut announcements) = self.switchboard.plug_in(job, worker.clone());
        announcements.mark_changed();
        let mut told = None;
        loop {
            tokio::select! {
                report = wire.receive::<Report>() => {
                    let report = report?;
                    if !(1..=MOST_SLOTS).contains(&report.host.ports.len()) || !line.report(report) {
                        return Ok(());
                    }
                }
                announced = announcements.changed() => {
                    if announced.is_err() {
                        // An agent that holds SIGTERM back from its processes must stop doing so.
                        let elastic = announcements.borrow().as_ref().is_some_and(|last| last.0.is_elastic());
                        if elastic {
                            wire.send(&Directive { revision: u64::MAX, order: Order::Abandon }).await?;
                        }
                        return Ok(());
                    }
                    let Some(announcement) = announcements.borrow_and_update().clone() else { continue };
                    let (ledger, key) = &*announcement;
                    let gist = Some(ledger.gist(&worker));
                    if told != gist {
                        told = gist;
                        wire.send(&ledger.directive(&worker, key)).await?;
                    }
                }
            }
        }
    }

    async fn greet(&self, stream: TcpStream) -> io::Result<(Wire<TlsStream<TcpStream>>, Identity<G::Job>)> {
        wire::keep_alive(&stream)?;
        let mut wire = Wire::new(self.tls.accept(stream).await?, LONGEST_HELLO);
        let hello = wire.receive().await?;
        let refusal = match self.gate.admit(hello).await {
            Ok(identity) => return wire.send(&Reply::Admitted).await.map(|()| (wire, identity)),
            Err(Refusal::Denied(reason)) => Reply::Refused { reason },
            Err(Refusal::Elsewhere(address)) => Reply::Redirect { address },
        };
        wire.send(&refusal).await?;
        Err(io::ErrorKind::PermissionDenied.into())
    }
}
