//! The process's side of its connection to the agent that started it. A thread listens there, so a
//! lost member ends a wait in the engine without the help of the script.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use roundel_collectives::{AbortSignal, ConnectProblem};
use roundel_membership::{AgentEvent, ProcessEvent, RankAssignment};
use roundel_membership::{Host, Membership, MembershipId, MembershipKey, Role};
use roundel_rendezvous::bootstrap::Bootstrapped;
use roundel_rendezvous::local::{self, Channel, Inbox, TOKEN_VARIABLE};

use roundel_engine::{Error, Result};

const INTERRUPT_CHECK: Duration = Duration::from_millis(100);
const PULSE: Duration = Duration::from_secs(1);
const LEFT: &str = "this rank has left its launcher";

/// How a process comes by its rank.
pub enum RankSource {
    /// From its agent, or as rank 0 of 1 if it has none. Only the ranks named take part, in that
    /// order, or all if none are. They must be distinct ranks of the job, with this one among them.
    Agent(Vec<usize>),
    /// From a meeting, under another launcher.
    Bootstrap(Bootstrapped),
}

/// What a process should do about checkpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CheckpointRole {
    /// Nothing. It is not rank 0.
    None,
    /// Save as often as the job asks.
    AtIntervals,
    /// Save every commit that it can, because the state is in danger.
    AtOnce,
}

/// The engine that the newest news applies to.
struct Watched {
    membership_id: MembershipId,
    abort_signal: Arc<AbortSignal>,
    connected: bool,
}

struct News {
    assignment: Arc<RankAssignment>,
    /// Whether the seat is rank 0's.
    is_first: bool,
    finishing: bool,
    doomed: bool,
    dismissed: bool,
    closed: bool,
    watched: Option<Watched>,
}

impl News {
    fn sound_alarm(&self) {
        let Some(Watched { membership_id, abort_signal, connected }) = &self.watched else { return };
        let membership = &self.assignment.membership;
        if self.closed {
            abort_signal.raise(LEFT);
        } else if membership.elastic.is_some_and(|terms| *membership_id < terms.min_valid_id) {
            abort_signal.raise("the job has lost a worker");
        } else if !connected && (*membership_id < membership.membership_id || self.dismissed) {
            // The others may have skipped this epoch.
            abort_signal.raise("the membership has changed again");
        } else if self.finishing {
            abort_signal.note_departure("it has not connected, and a rank has already exited");
        }
    }
}

pub(crate) struct Agent {
    /// There is none if no agent started the process.
    channel: Option<Channel>,
    pub(crate) listener: TcpListener,
    news: Mutex<News>,
    arrived: Condvar,
}

impl Agent {
    pub(crate) fn find(entry: RankSource) -> Result<Arc<Self>> {
        match (entry, std::env::var(TOKEN_VARIABLE)) {
            (RankSource::Bootstrap(Bootstrapped { listener, assignment }), _) => {
                Ok(Self::new(None, listener, assignment))
            }
            (RankSource::Agent(ranks), Ok(ticket)) => Self::join(&ticket, ranks)
                .map_err(|error| Error::ShutDown(format!("the launcher gave this process no rank: {error}"))),
            (RankSource::Agent(_), Err(_)) => Self::none(),
        }
    }

    fn new(channel: Option<Channel>, listener: TcpListener, assignment: RankAssignment) -> Arc<Self> {
        let news = Mutex::new(News {
            is_first: assignment.rank().0 == 0,
            assignment: Arc::new(assignment),
            finishing: false,
            doomed: false,
            dismissed: false,
            closed: false,
            watched: None,
        });
        Arc::new(Self { channel, listener, news, arrived: Condvar::new() })
    }

    fn join(ticket: &str, order: Vec<usize>) -> std::io::Result<Arc<Self>> {
        let (channel, listener) = Channel::join(ticket)?;
        let mut inbox = channel.inbox()?;
        let assignment: RankAssignment = inbox.receive()?;
        let size = assignment.topology().size;
        if !order.is_empty()
            && (order.iter().any(|rank| *rank >= size) || !order.contains(&(assignment.rank().0 as usize)))
        {
            return Err(std::io::Error::other(format!(
                "it is rank {} of {size}, and comm is {order:?}",
                assignment.rank()
            )));
        }
        let agent = Self::new(Some(channel), listener, RankAssignment { order, ..assignment });
        let listening = agent.clone();
        std::thread::Builder::new().name("roundel-agent".into()).spawn(move || listening.listen(inbox))?;
        if agent.assignment().membership.elastic.is_some() {
            let pulsing = agent.clone();
            std::thread::Builder::new().name("roundel-pulse".into()).spawn(move || pulsing.pulse())?;
        }
        Ok(agent)
    }

    fn pulse(&self) {
        while self.channel.as_ref().is_some_and(|channel| channel.send(&ProcessEvent::Heartbeat).is_ok()) {
            std::thread::sleep(PULSE);
        }
    }

