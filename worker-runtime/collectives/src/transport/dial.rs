//! Opening a link to a lower rank, one non-blocking step at a time.

use std::io::{self, ErrorKind, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use socket2::{SockAddr, Socket, Type};

use super::handshake::{ANSWER_BYTES, Greeting, Key};
use super::link::Link;
use super::shared_memory::Queues;
use super::socket;
use crate::Rank;

/// Limits reaching the peer's machine. Its answer has no limit, since it may be slow to start.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

pub(super) struct Call {
    socket: Socket,
    peer: Rank,
    greeting: Greeting,
    connecting_since: Option<Instant>,
    answer: [u8; ANSWER_BYTES],
    heard: usize,
    memory: Option<OwnedFd>,
}

pub(super) enum Progress {
    Waiting(Call),
    Open(Link),
}

impl Call {
    pub(super) fn start(key: &Key, me: Rank, peer: Rank, address: &SockAddr) -> io::Result<Self> {
        let socket = Socket::new(address.domain(), Type::STREAM, None)?;
        socket.set_nonblocking(true)?;
        match socket.connect(address) {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => return Err(error),
            _ => {}
        }
        let (greeting, connecting_since) = (key.greet(me, peer)?, Some(Instant::now()));
        Ok(Self {
            socket,
            peer,
            greeting,
            connecting_since,
            answer: [0; ANSWER_BYTES],
            heard: 0,
            memory: None,
        })
    }

    pub(super) fn is_connected(&self) -> bool {
        self.connecting_since.is_none()
    }

    pub(super) fn poll_fd(&self) -> PollFd<'_> {
        PollFd::new(&self.socket, if self.is_connected() { PollFlags::IN } else { PollFlags::OUT })
    }

    pub(super) fn advance(mut self, key: &Key) -> io::Result<Progress> {
        match self.connecting_since {
            Some(since) => self.greet(since)?,
            None => self.listen()?,
        }
        if self.heard < ANSWER_BYTES {
            return Ok(Progress::Waiting(self));
        }
        if !key.is_answer(&self.answer, &self.greeting, self.peer) {
            return Err(io::Error::other("something that is not this job answered"));
        }
        let queues = self.memory.as_ref().map(Queues::open).transpose()?;
        Link::new(self.socket, queues).map(Progress::Open)
    }

    fn greet(&mut self, since: Instant) -> io::Result<()> {
        if let Some(error) = self.socket.take_error()? {
            return Err(error);
        }
        if self.socket.peer_addr().is_ok() {
            rustix::net::send(&self.socket, &self.greeting, socket::QUIETLY)?;
            self.connecting_since = None;
        } else if since.elapsed() > CONNECT_TIMEOUT {
            return Err(ErrorKind::TimedOut.into());
        }
        Ok(())
    }

    fn listen(&mut self) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut attachments = RecvAncillaryBuffer::new(&mut space);
        let room = &mut [IoSliceMut::new(&mut self.answer[self.heard..])];
        match rustix::net::recvmsg(&self.socket, room, &mut attachments, RecvFlags::empty()) {
            Ok(message) if message.bytes == 0 => return Err(socket::closed()),
            Ok(message) => self.heard += message.bytes,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        if let Some(RecvAncillaryMessage::ScmRights(mut files)) = attachments.drain().next() {
            self.memory = files.next();
        }
        Ok(())
    }
}
