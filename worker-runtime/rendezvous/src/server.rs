//! The operator's end of the agents' connections.

use std::collections::HashMap;
use std::hash::Hash;
use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use roundel_membership::{Directive, Order, Report, WorkerId};
use roundel_net::framing::{MemoryBudget, MessageStream, Received};
use roundel_net::listener::{Limits, Listener, Rejection, WhenFull};
use roundel_net::{Throttle, socket};
use socket2::Socket;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::hello::{ADMISSION_TIMEOUT, Hello, Reply};
use crate::registry::{ConnectionRegistry, Registration};
use crate::tls::{self, TlsError};

const LIMITS: Limits = Limits {
    max_pending: 256,
    when_full: WhenFull::Wait,
    // Agents share an address if they are on their node's network, or behind its NAT.
    max_pending_per_address: Some(16),
    timeout: ADMISSION_TIMEOUT,
};
/// For the TLS handshake and the [`Hello`], which unlike admission wait for nobody but the client.
const HELLO_TIMEOUT: Duration = Duration::from_secs(3);
const SEND_TIMEOUT: Duration = Duration::from_secs(10);
/// A longer message draws on its tenant's budget, so a client must be admitted before it sends one.
const MAX_UNBUDGETED_BYTES: usize = 32 << 10;
const MAX_REPORT_BYTES: usize = 4 << 20;
const MAX_TENANT_BYTES: usize = 32 << 20;
/// An agent may send 20 reports or 1 MB a second, after a burst of two seconds' worth.
const REPORT_COST: Duration = Duration::from_millis(50);
const BYTE_COST: Duration = Duration::from_micros(1);
const REPORT_BURST: Duration = Duration::from_secs(2);
/// What may wait in memory for an agent that is slow to read.
const MAX_UNSENT_BYTES: usize = 16 << 10;

/// Boxed, since it is large and moves from task to task.
type Stream = Box<MessageStream<tokio_rustls::server::TlsStream<TcpStream>>>;

/// Who a client has proved to be.
pub struct Identity<Job> {
    /// Its job.
    pub job: Job,
    /// Its worker.
    pub worker: WorkerId,
    /// The agents of one tenant share a limit on memory.
    pub tenant: String,
}

/// Why a client is not admitted. It will try again.
pub enum Refusal {
    /// It may not join, for this reason.
    Denied(String),
    /// Another replica serves the job, at this address.
    Elsewhere(String),
}

/// Decides who a client is.
pub trait Authenticator: Send + Sync + 'static {
    /// What tells the server's jobs apart.
    type Job: Clone + Eq + Hash + Send + Sync;

    /// Checks the token, and that it belongs to the job asked for.
    fn admit(&self, hello: Hello) -> impl Future<Output = Result<Identity<Self::Job>, Refusal>> + Send;

    /// Called for each connection that is dropped for being over a limit.
    fn on_shed(&self);
}

/// Connects admitted agents to a [`ConnectionRegistry`].
pub struct Server<A: Authenticator> {
    tls: TlsAcceptor,
    authenticator: A,
    registry: Arc<ConnectionRegistry<A::Job>>,
    /// The free bytes of each tenant that has a connection or a stored report.
    budgets: Mutex<HashMap<String, Weak<Semaphore>>>,
}

impl<A: Authenticator> Server<A> {
    /// The certificate must be for [`SERVER_NAME`](crate::SERVER_NAME).
    pub fn new(
        certificate_pem: &str,
        key_pem: &str,
        authenticator: A,
        registry: Arc<ConnectionRegistry<A::Job>>,
    ) -> Result<Self, TlsError> {
        let tls = tls::acceptor(certificate_pem, key_pem)?;
        Ok(Self { tls, authenticator, registry, budgets: Mutex::default() })
    }