    fn none() -> Result<Arc<Self>> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let host = Host { address: Ipv4Addr::LOCALHOST.into(), ports: vec![listener.local_addr()?.port()] };
        let membership = Membership {
            membership_id: MembershipId(1),
            key: MembershipKey(local::secret()?.into()),
            hosts: vec![host],
            position: 0,
            elastic: None,
            checkpointed: false,
            saved_step: None,
        };
        Ok(Self::new(None, listener, RankAssignment { membership, slot: 0, session: 0, order: Vec::new() }))
    }

    fn listen(&self, mut inbox: Inbox) {
        loop {
            let notice = inbox.receive();
            let mut news = self.news.lock();
            match notice {
                Ok(AgentEvent::Finishing) => news.finishing = true,
                Ok(AgentEvent::Reassigned(assignment)) => {
                    (news.is_first, news.assignment) = (assignment.rank().0 == 0, Arc::new(assignment))
                }
                Ok(AgentEvent::TerminationNotice) => news.doomed = true,
                Ok(AgentEvent::StopRequested) => news.dismissed = true,
                Err(_) => news.closed = true,
            }
            news.sound_alarm();
            self.arrived.notify_all();
            if news.closed {
                return;
            }
        }
    }

    /// The newest seat, which may be in a later epoch than the engine.
    pub(crate) fn assignment(&self) -> Arc<RankAssignment> {
        self.news.lock().assignment.clone()
    }

    pub(crate) fn is_dismissed(&self) -> bool {
        self.news.lock().dismissed
    }

    pub(crate) fn checkpoint_role(&self) -> CheckpointRole {
        let news = self.news.lock();
        let role = news.assignment.membership.elastic.map_or(Role::Member, |terms| terms.role);
        match role {
            _ if !news.is_first => CheckpointRole::None,
            Role::Joiner | Role::Leaver => CheckpointRole::None,
            Role::Member if !(news.doomed || news.dismissed) => CheckpointRole::AtIntervals,
            Role::Member | Role::BelowMinimum => CheckpointRole::AtOnce,
        }
    }

    /// From now on, news that ends `membership_id` raises `abort_signal`.
    pub(crate) fn watch(&self, membership_id: MembershipId, abort_signal: Arc<AbortSignal>, connected: bool) {
        let mut news = self.news.lock();
        news.watched = Some(Watched { membership_id, abort_signal, connected });
        news.sound_alarm();
    }

    /// Waits for a member's seat in an epoch after `past`. Gives `None` if there will be none.
    pub(crate) fn await_seat(
        &self,
        past: MembershipId,
        synced: bool,
        interrupted: Option<fn() -> bool>,
    ) -> Result<Option<Arc<RankAssignment>>> {
        loop {
            let mut news = self.news.lock();
            match news.assignment.membership.elastic.map(|terms| terms.role) {
                _ if news.closed => return Err(Error::ShutDown(LEFT.into())),
                None | Some(Role::Leaver) => return Ok(None),
                _ if news.dismissed => return Ok(None),
                _ if news.finishing && !synced => return Ok(None),
                _ if news.finishing => return Err(Error::PeerLost("another rank has finished".into())),
                Some(Role::Member) if news.assignment.membership.membership_id > past => {
                    return Ok(Some(news.assignment.clone()));
                }
                _ => self.arrived.wait_for(&mut news, INTERRUPT_CHECK),
            };
            drop(news);
            if interrupted.is_some_and(|interrupted| interrupted()) {
                return Err(Error::Interrupted);
            }
        }
    }

    pub(crate) fn note(&self, note: &ProcessEvent) {
        if let Some(channel) = &self.channel {
            let _ = channel.send(note);
        }
    }

    /// Tells the agent before the error can end the process, so that this rank is not blamed.
    pub(crate) fn witness<T>(&self, result: Result<T>) -> Result<T> {
        if let Err(Error::PeerLost(_) | Error::Aborted(_)) = result {
            self.note(&ProcessEvent::PeerLost);
        }
        result
    }

    pub(crate) fn tell_of(&self, rank: usize, connect_problem: Option<&ConnectProblem>) {
        let reported = connect_problem.map(|connect_problem| {
            let _ = writeln!(std::io::stderr(), "roundel: rank {rank} {connect_problem}. Still trying.");
            match connect_problem {
                ConnectProblem::Unreachable(..) => {
                    roundel_membership::ConnectProblem::Unreachable(connect_problem.to_string())
                }
                ConnectProblem::Absent(_) => {
                    roundel_membership::ConnectProblem::Absent(connect_problem.to_string())
                }
            }
        });
        self.note(&ProcessEvent::ConnectProblem(reported));
    }

    pub(crate) fn leave(&self) {
        // The alarm would make the engine's clean end look like a failure to its peers.
        self.news.lock().watched.take_if(|watched| watched.connected);
        if let Some(channel) = &self.channel {
            channel.close();
        }
    }
}
