//! Brings the worker's processes in line with the newest directive, and reports on them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use roundel_membership::{AgentEvent, RankAssignment};
use roundel_membership::{Attempt, Directive, ExitCause, Host, Membership, Order, Report};
use roundel_rendezvous::{Connection, network};
use rustix::process::{Signal, WaitOptions};
use socket2::Socket;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, MissedTickBehavior};

use crate::heartbeat::Heartbeat;
use crate::last_save::{Allowance, DEFAULT_GRACE_PERIOD};
use crate::output::say;
use crate::ports::{self, Ports};
use crate::process::Process;
use crate::program::Program;
use crate::reception::{Reception, Record};
use crate::warden::Warden;

const TICK: Duration = Duration::from_secs(1);

/// Where the supervisor runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Setting {
    /// As a container's first process. The grace period is the user's to spend, and the kubelet ends it.
    Pod,
    /// Beside others in one launcher. SIGKILL follows a few seconds after a signal.
    Launcher,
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
    setting: Setting,
    grace_period: Duration,
    listeners: Vec<Arc<TcpListener>>,
    _reservation: Socket,
    /// A pod has none, since its processes end with its container.
    warden: Option<Warden>,
    heartbeat: Heartbeat,
    reception: Reception,
    changed: Arc<Notify>,
    report: watch::Sender<Report>,
    directives: watch::Receiver<Option<Directive>>,
    /// The attempt and the life of the processes.
    start: (Attempt, u64),
    membership: Option<Membership>,
    /// The revision of the directive that `membership` is from.
    running: Option<u64>,
    finishing: bool,
    processes: Vec<Process>,
    signalled: Option<Signal>,
    /// SIGTERM has come, but the processes are left to reach their next commit.
    holding_back: bool,
}

impl Supervisor {
    /// With an unspecified `address` it listens on all, and reports loopback.
    pub(crate) fn new(
        mut program: Program,
        address: IpAddr,
        slots: u16,
        setting: Setting,
    ) -> io::Result<(Self, Connection)> {
        network::allow_many_connections();
        let Ports { listeners, pings, reservation } = ports::bind(address, slots)?;
        crate::interface::announce(&mut program, address);
        let address = if address.is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { address };
        let ports =
            listeners.iter().map(|listener| Ok(listener.local_addr()?.port())).collect::<io::Result<_>>()?;
        let (report, reports) = watch::channel(Report::idle(Host { address, ports }));
        let (directives_sender, directives) = watch::channel(None);
        let changed = Arc::new(Notify::new());
        let supervisor = Self {
            program,
            setting,
            grace_period: DEFAULT_GRACE_PERIOD,
            listeners,
            _reservation: reservation,
            warden: (setting == Setting::Launcher).then(Warden::start).transpose()?,
            heartbeat: Heartbeat::new(pings)?,
            reception: Reception::open(changed.clone())?,
            changed,
            report,
            directives,
            start: (Attempt(0), 0),
            membership: None,
            running: None,
            finishing: false,
            processes: Vec::new(),
            signalled: None,
            holding_back: false,
        };
        Ok((supervisor, Connection { reports, directives: directives_sender }))
    }

    pub(crate) fn with_grace_period(self, grace_period: Duration) -> Self {
        Self { grace_period, ..self }
    }

