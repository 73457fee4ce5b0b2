//! Brings the worker's processes in line with the newest directive, and reports on them.

use std::ffi::OsString;
use std::io;
use std::net::{IpAddr, TcpListener};
use std::sync::Arc;

use parking_lot::Mutex;
use roundel_rendezvous::local::Seat;
use roundel_rendezvous::{Attempt, Directive, ExitCause, Host, Order, Report, Roster, Uplink};
use rustix::process::{Resource, Rlimit, Signal, WaitOptions, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::output::say;
use crate::process::Process;
use crate::reception::{Reception, Record};

/// What each slot runs.
pub(crate) struct Program {
    /// Never empty.
    pub(crate) command: Vec<OsString>,
    pub(crate) environment: Vec<(&'static str, OsString)>,
    pub(crate) tag_output: bool,
    pub(crate) announce_starts: bool,
}

/// What follows when the agent passes a signal on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Termination {
    /// Nothing. The pod's grace period is the user's to spend, and the kubelet ends it.
    Patient,
    /// SIGKILL, a few seconds later.
    Prompt,
}

#[derive(Clone, Copy)]
pub(crate) enum Ending {
    Complete,
    /// With the exit code of this worker's own failure, if it had one.
    Failed(Option<i32>),
    Signalled(Signal),
}

impl Ending {
    pub(crate) fn exit_code(self) -> u8 {
        match self {
            Self::Complete => 0,
            Self::Failed(code) => code.unwrap_or(1) as u8,
            Self::Signalled(signal) => 128 + signal.as_raw() as u8,
        }
    }
}

pub(crate) struct Supervisor {
    program: Program,
    termination: Termination,
    listeners: Vec<Arc<TcpListener>>,
    reception: Reception,
    changed: Arc<Notify>,
    report: watch::Sender<Report>,
    directives: watch::Receiver<Option<Directive>>,
    attempt: Attempt,
    finishing: bool,
    processes: Vec<Process>,
    signalled: Option<Signal>,
}

impl Supervisor {
    /// Binds a free port for each slot, so jobs that share a host's network never collide.
    pub(crate) fn new(
        program: Program,
        address: IpAddr,
        slots: u16,
        termination: Termination,
    ) -> io::Result<(Self, Uplink)> {
        // Each slot takes several descriptors here, and each rank one for every peer that it meets.
        let files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        let bind = |_| {
            let listener = TcpListener::bind((address, 0))?;
            rustix::net::listen(&listener, i32::MAX)?;
            Ok(Arc::new(listener))
        };
        let listeners: Vec<_> = (0..slots)
            .map(bind)
            .collect::<io::Result<_>>()
            .map_err(|error| io::Error::other(format!("cannot listen on {address}: {error}")))?;
        let ports =
            listeners.iter().map(|listener| Ok(listener.local_addr()?.port())).collect::<io::Result<_>>()?;
        let (report, reports) = watch::channel(Report::idle(Host { address, ports }));
        let (directives_sender, directives) = watch::channel(None);
        let changed = Arc::new(Notify::new());
        let supervisor = Self {
            program,
            termination,
            listeners,
            reception: Reception::open(changed.clone())?,
            changed,
            report,
            directives,
            attempt: Attempt(0),
            finishing: false,
            processes: Vec::new(),
            signalled: None,
        };
        Ok((supervisor, Uplink { reports, directives: directives_sender }))
    }

    pub(crate) async fn run(mut self) -> io::Result<Ending> {
        let mut children = signal(SignalKind::child())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        loop {
            self.reap();
            self.advance();
            let ending = self.obey()?;
            let wake_at = self.advance();
            self.publish();
            if let Some(ending) = ending {
                return Ok(ending);
            }
            tokio::select! {
                _ = children.recv() => {}
                _ = terminate.recv() => self.pass_on(Signal::TERM),
                _ = interrupt.recv() => self.pass_on(Signal::INT),
                Ok(()) = self.directives.changed() => {}
                () = self.changed.notified() => {}
                () = tokio::time::sleep_until(wake_at.unwrap_or_else(Instant::now)), if wake_at.is_some() => {}
            }
        }
    }

    /// As a container's first process the agent inherits every orphan, so it waits for any child.
    fn reap(&mut self) {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            self.processes.iter_mut().for_each(|process| process.reaped(pid, status));
        }
    }

    fn advance(&mut self) -> Option<Instant> {
        self.processes.iter_mut().filter_map(Process::advance).min()
    }

    fn pass_on(&mut self, signal: Signal) {
        self.reap();
        self.signalled = Some(signal);
        let insist = self.termination == Termination::Prompt;
        self.processes.iter_mut().for_each(|process| process.signal(signal, insist));
    }

    fn obey(&mut self) -> io::Result<Option<Ending>> {
        let idle = self.processes.iter().all(|process| process.exit().is_some());
        if let Some(signal) = self.signalled {
            return Ok(idle.then_some(Ending::Signalled(signal)));
        }
        let Some(Directive { order, .. }) = self.directives.borrow_and_update().clone() else {
            return Ok(None);
        };
        match order {
            Order::Run { attempt, roster, finishing } if attempt == self.attempt || idle => {
                if attempt != self.attempt {
                    self.start(attempt, &roster)?;
                }
                if finishing && !std::mem::replace(&mut self.finishing, true) {
                    self.processes.iter().for_each(Process::tell_finishing);
                }
            }
            Order::Exit { success: true } if idle => return Ok(Some(Ending::Complete)),
            Order::Exit { success: false } if idle => return Ok(Some(Ending::Failed(self.own_failure()))),
            _ => self.processes.iter_mut().for_each(Process::stop),
        }
        Ok(None)
    }

    fn start(&mut self, attempt: Attempt, roster: &Roster) -> io::Result<()> {
        (self.attempt, self.finishing) = (attempt, false);
        self.processes.clear();
        for (slot, listener) in self.listeners.iter().enumerate() {
            let seat = Seat { roster: roster.clone(), slot, session: 0 };
            if self.program.announce_starts {
                say(format_args!(
                    "roundel: starting rank {} of {}, attempt {attempt}",
                    seat.rank(),
                    seat.topology().size
                ));
            }
            let record = Arc::new(Mutex::new(Record::new(seat, listener.clone())));
            let ticket = self.reception.expect(&record)?;
            self.processes.push(Process::start(&self.program, record, &ticket, &self.changed));
        }
        Ok(())
    }

    fn own_failure(&self) -> Option<i32> {
        let mut exits = self.processes.iter().filter_map(Process::exit);
        exits.find(|exit| exit.code != 0 && exit.cause == ExitCause::Own).map(|exit| exit.code)
    }

    fn publish(&self) {
        self.report.send_if_modified(|report| {
            let processes = self.processes.iter().map(Process::report).collect();
            let new = Report {
                host: report.host.clone(),
                attempt: self.attempt,
                processes,
                leaving: self.signalled.is_some(),
            };
            std::mem::replace(report, new) != *report
        });
    }
}
