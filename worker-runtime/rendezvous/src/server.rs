use std::collections::HashMap;
use std::hash::Hash;
use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::hello::Reply;
use crate::registry::Line;
use crate::strangers::Strangers;
use crate::wire::{self, GREETING_TIMEOUT, Received, Reserve, TlsError};
use crate::{ConnectionRegistry, Hello, Throttle};
use roundel_membership::{Directive, Order, Report, WorkerId};

/// Callers that have not proved who they are. More wait in the listener's backlog.
const MOST_STRANGERS: usize = 256;
const HELLO_WITHIN: Duration = Duration::from_secs(3);
/// A longer message draws on its tenant's reserve, which a stranger has none of.
const OWN_BYTES: usize = 32 << 10;
const LONGEST_REPORT: usize = 4 << 20;
const TENANT_RESERVE: usize = 32 << 20;
/// An agent is heard 20 times or for 1 MB a second, after a burst of two seconds' worth.
const COST_OF_REPORT: Duration = Duration::from_millis(50);
const COST_OF_BYTE: Duration = Duration::from_micros(1);
const BURST: Duration = Duration::from_secs(2);
/// What may wait in memory for an agent that is slow to read.
const UNSENT_BYTES: usize = 16 << 10;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

type Wire = wire::Wire<tokio_rustls::server::TlsStream<TcpStream>>;

/// Who a caller has proved to be.
pub struct Identity<Job> {
    /// Its job.
    pub job: Job,
    /// Its worker.
    pub worker: WorkerId,
    /// The agents of one tenant share a limit on memory.
    pub tenant: String,
}

/// Why a caller is turned away. It will try again.
pub enum Refusal {
    /// It may not join, for this reason.
    Denied(String),
    /// Another replica hosts the job, at this address.
    Elsewhere(String),
}

/// Decides who a caller is.
pub trait Authenticator: Send + Sync + 'static {
    /// How the host tells its jobs apart.
    type Job: Clone + Eq + Hash + Send + Sync;

    /// Checks the token, and that it belongs to the job asked for.
    fn admit(&self, hello: Hello) -> impl Future<Output = Result<Identity<Self::Job>, Refusal>> + Send;

    /// Hears of each connection that is dropped for being over a limit.
    fn on_shed(&self);
}

/// Connects admitted agents to a [`ConnectionRegistry`].
pub struct Server<G: Authenticator> {
    tls: TlsAcceptor,
    gate: G,
    registry: Arc<ConnectionRegistry<G::Job>>,
    reserves: Mutex<HashMap<String, Weak<Semaphore>>>,
}

impl<G: Authenticator> Server<G> {
    /// The certificate must be for [`SERVER_NAME`](crate::SERVER_NAME).
    pub fn new(
        certificate_pem: &str,
        key_pem: &str,
        gate: G,
        registry: Arc<ConnectionRegistry<G::Job>>,
    ) -> Result<Self, TlsError> {
        Ok(Self {
            tls: wire::acceptor(certificate_pem, key_pem)?,
            gate,
            registry,
            reserves: Mutex::default(),
        })
    }

    /// Serves until it is dropped.
    pub async fn serve(self, listener: TcpListener) {
        let (server, strangers) = (Arc::new(self), Strangers::default());
        let places = Arc::new(Semaphore::new(MOST_STRANGERS));
        let mut calls = tokio::task::JoinSet::new();
        while let Ok(place) = places.clone().acquire_owned().await {
            while calls.try_join_next().is_some() {}
            let (stream, address) = match listener.accept().await {
                Ok(call) => call,
                Err(error) => {
                    tracing::warn!(%error, "the rendezvous cannot accept a connection");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                    continue;
                }
            };
            let Some(visit) = strangers.let_in(address.ip()) else {
                server.gate.on_shed();
                continue;
            };
            let server = server.clone();
            calls.spawn(async move {
                let call = async {
                    // Boxed, so that a connection does not keep the room that its greeting took.
                    let (wire, identity) =
                        Box::pin(timeout(GREETING_TIMEOUT, server.greet(stream))).await??;
                    visit.admit();
                    drop(place);
                    converse(wire, server.registry.plug_in(identity.job, identity.worker)).await
                };
                if let Err(error) = call.await {
                    if error.kind() == io::ErrorKind::QuotaExceeded {
                        server.gate.on_shed();
                    }
                    tracing::debug!(%address, %error, "a rendezvous connection ended");
                }
            });
        }
    }