    /// Serves until it is dropped. It returns only if it cannot use `listener` at all, and logs why.
    pub async fn serve(self, listener: TcpListener) {
        let server = Arc::new(self);
        let admit = |socket| server.clone().admit(socket);
        let mut listener = match listener.into_std().and_then(|socket| Listener::new(socket, LIMITS, admit)) {
            Ok(listener) => listener,
            Err(error) => return tracing::error!(%error, "the rendezvous cannot listen"),
        };
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                Some(_) = connections.join_next() => {}
                accepted = listener.accept() => match accepted {
                    Ok((stream, identity)) => _ = connections.spawn(server.clone().serve_agent(stream, identity)),
                    Err(Rejection::OverLimit) => server.authenticator.on_shed(),
                    Err(Rejection::Unauthenticated) => {}
                },
            }
        }
    }

    async fn admit(self: Arc<Self>, socket: Socket) -> io::Result<(Stream, Identity<A::Job>)> {
        socket::keep_alive(&socket)?;
        let stream = TcpStream::from_std(socket.into())?;
        let hello = timeout(HELLO_TIMEOUT, async {
            let stream =
                self.tls.accept_with(stream, |tls| tls.set_buffer_limit(Some(MAX_UNSENT_BYTES))).await?;
            let mut stream = Box::new(MessageStream::new(stream, MAX_UNBUDGETED_BYTES));
            io::Result::Ok((stream.receive().await?.message, stream))
        });
        let (hello, mut stream) =
            hello.await.map_err(|late| io::Error::new(io::ErrorKind::QuotaExceeded, late))??;
        let refusal = match self.authenticator.admit(hello).await {
            Ok(identity) => {
                let bytes = self.budget_of(&identity.tenant);
                stream.set_budget(MemoryBudget { bytes, max_message_bytes: MAX_REPORT_BYTES });
                stream.send(&Reply::Admitted).await?;
                return Ok((stream, identity));
            }
            Err(Refusal::Denied(reason)) => Reply::Refused { reason },
            Err(Refusal::Elsewhere(address)) => Reply::Redirect { address },
        };
        stream.send(&refusal).await?;
        Err(io::ErrorKind::PermissionDenied.into())
    }

    fn budget_of(&self, tenant: &str) -> Arc<Semaphore> {
        let mut budgets = self.budgets.lock();
        budgets.get(tenant).and_then(Weak::upgrade).unwrap_or_else(|| {
            let budget = Arc::new(Semaphore::new(MAX_TENANT_BYTES));
            budgets.retain(|_, other| other.strong_count() > 0);
            budgets.insert(tenant.into(), Arc::downgrade(&budget));
            budget
        })
    }

    async fn serve_agent(self: Arc<Self>, stream: Stream, identity: Identity<A::Job>) {
        let registration = self.registry.register(identity.job, identity.worker.clone());
        if let Err(error) = exchange_messages(stream, registration).await {
            if error.kind() == io::ErrorKind::QuotaExceeded {
                self.authenticator.on_shed();
            }
            tracing::debug!(worker = identity.worker.0, %error, "a rendezvous connection ended");
        }
    }
}

/// Passes the agent's reports to the registry, and sends it its directive whenever that changes.
async fn exchange_messages<Job: Clone + Eq + Hash>(
    mut stream: Stream,
    mut registration: Registration<'_, Job>,
) -> io::Result<()> {
    registration.announcements.mark_changed();
    let mut last_sent = None;
    let mut throttle = Throttle::default();
    loop {
        let next_report = async {
            let wait = throttle.wait(REPORT_BURST, Instant::now());
            if !wait.is_zero() {
                tokio::time::sleep(wait).await;
            }
            stream.receive::<Report>().await
        };
        tokio::select! {
            biased;
            changed = registration.announcements.changed() => {
                let job_is_gone = changed.is_err();
                let Some(announcement) = registration.announcements.borrow_and_update().clone() else {
                    if job_is_gone { return Ok(()) } else { continue }
                };
                if job_is_gone {
                    // The agent must stop holding SIGTERM back, and stop waiting for an order to exit.
                    return stream.send(&Directive { revision: u64::MAX, order: Order::Abandon }).await;
                }
                let directive_key = Some(announcement.state.directive_key(&registration.worker));
                if last_sent != directive_key {
                    last_sent = directive_key;
                    let (head, shared, tail) = announcement.line(&registration.worker)?;
                    let parts = [head.as_bytes(), shared.as_bytes(), tail.as_bytes()];
                    timeout(SEND_TIMEOUT, stream.send_encoded(&parts)).await??;
                }
            }
            // If the whole job is gone, the branch above has a last directive to send.
            _ = registration.closed.changed() => if registration.announcements.has_changed().is_ok() {
                return Ok(());
            },
            received = next_report => {
                let Received { message: report, length, permit } = received?;
                if report.host.ports.is_empty() || report.processes.len() > report.host.ports.len() {
                    return Err(io::ErrorKind::InvalidData.into());
                }
                throttle.charge(REPORT_COST + BYTE_COST * length as u32, Instant::now());
                registration.report(report, permit);
            }
        }
    }
}