    pub(crate) async fn run(mut self) -> io::Result<Ending> {
        let mut children = signal(SignalKind::child())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            self.reap();
            self.advance();
            let ending = self.obey()?;
            let wake_at = self.advance();
            self.brief_warden();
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
                () = self.heartbeat.listen() => {}
                _ = ticks.tick(), if self.membership.is_some() => {
                    self.heartbeat.tick();
                    // Only the processes of an elastic job send pulses.
                    if self.membership.as_ref().is_some_and(|membership| membership.elastic.is_some()) {
                        self.processes.iter_mut().for_each(Process::check_pulse);
                    }
                }
                () = tokio::time::sleep_until(wake_at.unwrap_or_else(Instant::now)), if wake_at.is_some() => {}
            }
        }
    }

    fn reap(&mut self) {
        if self.setting == Setting::Launcher {
            return self.processes.iter_mut().for_each(Process::reap);
        }
        // A container's first process inherits every orphan, so it waits for any child.
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            self.processes.iter_mut().for_each(|process| process.reaped(pid, status));
        }
    }

    fn brief_warden(&mut self) {
        if let Some(warden) = &mut self.warden {
            warden.watch(self.processes.iter().filter_map(Process::group));
        }
    }

    fn advance(&mut self) -> Option<Instant> {
        let is_pod = self.setting == Setting::Pod;
        let allowance = Allowance {
            grace_period: self.grace_period,
            outlasts_failures: is_pod,
            awaits_commit: is_pod && !self.heartbeat.silent().iter().any(|silence| silence.overdue),
        };
        self.processes.iter_mut().for_each(|process| process.extend_save(allowance));
        self.processes.iter_mut().filter_map(Process::advance).min()
    }

    fn pass_on(&mut self, signal: Signal) {
        self.reap();
        let is_notice =
            self.signalled.replace(signal).is_none() && signal == Signal::TERM && !self.abandoned();
        self.holding_back = is_notice
            && self.setting == Setting::Pod
            && self.processes.iter().all(|process| process.record().leaves_by_itself());
        if self.holding_back {
            self.processes
                .iter()
                .for_each(|process| _ = process.record().tell(&AgentEvent::TerminationNotice));
        } else {
            self.end_processes(signal, is_notice);
        }
    }

    fn end_processes(&mut self, signal: Signal, let_them_save: bool) {
        self.holding_back = false;
        let insist = self.setting == Setting::Launcher;
        for process in &mut self.processes {
            if !(let_them_save && process.dismiss(insist)) {
                process.signal(signal, insist);
            }
        }
    }

    /// Whether the processes would wait in vain for a membership that lets them go.
    fn abandoned(&self) -> bool {
        self.membership.as_ref().is_some_and(|membership| membership.elastic.is_some())
            && self.directives.borrow().as_ref().is_some_and(|directive| directive.order == Order::Abandon)
    }

    fn obey(&mut self) -> io::Result<Option<Ending>> {
        let idle = self.processes.iter().all(|process| process.exit().is_some());
        if let Some(signal) = self.signalled.filter(|_| idle) {
            return Ok(Some(Ending::Signalled(signal)));
        }
        let is_due = |directive: &&Directive| self.running != Some(directive.revision);
        let Some(Directive { revision, order }) =
            self.directives.borrow_and_update().as_ref().filter(is_due).cloned()
        else {
            return Ok(None);
        };
        match order {
            Order::Run { attempt, incarnation, membership, finishing }
                if (attempt, incarnation) == self.start || idle =>
            {
                if (attempt, incarnation) != self.start {
                    self.start(attempt, incarnation, &membership)?;
                } else if self.membership.as_ref() != Some(&membership) {
                    self.processes.iter().for_each(|process| process.record().reseat(&membership));
                }
                // A launcher cannot replace a host of a fixed-size job, so it waits for one that is paused.
                let can_replace = membership.elastic.is_some() || self.setting == Setting::Pod;
                if can_replace && self.membership.as_ref() != Some(&membership) {
                    self.heartbeat.watch(&membership);
                }
                (self.membership, self.running) = (Some(membership), Some(revision));
                if finishing && !std::mem::replace(&mut self.finishing, true) {
                    self.processes.iter().for_each(|process| process.record().tell_finishing());
                }
            }
            Order::Exit { success: true } if idle => return Ok(Some(Ending::Complete)),
            Order::Exit { success: false } if idle => return Ok(Some(Ending::Failed(self.own_failure()))),
            // A pod can outlive its job, if that was deleted without its dependents.
            Order::Abandon if idle => {
                let mut exits = self.processes.iter().filter_map(Process::exit);
                let is_done = !self.processes.is_empty() && exits.all(|exit| exit.code == 0);
                return Ok(Some(if is_done { Ending::Complete } else { Ending::Failed(self.own_failure()) }));
            }
            order if self.holding_back => self.end_processes(Signal::TERM, order != Order::Abandon),
            Order::Abandon => {}
            _ => self.processes.iter_mut().for_each(Process::stop),
        }
        Ok(None)
    }

    fn start(&mut self, attempt: Attempt, incarnation: u64, membership: &Membership) -> io::Result<()> {
        (self.start, self.finishing) = ((attempt, incarnation), false);
        self.processes.clear();
        for (slot, listener) in self.listeners.clone().into_iter().enumerate() {
            let assignment =
                RankAssignment { membership: membership.clone(), slot, session: 0, order: Vec::new() };
            if self.setting == Setting::Pod {
                say(format_args!(
                    "roundel: starting rank {} of {}, attempt {attempt}",
                    assignment.rank(),
                    assignment.topology().size
                ));
            }
            let record = Arc::new(Mutex::new(Record::new(assignment, listener)));
            let ticket = self.reception.expect(&record)?;
            self.processes.push(Process::start(&self.program, self.setting, record, &ticket, &self.changed));
            self.brief_warden();
        }
        Ok(())
    }

    fn own_failure(&self) -> Option<i32> {
        let mut exits = self.processes.iter().filter_map(Process::exit);
        exits.find(|exit| exit.code != 0 && exit.cause < ExitCause::PeerLost).map(|exit| exit.code)
    }

    fn publish(&self) {
        self.report.send_if_modified(|report| {
            let processes = self.processes.iter().map(Process::report).collect();
            let new = Report {
                host: report.host.clone(),
                attempt: self.start.0,
                incarnation: self.start.1,
                processes,
                leaving: self.signalled.is_some(),
                silent: self.heartbeat.silent(),
            };
            std::mem::replace(report, new) != *report
        });
    }
}
