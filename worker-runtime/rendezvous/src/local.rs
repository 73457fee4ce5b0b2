//! What a training process and its agent say to each other: lines of JSON on a Unix socket.
//!
//! The agent binds each slot's port before any process starts, and hands the listener over here.
//! So an epoch's addresses are known up front, and `init` needs no word from the operator.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::{Shutdown, SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use parking_lot::Mutex;
use ring::rand::{SecureRandom, SystemRandom};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::Pid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::{Diagnosis, Pace, Progress, Rank, Roster, Trouble};

/// Holds `<name of the agent's socket>:<this process's secret>`.
pub const TICKET_VARIABLE: &str = "ROUNDEL_TICKET";

const LONGEST_LINE: u64 = 16 << 20;
const SECRET_CHARACTERS: usize = 32;
const CALLER_TIMEOUT: Duration = Duration::from_secs(10);

/// A process's place in its job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    /// The epoch's members.
    pub roster: Roster,
    /// The process's slot in its worker.
    pub slot: usize,
    /// How often this slot has called `init` before. Only equal counts meet.
    pub session: u32,
    /// Each rank's number in the roster, this process among them. It is empty if they are the same.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub order: Vec<usize>,
}

impl Seat {
    /// The process's rank.
    pub fn rank(&self) -> Rank {
        let listed =
            self.roster.ranks().take_while(|(_, host)| *host < self.roster.position).count() + self.slot;
        Rank(self.order.iter().position(|each| *each == listed).unwrap_or(listed) as u32)
    }

    /// Each rank's address, and the index of its host.
    pub fn peers(&self) -> Vec<(SocketAddr, usize)> {
        let listed: Vec<_> = self.roster.ranks().collect();
        if self.order.is_empty() { listed } else { self.order.iter().map(|each| listed[*each]).collect() }
    }

    /// Whether each host's ranks follow one another.
    pub fn is_in_blocks(&self) -> bool {
        self.peers().is_sorted_by_key(|(_, host)| *host)
    }

    /// Its place in the job, in its worker, and among the workers that have its local rank.
    pub fn topology(&self) -> Topology {
        let (rank, mut sizes) = (self.rank().0 as usize, HashMap::new());
        let count = |(_, host)| *sizes.entry(host).and_modify(|size| *size += 1).or_insert(1) - 1;
        let local_ranks: Vec<usize> = self.peers().into_iter().map(count).collect();
        let (local_rank, local_size) = (local_ranks[rank], sizes[&self.roster.position]);
        let like_mine = |ranks: &[usize]| ranks.iter().filter(|each| **each == local_rank).count();
        Topology {
            rank,
            size: local_ranks.len(),
            local_rank,
            local_size,
            cross_rank: like_mine(&local_ranks[..rank]),
            cross_size: like_mine(&local_ranks),
            homogeneous: sizes.values().all(|size| *size == local_size),
        }
    }
}

/// What Horovod's calls of the same names return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names are Horovod's")]
pub struct Topology {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    pub local_size: usize,
    pub cross_rank: usize,
    pub cross_size: usize,
    pub homogeneous: bool,
}

/// From the agent to a seated process.
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    /// Some rank has exited 0.
    Finishing,
    /// The membership has changed.
    Reseated(Seat),
    /// The worker is being taken away, and trains on until the membership lets it go.
    Doomed,
    /// The process should exit at its next commit, once that is saved.
    Dismissed,
}

/// From a seated process to its agent.
#[derive(Debug, Serialize, Deserialize)]
pub enum Note {
    /// If this process fails now, it was not the first.
    PeerLost,
    /// It is ending for lack of memory, on the host or on its GPU.
    OutOfMemory,
    /// What it is stuck on, or `None` when that has passed.
    Trouble(Option<Trouble>),
    /// Where it stands in an elastic job.
    Progress(Progress),
    /// Sent every second in an elastic job, by a thread that the script cannot hold up.
    Pulse,
    /// How far training has come.
    Pace(Pace),
    /// Whether it would rather be dismissed than signalled, because the job keeps checkpoints.
    Dismissible(bool),
    /// It has saved the checkpoint of this step.
    Saved(u64),
    /// It has started from the checkpoint of this step, if any, and passed over this damage.
    Resumed(Option<u64>, Option<String>),
    /// It starts afresh, and this says what a job of the same name had saved.
    EarlierRun(String),
    /// Why it cannot use the store, or `None` if it can.
    StoreProblem(Option<String>),
    /// What it has found out about all ranks. The default withdraws that.
    Diagnosis(Diagnosis),
}

/// A random name that nobody can guess.
pub fn secret() -> io::Result<String> {
    let mut bytes = [0; SECRET_CHARACTERS / 2];
    SystemRandom::new().fill(&mut bytes).map_err(|_| io::Error::other("no random numbers"))?;
    Ok(hex::encode(bytes))
}

