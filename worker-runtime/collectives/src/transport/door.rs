//! The thread that accepts links from higher ranks, and turns everyone else away.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage};
use socket2::{Domain, SockAddr, Socket, Type};

use super::handshake::{GREETING_BYTES, Greeting, Key};
use super::link::Link;
use super::shared_memory::Queues;
use super::{AbortSignal, Waker, socket};
use crate::Rank;

/// Past this many callers that have not greeted, the oldest is dropped. A real peer dials again.
const MOST_STRANGERS: usize = 128;
const BACKLOG: i32 = 1024;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

struct Hall {
    arrivals: Mutex<HashMap<Rank, Link>>,
    arrived: Waker,
    closing: AbortSignal,
}

pub(super) struct Door {
    hall: Arc<Hall>,
    local_address: SockAddr,
    thread: Option<JoinHandle<()>>,
}

impl Door {
    pub(super) fn open(me: Rank, key: Key, network: Socket) -> io::Result<Self> {
        let local_address = key.local_address(me)?;
        let local = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        local.bind(&local_address)?;
        local.listen(BACKLOG)?;
        local.set_nonblocking(true)?;
        network.set_nonblocking(true)?;
        let hall = Arc::new(Hall {
            arrivals: Mutex::default(),
            arrived: Waker::new()?,
            closing: AbortSignal::new()?,
        });
        let keeper = Keeper { me, key, hall: hall.clone(), admitted: HashSet::new(), warned: false };
        let thread =
            std::thread::Builder::new().name("roundel-door".into()).spawn(|| keeper.run([network, local]))?;
        Ok(Self { hall, local_address, thread: Some(thread) })
    }

    /// The link that `peer` has opened. If there is none yet, `waker` rings when one arrives.
    pub(super) fn take(&self, peer: Rank) -> Option<Link> {
        self.hall.arrived.drain();
        self.hall.arrivals.lock().remove(&peer)
    }

    pub(super) fn waker(&self) -> &Waker {
        &self.hall.arrived
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.hall.closing.raise("closing");
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
        if let Some(path) = self.local_address.as_pathname() {
            let _ = std::fs::remove_file(path);
        }
    }
}

struct Stranger {
    socket: Socket,
    greeting: Greeting,
    heard: usize,
}

struct Keeper {
    me: Rank,
    key: Key,
    hall: Arc<Hall>,
    admitted: HashSet<Rank>,
    warned: bool,
}

impl Keeper {
    fn run(mut self, listeners: [Socket; 2]) {
        let mut strangers = VecDeque::<Stranger>::new();
        loop {
            let sockets = listeners.iter().chain(strangers.iter().map(|stranger| &stranger.socket));
            let mut watched = sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
            if self.hall.closing.sleep(&mut watched, None).is_err() {
                return;
            }
            for listener in &listeners {
                match listener.accept().and_then(|(socket, _)| socket.set_nonblocking(true).map(|()| socket))
                {
                    Ok(socket) => {
                        strangers.push_back(Stranger { socket, greeting: [0; GREETING_BYTES], heard: 0 })
                    }
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    // Out of descriptors, most likely. The listener stays readable, so do not spin.
                    Err(_) => std::thread::sleep(ACCEPT_RETRY),
                }
            }
            strangers = strangers.into_iter().filter_map(|stranger| self.hear(stranger)).collect();
            strangers.drain(..strangers.len().saturating_sub(MOST_STRANGERS));
        }
    }

    /// Gives the stranger back while its greeting is incomplete.
    fn hear(&mut self, mut stranger: Stranger) -> Option<Stranger> {
        stranger.heard += socket::read(&stranger.socket, &mut stranger.greeting[stranger.heard..]).ok()?;
        if stranger.heard < GREETING_BYTES {
            return Some(stranger);
        }
        // A second greeting from one rank is a replay.
        let peer =
            self.key.greeter(&stranger.greeting, self.me).filter(|peer| !self.admitted.contains(peer))?;
        let link = self.answer(stranger).ok()?;
        self.admitted.insert(peer);
        self.hall.arrivals.lock().insert(peer, link);
        self.hall.arrived.wake();
        None
    }

    fn answer(&mut self, Stranger { socket, greeting, .. }: Stranger) -> io::Result<Link> {
        let memory = if socket.local_addr()?.is_unix() { self.shared_memory() } else { None };
        let (queues, file) = memory.unzip();
        let files: Vec<_> = file.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut attachment = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            attachment.push(SendAncillaryMessage::ScmRights(&files));
        }
        let answer = self.key.answer(&greeting, self.me);
        rustix::net::sendmsg(&socket, &[IoSlice::new(answer.as_ref())], &mut attachment, socket::QUIETLY)?;
        Link::new(socket, queues)
    }

    fn shared_memory(&mut self) -> Option<(Queues, std::os::fd::OwnedFd)> {
        Queues::create()
            .inspect_err(|error| {
                if !std::mem::replace(&mut self.warned, true) {
                    eprintln!(
                        "roundel: no shared memory ({error}), so ranks on this host use slower sockets."
                    );
                }
            })
            .ok()
    }
}
