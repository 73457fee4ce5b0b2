//! Passes a process's output on as it is printed, and keeps its last lines.

use std::collections::VecDeque;
use std::io::{self, PipeReader, Read, Write};

use roundel_membership::Rank;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

const MAX_TAIL_BYTES: usize = 2048;
const MAX_TAIL_LINES: usize = 20;
const READ_BYTES: usize = 64 << 10;
/// Python prints a line and its newline apart. An unfinished line waits this long for its end, so
/// that ranks do not cut into each other's lines and a progress bar still shows.
const UNFINISHED_LINE_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum StreamKind {
    Stdout,
    Stderr,
    /// What the function of `horovod.run` returned. It comes in one write.
    Result,
}

/// One stream of one process, by the rank and the size that it started with.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct StreamId {
    pub(crate) rank: Rank,
    pub(crate) size: usize,
    pub(crate) kind: StreamKind,
}

pub(crate) type Writer = Box<dyn Write + Send>;

/// Where the processes' output goes: to the console, or to the launcher on another host.
pub(crate) trait OutputSink: Send + Sync {
    fn open(&self, stream: StreamId) -> io::Result<Writer>;
}

/// The end of a process's output.
#[derive(Default)]
pub(crate) struct Tail(VecDeque<u8>);

impl Tail {
    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.0.extend(&bytes[bytes.len().saturating_sub(MAX_TAIL_BYTES)..]);
        self.0.drain(..self.0.len().saturating_sub(MAX_TAIL_BYTES));
    }

    /// The last lines as a terminal would show them: a progress bar leaves only its last state.
    pub(crate) fn lines(&mut self) -> String {
        let text = String::from_utf8_lossy(self.0.make_contiguous());
        let shown = text.lines().filter_map(|line| line.rsplit('\r').find(|state| !state.trim().is_empty()));
        let lines: Vec<_> = shown.collect();
        lines[lines.len().saturating_sub(MAX_TAIL_LINES)..].join("\n")
    }
}

/// A process's stdout or stderr, and where it is forwarded to.
pub(crate) struct OutputPipe {
    reader: PipeReader,
    is_open: bool,
    writer: Writer,
    /// The start of a line whose end has not come yet.
    buffered: Vec<u8>,
    at_line_start: bool,
}

impl OutputPipe {
    pub(crate) fn new(reader: PipeReader, writer: Writer) -> Self {
        Self { reader, is_open: true, writer, buffered: Vec::new(), at_line_start: true }
    }

    /// Writes all finished lines, and an unfinished one if it has grown too long to keep.
    fn accept(&mut self, bytes: &[u8]) {
        self.buffered.extend(bytes);
        let finished =
            self.buffered.iter().rposition(|byte| matches!(byte, b'\n' | b'\r')).map_or(0, |end| end + 1);
        self.emit(if self.buffered.len() - finished > READ_BYTES { self.buffered.len() } else { finished });
    }

    fn emit(&mut self, count: usize) {
        let Some(last) = self.buffered[..count].last() else { return };
        self.at_line_start = *last == b'\n';
        // An error is ignored: the pipe must be read even if nobody listens, or the process would block.
        let _ = self.writer.write_all(self.buffered.drain(..count).as_slice());
    }

    fn end_line(&mut self) {
        if !self.buffered.is_empty() || !self.at_line_start {
            self.accept(b"\n");
        }
    }
}

/// Forwards the pipes' output, and shows `observe` all of it. Once `exited` closes, it forwards only what
/// is waiting and returns, because a daemon that the process left behind may hold the pipes open for ever.
pub(crate) fn forward(mut pipes: Vec<OutputPipe>, exited: &PipeReader, mut observe: impl FnMut(&[u8])) {
    let mut buffer = vec![0; READ_BYTES];
    let mut read_from = |pipe: &mut OutputPipe| {
        let count = pipe.reader.read(&mut buffer).unwrap_or(0);
        observe(&buffer[..count]);
        pipe.accept(&buffer[..count]);
        pipe.is_open = count > 0;
        count
    };
    loop {
        let has_unfinished_line = pipes.iter().any(|pipe| !pipe.buffered.is_empty());
        let readers = pipes.iter().filter(|pipe| pipe.is_open).map(|pipe| &pipe.reader);
        let mut polled: Vec<_> =
            [exited].into_iter().chain(readers).map(|reader| PollFd::new(reader, PollFlags::IN)).collect();
        let timed_out = poll(&mut polled, has_unfinished_line.then_some(&UNFINISHED_LINE_TIMEOUT)) == Ok(0);
        let ready: Vec<_> = polled.iter().map(|reader| !reader.revents().is_empty()).collect();
        if ready[0] {
            break;
        }
        for (pipe, &is_ready) in pipes.iter_mut().filter(|pipe| pipe.is_open).zip(&ready[1..]) {
            if is_ready {
                read_from(pipe);
            }
        }
        if timed_out {
            for pipe in &mut pipes {
                pipe.emit(pipe.buffered.len());
            }
        }
    }
    for pipe in &mut pipes {
        let mut waiting = rustix::io::ioctl_fionread(&pipe.reader).unwrap_or(0) as usize;
        while waiting > 0 && pipe.is_open {
            waiting = waiting.saturating_sub(read_from(pipe));
        }
        pipe.end_line();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_keeps_the_last_lines_as_a_terminal_shows_them() {
        let mut tail = Tail::default();
        for number in 0..10_000 {
            tail.push(format!("line {number}\r\n").as_bytes());
        }
        tail.push(b"10%\r50%\r100%\n\nbad \xff byte");
        let lines = tail.lines();
        assert!(
            lines.starts_with("line 9982\n") && lines.ends_with("line 9999\n100%\nbad \u{fffd} byte"),
            "{lines}"
        );
    }
}
