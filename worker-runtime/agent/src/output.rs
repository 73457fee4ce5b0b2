//! Passes a process's output on as it is printed, and remembers its end.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, PipeReader, Read, Write};

use roundel_membership::Rank;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

const TAIL_BYTES: usize = 2048;
const TAIL_LINES: usize = 20;
const READ_BYTES: usize = 64 << 10;
/// Python prints a line and its newline apart. An unfinished line waits this long for its end, so
/// that ranks do not cut into each other's lines and a progress bar still shows.
const UNFINISHED_LINE_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// Prints one of the agent's own lines. A closed stderr is no reason to stop training.
pub(crate) fn say(message: fmt::Arguments<'_>) {
    let _ = io::stderr().write_all(format!("{message}\n").as_bytes());
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Kind {
    Stdout,
    Stderr,
    /// What the function of `horovod.run` returned. It comes in one write.
    Result,
}

/// One stream of one process, by the rank and the size that it started with.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Source {
    pub(crate) rank: Rank,
    pub(crate) size: usize,
    pub(crate) kind: Kind,
}

pub(crate) type Sink = Box<dyn Write + Send>;

/// Where output goes.
pub(crate) trait Outlet: Send + Sync {
    fn open(&self, source: Source) -> io::Result<Sink>;
}

#[derive(Default)]
pub(crate) struct Tail(VecDeque<u8>);

impl Tail {
    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.0.extend(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
        self.0.drain(..self.0.len().saturating_sub(TAIL_BYTES));
    }

    /// As a terminal would show them: a progress bar leaves only its last state.
    pub(crate) fn lines(&mut self) -> String {
        let text = String::from_utf8_lossy(self.0.make_contiguous());
        let shown = text.lines().filter_map(|line| line.rsplit('\r').find(|state| !state.trim().is_empty()));
        let lines: Vec<_> = shown.collect();
        lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n")
    }
}

/// One of a process's two output streams.
pub(crate) struct Stream {
    pipe: PipeReader,
    open: bool,
    sink: Sink,
    held: Vec<u8>,
    at_line_start: bool,
}

impl Stream {
    pub(crate) fn new(pipe: PipeReader, sink: Sink) -> Self {
        Self { pipe, open: true, sink, held: Vec::new(), at_line_start: true }
    }

    fn accept(&mut self, bytes: &[u8]) {
        self.held.extend(bytes);
        let finished =
            self.held.iter().rposition(|byte| matches!(byte, b'\n' | b'\r')).map_or(0, |end| end + 1);
        self.emit(if self.held.len() - finished > READ_BYTES { self.held.len() } else { finished });
    }

    fn emit(&mut self, count: usize) {
        let Some(last) = self.held[..count].last() else { return };
        self.at_line_start = *last == b'\n';
        // Keep reading even if nobody listens, or the process would block.
        let _ = self.sink.write_all(self.held.drain(..count).as_slice());
    }

    fn end_line(&mut self) {
        if !self.held.is_empty() || !self.at_line_start {
            self.accept(b"\n");
        }
    }
}

/// Copies the streams, and shows `watch` all that passes. Once `exited` closes it copies only what
/// is waiting, because a daemon that the process left behind may hold the pipes open for ever.
pub(crate) fn pump(mut streams: Vec<Stream>, exited: &PipeReader, mut watch: impl FnMut(&[u8])) {
    let mut buffer = vec![0; READ_BYTES];
    let mut copy = |stream: &mut Stream| {
        let count = stream.pipe.read(&mut buffer).unwrap_or(0);
        watch(&buffer[..count]);
        stream.accept(&buffer[..count]);
        stream.open = count > 0;
        count
    };
    loop {
        let wait = streams.iter().any(|stream| !stream.held.is_empty()).then_some(&UNFINISHED_LINE_WAIT);
        let pipes = streams.iter().filter(|stream| stream.open).map(|stream| &stream.pipe);
        let mut watched: Vec<_> =
            [exited].into_iter().chain(pipes).map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
        let quiet = poll(&mut watched, wait) == Ok(0);
        let ready: Vec<_> = watched.iter().map(|pipe| !pipe.revents().is_empty()).collect();
        if ready[0] {
            break;
        }
        for (stream, _) in
            streams.iter_mut().filter(|stream| stream.open).zip(&ready[1..]).filter(|(_, ready)| **ready)
        {
            copy(stream);
        }
        if quiet {
            streams.iter_mut().for_each(|stream| stream.emit(stream.held.len()));
        }
    }
    for stream in &mut streams {
        let mut waiting = rustix::io::ioctl_fionread(&stream.pipe).unwrap_or(0) as usize;
        while waiting > 0 && stream.open {
            waiting = waiting.saturating_sub(copy(stream));
        }
        stream.end_line();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_keeps_the_last_lines_as_a_terminal_shows_them() {
        let mut tail = Tail::default();
        (0..10_000).for_each(|number| tail.push(format!("line {number}\r\n").as_bytes()));
        tail.push(b"10%\r50%\r100%\n\nbad \xff byte");
        let lines = tail.lines();
        assert!(
            lines.starts_with("line 9982\n") && lines.ends_with("line 9999\n100%\nbad \u{fffd} byte"),
            "{lines}"
        );
    }
}
