//! Admits the other ranks' monitors to rank 0's, and closes once all have come.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::time::Duration;

use ring::hmac;
use rustix::event::{PollFd, PollFlags};
use socket2::{Domain, Socket, Type};

use super::line::{Line, Up, is_transient};

const LONGEST_GREETING: usize = 64;
/// Callers that have not greeted, beyond the ranks that are expected. The oldest is dropped.
const MOST_STRANGERS: usize = 128;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

fn claim(rank: usize) -> Vec<u8> {
    [&b"roundel monitor 1 "[..], &(rank as u64).to_le_bytes()].concat()
}

pub(crate) fn greeting(key: &hmac::Key, rank: usize) -> Up {
    Up::Greeting { rank, proof: hmac::sign(key, &claim(rank)).as_ref().into() }
}

pub(crate) struct Lobby {
    key: hmac::Key,
    listener: TcpListener,
    strangers: VecDeque<Line>,
    /// By rank. A second greeting from one rank is a replay.
    expected: Vec<bool>,
}

impl Lobby {
    pub(crate) fn open(address: IpAddr, key: hmac::Key, size: usize) -> io::Result<Self> {
        let address = SocketAddr::new(address, 0);
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.bind(&address.into())?;
        socket.listen(i32::MAX)?;
        socket.set_nonblocking(true)?;
        let expected = (0..size).map(|rank| rank > 0).collect();
        Ok(Self { key, listener: socket.into(), strangers: VecDeque::new(), expected })
    }

    pub(crate) fn port(&self) -> io::Result<u16> {
        Ok(self.listener.local_addr()?.port())
    }

    pub(crate) fn expects(&self, rank: usize) -> bool {
        self.expected.get(rank) == Some(&true)
    }

    pub(crate) fn is_done(&self) -> bool {
        !self.expected.contains(&true)
    }

    pub(crate) fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.strangers.iter().map(Line::poll_fd).chain([PollFd::new(&self.listener, PollFlags::IN)])
    }

    /// Each rank that has proved itself. It says no more until it has been called.
    pub(crate) fn admit(&mut self) -> Vec<(usize, Line)> {
        for _ in 0..MOST_STRANGERS {
            match self.listener.accept() {
                Ok((stream, _)) => self.strangers.extend(Line::new(stream)),
                Err(error) if is_transient(&error) => break,
                // Out of descriptors, most likely. The listener stays readable, so do not spin.
                Err(_) => {
                    std::thread::sleep(ACCEPT_RETRY);
                    break;
                }
            }
        }
        let mut admitted = Vec::new();
        for mut line in std::mem::take(&mut self.strangers) {
            match line.exchange(LONGEST_GREETING).as_deref() {
                Ok([]) => self.strangers.push_back(line),
                Ok([Up::Greeting { rank, proof }])
                    if self.expects(*rank) && hmac::verify(&self.key, &claim(*rank), proof).is_ok() =>
                {
                    self.expected[*rank] = false;
                    admitted.push((*rank, line));
                }
                _ => {}
            }
        }
        self.strangers.drain(..self.strangers.len().saturating_sub(self.expected.len() + MOST_STRANGERS));
        admitted
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpStream};

    use super::*;
    use crate::line::sleep;

    #[test]
    fn only_the_key_admits_a_rank_and_only_once() {
        let key = |secret: &[u8]| hmac::Key::new(hmac::HMAC_SHA256, secret);
        let mut lobby = Lobby::open(Ipv4Addr::LOCALHOST.into(), key(b"job"), 3).unwrap();
        let mut admits = |secret, rank| {
            let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, lobby.port().unwrap())).unwrap();
            let mut line = Line::new(stream).unwrap();
            line.send(&greeting(&key(secret), rank));
            loop {
                sleep(lobby.poll_fds().collect(), None);
                let admitted = lobby.admit();
                if lobby.strangers.is_empty() {
                    return !admitted.is_empty();
                }
            }
        };
        let outcomes = [admits(b"foe", 1), admits(b"job", 7), admits(b"job", 1), admits(b"job", 1)];
        assert_eq!(outcomes, [false, false, true, false]);
    }
}
