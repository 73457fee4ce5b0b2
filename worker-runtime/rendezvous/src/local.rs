//! What a training process and its agent say to each other: lines of JSON on a Unix socket.
//!
//! The agent binds each slot's port before any process starts, and hands the listener over here.
//! So an epoch's addresses are known up front, and `init` needs no word from the operator.

use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::{Shutdown, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use parking_lot::Mutex;
use ring::rand::{SecureRandom, SystemRandom};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, Type};

use roundel_membership::RankAssignment;

/// Holds `<name of the agent's socket>:<this process's secret>`.
pub const TOKEN_VARIABLE: &str = "ROUNDEL_AGENT_TOKEN";

const LONGEST_LINE: u64 = 16 << 20;
const SECRET_CHARACTERS: usize = 32;
const CALLER_TIMEOUT: Duration = Duration::from_secs(10);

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
    /// Presents `ticket` to its agent, and returns the slot's listener too. A [`RankAssignment`] follows.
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
    pub fn assignment(&self, listener: &TcpListener, assignment: &RankAssignment) -> io::Result<()> {
        let files = [listener.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut attachment = SendAncillaryBuffer::new(&mut space);
        attachment.push(SendAncillaryMessage::ScmRights(&files));
        rustix::net::sendmsg(&self.0, &[IoSlice::new(&[0])], &mut attachment, SendFlags::empty())?;
        self.send(assignment)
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
