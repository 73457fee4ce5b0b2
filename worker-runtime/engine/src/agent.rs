//! The process's side of its connection to the agent that started it. A thread listens there, so a
//! lost member ends a wait in the engine without the help of the script.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use roundel_collectives::{Alarm, Trouble};
use roundel_rendezvous::local::{self, Channel, Inbox, Note, Notice, Seat, TICKET_VARIABLE};
use roundel_rendezvous::meeting::Place;
use roundel_rendezvous::{Epoch, EpochKey, Host, Role, Roster};

use crate::{Error, Result};

const INTERRUPT_CHECK: Duration = Duration::from_millis(100);
const PULSE: Duration = Duration::from_secs(1);
const LEFT: &str = "this rank has left its launcher";

/// How a process comes by its rank.
pub enum Entry {
    /// From its agent, or as rank 0 of 1 if it has none. Only the ranks named take part, in that
    /// order, or all if none are. They must be distinct ranks of the job, with this one among them.
    Agent(Vec<usize>),
    /// From a meeting, under another launcher.
    Met(Place),
}

/// What a process should do about checkpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    /// Nothing. It is not rank 0.
    None,
    /// Save as often as the job asks.
    AtIntervals,
    /// Save every commit that it can, because the state is in danger.
    AtOnce,
}

/// The engine that the newest news applies to.
struct Watched {
    epoch: Epoch,
    alarm: Arc<Alarm>,
    connected: bool,
}