/// On Linux the name is abstract, so a pod needs no writable folder and no file is left.
fn address(name: &str) -> io::Result<SockAddr> {
    let place = if cfg!(target_os = "linux") { "\0" } else { "/tmp/" };
    SockAddr::unix(format!("{place}roundel-agent-{name}"))
}

/// Opens an agent's socket.
pub fn listen(name: &str) -> io::Result<UnixListener> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.bind(&address(name)?)?;
    socket.listen(1024)?;
    Ok(socket.into())
}

/// Either end of the connection. One thread may receive while others send.
#[derive(Debug)]
pub struct Channel(UnixStream, Mutex<()>);

impl Channel {
    /// Presents `ticket` to its agent, and returns the slot's listener too. A [`Seat`] follows.
    pub fn join(ticket: &str) -> io::Result<(Self, TcpListener)> {
        let (name, secret) = ticket.split_once(':').ok_or(io::ErrorKind::InvalidInput)?;
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.connect(&address(name)?)?;
        let mut stream = UnixStream::from(socket);
        stream.write_all(secret.as_bytes())?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut attachments = RecvAncillaryBuffer::new(&mut space);
        rustix::io::retry_on_intr(|| {
            rustix::net::recvmsg(
                &stream,
                &mut [IoSliceMut::new(&mut [0])],
                &mut attachments,
                RecvFlags::empty(),
            )
        })?;
        let listener = attachments.drain().find_map(|attachment| match attachment {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        let listener = listener
            .ok_or_else(|| io::Error::other("this slot is taken by another process, or has ended"))?;
        rustix::io::fcntl_setfd(&listener, rustix::io::FdFlags::CLOEXEC)?;
        Ok((Self(stream, Mutex::default()), listener.into()))
    }

    /// Reads the secret that a caller presents.
    pub fn answer(mut stream: UnixStream) -> io::Result<(Self, String)> {
        let mut secret = [0; SECRET_CHARACTERS];
        stream.set_read_timeout(Some(CALLER_TIMEOUT))?;
        stream.read_exact(&mut secret)?;
        stream.set_read_timeout(None)?;
        // A frozen process reads nothing, and must not freeze its agent too.
        stream.set_write_timeout(Some(CALLER_TIMEOUT))?;
        Ok((Self(stream, Mutex::default()), String::from_utf8_lossy(&secret).into()))
    }

    /// Gives the caller its listener and its seat.
    pub fn seat(&self, listener: &TcpListener, seat: &Seat) -> io::Result<()> {
        let files = [listener.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut attachment = SendAncillaryBuffer::new(&mut space);
        attachment.push(SendAncillaryMessage::ScmRights(&files));
        rustix::net::sendmsg(&self.0, &[IoSlice::new(&[0])], &mut attachment, SendFlags::empty())?;
        self.send(seat)
    }

    /// Sends one message.
    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        // The system splits a long message, and another thread's must not get between the parts.
        let _turn = self.1.lock();
        (&self.0).write_all((serde_json::to_string(message)? + "\n").as_bytes())
    }

    /// The receiving half. Take it only once.
    pub fn inbox(&self) -> io::Result<Inbox> {
        Ok(Inbox(BufReader::new(self.0.try_clone()?)))
    }

    /// The process at the other end, where the system tells.
    pub fn peer(&self) -> Option<Pid> {
        #[cfg(target_os = "linux")]
        return rustix::net::sockopt::socket_peercred(&self.0).ok().map(|peer| peer.pid);
        #[cfg(not(target_os = "linux"))]
        None
    }

    /// Whether neither side has closed it.
    pub fn is_open(&self) -> bool {
        let mut hang_up = [PollFd::new(&self.0, PollFlags::empty())];
        rustix::event::poll(&mut hang_up, Some(&Timespec::default())) == Ok(0)
    }

    /// Ends the connection for both sides, whoever else has inherited it.
    pub fn close(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// The receiving half of a [`Channel`].
#[derive(Debug)]
pub struct Inbox(BufReader<UnixStream>);

impl Inbox {
    /// Waits for the next message. The end of the connection is an error.
    pub fn receive<Message: DeserializeOwned>(&mut self) -> io::Result<Message> {
        let mut line = String::new();
        self.0.by_ref().take(LONGEST_LINE).read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Epoch, EpochKey, Host};

    #[test]
    fn cross_ranks_count_only_the_workers_that_have_the_slot() {
        let hosts =
            [1, 3, 2].map(|slots| Host { address: [127, 0, 0, 1].into(), ports: vec![0; slots] }).into();
        let roster = Roster {
            epoch: Epoch(1),
            key: EpochKey(Vec::new()),
            hosts,
            position: 2,
            elastic: None,
            checkpointed: false,
            saved_step: None,
        };
        let expected = Topology {
            rank: 5,
            size: 6,
            local_rank: 1,
            local_size: 2,
            cross_rank: 1,
            cross_size: 2,
            homogeneous: false,
        };
        assert_eq!(Seat { roster, slot: 1, session: 0, order: Vec::new() }.topology(), expected);
    }
}
