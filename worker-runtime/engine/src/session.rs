//! An engine in its surroundings: the agent that started the process, or nobody.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use roundel_collectives::{Alarm, MeshConfig, Peer, Rank, Trouble};
use roundel_rendezvous::local::{self, Channel, Inbox, Note, Notice, Seat, TICKET_VARIABLE, Topology};
use roundel_rendezvous::{Epoch, EpochKey, Host, Roster};

use crate::{Engine, Error, Handle, Outcome, Request, Result, Settings};

/// Where other launchers put their process count.
const FOREIGN_SIZES: [&str; 4] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE"];

/// The connection to the agent, if there is one.
#[derive(Clone)]
struct Agent(Option<Arc<Channel>>);

impl Agent {
    fn note(&self, note: &Note) {
        if let Some(channel) = &self.0 {
            let _ = channel.send(note);
        }
    }

    /// Tells the agent before the error can end the process, so that this rank is not blamed.
    fn witness<T>(&self, result: Result<T>) -> Result<T> {
        if let Err(Error::PeerLost(_)) = result {
            self.note(&Note::PeerLost);
        }
        result
    }

    fn tell_of(&self, rank: usize, trouble: Option<&Trouble>) {
        let reported = trouble.map(|trouble| {
            let _ = writeln!(std::io::stderr(), "roundel: rank {rank} {trouble}. Still trying.");
            match trouble {
                Trouble::Unreachable(..) => roundel_rendezvous::Trouble::Unreachable(trouble.to_string()),
                Trouble::Absent(_) => roundel_rendezvous::Trouble::Absent(trouble.to_string()),
            }
        });
        self.note(&Note::Trouble(reported));
    }

    fn leave(&self) {
        if let Some(channel) = &self.0 {
            channel.close();
        }
    }
}

/// A process's membership in its job, from `init` to `shutdown`.
pub struct Session {
    engine: Engine,
    agent: Agent,
    topology: Topology,
}

impl Session {
    /// Takes the seat that the environment names, or is rank 0 of 1. Waits for all other ranks.
    pub fn start(interrupted: Option<fn() -> bool>) -> Result<Self> {
        let settings = number("HOROVOD_FUSION_THRESHOLD")?
            .map_or_else(Settings::default, |fusion_bytes| Settings { fusion_bytes });
        let share_memory = number("ROUNDEL_SHARED_MEMORY")? != Some(0);
        let peer = |(rank, (address, host))| Peer { address, host: if share_memory { host } else { rank } };
        let alarm = Arc::new(Alarm::new()?);
        let (agent, seat, listener) = match std::env::var(TICKET_VARIABLE) {
            Ok(ticket) => take_seat(&ticket, alarm.clone()).map_err(|error| {
                Error::ShutDown(format!("the launcher gave this process no rank: {error}"))
            })?,
            Err(_) => alone()?,
        };
        let topology = seat.topology();
        let reporter = agent.clone();
        let config = MeshConfig {
            rank: Rank(topology.rank),
            peers: seat.roster.ranks().enumerate().map(peer).collect(),
            listener,
            key: [&seat.roster.key.0[..], &seat.session.to_le_bytes()].concat(),
            alarm,
            on_trouble: Box::new(move |trouble| reporter.tell_of(topology.rank, trouble)),
        };
        let engine =
            agent.witness(Engine::start(config, settings, interrupted)).inspect_err(|_| agent.leave())?;
        Ok(Self { engine, agent, topology })
    }

    /// This process's place in the job.
    pub fn topology(&self) -> Topology {
        self.topology
    }

    /// See [`Engine::submit`].
    pub fn submit(&self, request: Request) -> Result<Handle> {
        self.agent.witness(self.engine.submit(request))
    }

    /// See [`Engine::run`].
    pub fn run(&self, request: Request) -> Result<Outcome> {
        self.agent.witness(self.engine.run(request))
    }

    /// See [`Engine::wait`].
    pub fn wait(&self, handle: &Handle) -> Result<Outcome> {
        self.agent.witness(self.engine.wait(handle))
    }

    /// The agent hears first, so it knows that this rank left before any peer fails for lack of it.
    pub fn shut_down(&self) {
        self.agent.leave();
        self.engine.shut_down();
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.shut_down();
    }
}

fn number(variable: &str) -> Result<Option<usize>> {
    match std::env::var(variable).as_deref().map(str::trim) {
        Ok("") | Err(_) => Ok(None),
        Ok(text) => text
            .parse()
            .map(Some)
            .map_err(|_| Error::Invalid(format!("{variable} must be a whole number, not {text:?}"))),
    }
}

fn take_seat(ticket: &str, alarm: Arc<Alarm>) -> std::io::Result<(Agent, Seat, TcpListener)> {
    let (channel, listener) = Channel::join(ticket)?;
    let mut inbox = channel.inbox()?;
    let seat = inbox.receive()?;
    std::thread::Builder::new().name("roundel-agent".into()).spawn(move || listen_to_agent(inbox, &alarm))?;
    Ok((Agent(Some(Arc::new(channel))), seat, listener))
}

fn listen_to_agent(mut inbox: Inbox, alarm: &Alarm) {
    while let Ok(notice) = inbox.receive() {
        match notice {
            Notice::Finishing => alarm.note_departure("it has not connected, and a rank has already exited"),
        }
    }
    alarm.raise("this rank has left its launcher");
}

fn alone() -> Result<(Agent, Seat, TcpListener)> {
    let is_crowd = |variable: &&str| {
        std::env::var(variable).is_ok_and(|size| size.parse().is_ok_and(|size: u32| size > 1))
    };
    if let Some(variable) = FOREIGN_SIZES.into_iter().find(is_crowd) {
        return Err(Error::Invalid(format!(
            "{variable} says that another launcher started several processes, and each would train alone. \
             Start the script with horovodrun or as a HorovodJob."
        )));
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let host = Host { address: Ipv4Addr::LOCALHOST.into(), ports: vec![listener.local_addr()?.port()] };
    let roster =
        Roster { epoch: Epoch(1), key: EpochKey(local::secret()?.into()), hosts: vec![host], position: 0 };
    Ok((Agent(None), Seat { roster, slot: 0, session: 0 }, listener))
}