struct News {
    seat: Arc<Seat>,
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
        let Some(Watched { epoch, alarm, connected }) = &self.watched else { return };
        let roster = &self.seat.roster;
        if self.closed {
            alarm.raise(LEFT);
        } else if roster.elastic.is_some_and(|terms| *epoch < terms.sound_since) {
            alarm.raise("the job has lost a worker");
        } else if !connected && (*epoch < roster.epoch || self.dismissed) {
            // The others may have skipped this epoch.
            alarm.raise("the membership has changed again");
        } else if self.finishing {
            alarm.note_departure("it has not connected, and a rank has already exited");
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
    pub(crate) fn find(entry: Entry) -> Result<Arc<Self>> {
        match (entry, std::env::var(TICKET_VARIABLE)) {
            (Entry::Met(Place { listener, seat }), _) => Ok(Self::new(None, listener, seat)),
            (Entry::Agent(ranks), Ok(ticket)) => Self::join(&ticket, ranks)
                .map_err(|error| Error::ShutDown(format!("the launcher gave this process no rank: {error}"))),
            (Entry::Agent(_), Err(_)) => Self::none(),
        }
    }

    fn new(channel: Option<Channel>, listener: TcpListener, seat: Seat) -> Arc<Self> {
        let news = Mutex::new(News {
            is_first: seat.rank().0 == 0,
            seat: Arc::new(seat),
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
        let seat: Seat = inbox.receive()?;
        let size = seat.topology().size;
        if !order.is_empty()
            && (order.iter().any(|rank| *rank >= size) || !order.contains(&(seat.rank().0 as usize)))
        {
            return Err(std::io::Error::other(format!(
                "it is rank {} of {size}, and comm is {order:?}",
                seat.rank()
            )));
        }
        let agent = Self::new(Some(channel), listener, Seat { order, ..seat });
        let listening = agent.clone();
        std::thread::Builder::new().name("roundel-agent".into()).spawn(move || listening.listen(inbox))?;
        if agent.seat().roster.elastic.is_some() {
            let pulsing = agent.clone();
            std::thread::Builder::new().name("roundel-pulse".into()).spawn(move || pulsing.pulse())?;
        }
        Ok(agent)
    }

    fn pulse(&self) {
        while self.channel.as_ref().is_some_and(|channel| channel.send(&Note::Pulse).is_ok()) {
            std::thread::sleep(PULSE);
        }
    }

    fn none() -> Result<Arc<Self>> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let host = Host { address: Ipv4Addr::LOCALHOST.into(), ports: vec![listener.local_addr()?.port()] };
        let roster = Roster {
            epoch: Epoch(1),
            key: EpochKey(local::secret()?.into()),
            hosts: vec![host],
            position: 0,
            elastic: None,
            checkpointed: false,
            saved_step: None,
        };
        Ok(Self::new(None, listener, Seat { roster, slot: 0, session: 0, order: Vec::new() }))
    }

    fn listen(&self, mut inbox: Inbox) {
        loop {
            let notice = inbox.receive();
            let mut news = self.news.lock();
            match notice {
                Ok(Notice::Finishing) => news.finishing = true,
                Ok(Notice::Reseated(seat)) => {
                    (news.is_first, news.seat) = (seat.rank().0 == 0, Arc::new(seat))
                }
                Ok(Notice::Doomed) => news.doomed = true,
                Ok(Notice::Dismissed) => news.dismissed = true,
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
    pub(crate) fn seat(&self) -> Arc<Seat> {
        self.news.lock().seat.clone()
    }

    pub(crate) fn is_dismissed(&self) -> bool {
        self.news.lock().dismissed
    }

    pub(crate) fn duty(&self) -> Duty {
        let news = self.news.lock();
        let role = news.seat.roster.elastic.map_or(Role::Member, |terms| terms.role);
        match role {
            _ if !news.is_first => Duty::None,
            Role::Joiner | Role::Leaver => Duty::None,
            Role::Member if !(news.doomed || news.dismissed) => Duty::AtIntervals,
            Role::Member | Role::Held => Duty::AtOnce,
        }
    }

    /// From now on, news that ends `epoch` raises `alarm`.
    pub(crate) fn watch(&self, epoch: Epoch, alarm: Arc<Alarm>, connected: bool) {
        let mut news = self.news.lock();
        news.watched = Some(Watched { epoch, alarm, connected });
        news.sound_alarm();
    }

    /// Waits for a member's seat in an epoch after `past`. Gives `None` if there will be none.
    pub(crate) fn await_seat(
        &self,
        past: Epoch,
        synced: bool,
        interrupted: Option<fn() -> bool>,
    ) -> Result<Option<Arc<Seat>>> {
        loop {
            let mut news = self.news.lock();
            match news.seat.roster.elastic.map(|terms| terms.role) {
                _ if news.closed => return Err(Error::ShutDown(LEFT.into())),
                None | Some(Role::Leaver) => return Ok(None),
                _ if news.dismissed => return Ok(None),
                _ if news.finishing && !synced => return Ok(None),
                _ if news.finishing => return Err(Error::PeerLost("another rank has finished".into())),
                Some(Role::Member) if news.seat.roster.epoch > past => return Ok(Some(news.seat.clone())),
                _ => self.arrived.wait_for(&mut news, INTERRUPT_CHECK),
            };
            drop(news);
            if interrupted.is_some_and(|interrupted| interrupted()) {
                return Err(Error::Interrupted);
            }
        }
    }

    pub(crate) fn note(&self, note: &Note) {
        if let Some(channel) = &self.channel {
            let _ = channel.send(note);
        }
    }

    /// Tells the agent before the error can end the process, so that this rank is not blamed.
    pub(crate) fn witness<T>(&self, result: Result<T>) -> Result<T> {
        if let Err(Error::PeerLost(_) | Error::Aborted(_)) = result {
            self.note(&Note::PeerLost);
        }
        result
    }

    pub(crate) fn tell_of(&self, rank: usize, trouble: Option<&Trouble>) {
        let reported = trouble.map(|trouble| {
            let _ = writeln!(std::io::stderr(), "roundel: rank {rank} {trouble}. Still trying.");
            match trouble {
                Trouble::Unreachable(..) => roundel_rendezvous::Trouble::Unreachable(trouble.to_string()),
                Trouble::Absent(_) => roundel_rendezvous::Trouble::Absent(trouble.to_string()),
            }
        });
        self.note(&Note::Trouble(reported));
    }

    pub(crate) fn leave(&self) {
        // The alarm would make the engine's clean end look like a failure to its peers.
        self.news.lock().watched.take_if(|watched| watched.connected);
        if let Some(channel) = &self.channel {
            channel.close();
        }
    }
}