    async fn greet(&self, stream: TcpStream) -> io::Result<(Box<Wire>, Identity<G::Job>)> {
        wire::keep_alive(&stream)?;
        let opening = timeout(HELLO_WITHIN, async {
            let stream = self.tls.accept_with(stream, |tls| tls.set_buffer_limit(Some(UNSENT_BYTES))).await?;
            let mut wire = Box::new(Wire::new(stream, OWN_BYTES));
            io::Result::Ok((wire.receive().await?.message, wire))
        });
        let (hello, mut wire) =
            opening.await.map_err(|late| io::Error::new(io::ErrorKind::QuotaExceeded, late))??;
        let refusal = match self.gate.admit(hello).await {
            Ok(identity) => {
                wire.draw_on(Reserve {
                    bytes: self.reserve_of(&identity.tenant),
                    longest_line: LONGEST_REPORT,
                });
                return wire.send(&Reply::Admitted).await.map(|()| (wire, identity));
            }
            Err(Refusal::Denied(reason)) => Reply::Refused { reason },
            Err(Refusal::Elsewhere(address)) => Reply::Redirect { address },
        };
        wire.send(&refusal).await?;
        Err(io::ErrorKind::PermissionDenied.into())
    }

    fn reserve_of(&self, tenant: &str) -> Arc<Semaphore> {
        let mut reserves = self.reserves.lock();
        reserves.get(tenant).and_then(Weak::upgrade).unwrap_or_else(|| {
            let reserve = Arc::new(Semaphore::new(TENANT_RESERVE));
            reserves.retain(|_, other| other.strong_count() > 0);
            reserves.insert(tenant.into(), Arc::downgrade(&reserve));
            reserve
        })
    }
}

async fn converse<Job: Clone + Eq + Hash>(mut wire: Box<Wire>, mut line: Line<'_, Job>) -> io::Result<()> {
    line.announcements.mark_changed();
    let (mut told, mut throttle) = (None, Throttle::default());
    loop {
        let next_report = async {
            let wait = throttle.wait(BURST, Instant::now());
            if !wait.is_zero() {
                tokio::time::sleep(wait).await;
            }
            wire.receive::<Report>().await
        };
        tokio::select! {
            biased;
            announced = line.announcements.changed() => {
                let Some(announcement) = line.announcements.borrow_and_update().clone() else {
                    if announced.is_ok() { continue } else { return Ok(()) }
                };
                if announced.is_err() {
                    // An agent must stop holding SIGTERM back, and stop waiting for an order to exit.
                    wire.send(&Directive { revision: u64::MAX, order: Order::Abandon }).await?;
                    return Ok(());
                }
                let directive_key = Some(announcement.ledger.directive_key(&line.worker));
                if told != directive_key {
                    told = directive_key;
                    let (head, shared, tail) = announcement.line(&line.worker)?;
                    timeout(GREETING_TIMEOUT, wire.send_parts(&[&head, shared, &tail])).await??;
                }
            }
            _ = line.hung_up.changed() => if line.announcements.has_changed().is_ok() {
                return Ok(());
            },
            received = next_report => {
                let Received { message: report, length, borrowed } = received?;
                if report.host.ports.is_empty() || report.processes.len() > report.host.ports.len() {
                    return Err(io::ErrorKind::InvalidData.into());
                }
                throttle.charge(COST_OF_REPORT + COST_OF_BYTE * length as u32, Instant::now());
                line.report(report, borrowed);
            }
        }
    }
}
