//! Does the I/O for one worker's [`Supervisor`]: it turns what happens into events, and takes the
//! actions that come back. It decides nothing, and is the same in a pod and under `horovodrun`.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use roundel_membership::supervisor::{
    Action, Event, KillCause, MAX_MISSED_HEARTBEATS, Mode, Outcome, Supervisor, Time,
};
use roundel_membership::{Directive, RankAssignment, Report, Slot};
use roundel_net::network;
use roundel_rendezvous::Connection;
use rustix::process::{Pid, WaitOptions, WaitStatus};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::{debug, error, info, trace, warn};

use crate::child::{self, Child};
use crate::child_events::{ChildEvent, ChildEvents, ChildId};
use crate::command::print_to_stderr;
use crate::local_server::LocalServer;
use crate::orphan_reaper::OrphanReaper;
use crate::peer_monitor::PeerMonitor;
use crate::ports::Ports;
use crate::program::Program;
use crate::protection::Protector;
use crate::signals::SignalListener;
use crate::socket_interface;

/// How long a signal or a directive waits for the messages that the processes sent before it.
const SENT_MESSAGES_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct EventLoop {
    supervisor: Supervisor,
    program: Program,
    mode: Mode,
    ports: Ports,
    /// By slot. A slot has none before its first start, and if its command could not be started.
    children: Vec<Option<Child>>,
    child_events: ChildEvents,
    local_server: LocalServer,
    peer_monitor: PeerMonitor,
    protector: Option<Protector>,
    /// A pod needs none, since its processes end with its container.
    orphan_reaper: Option<OrphanReaper>,
    reports: watch::Sender<Report>,
    directives: watch::Receiver<Option<Directive>>,
    /// Where the supervisor's monotonic time begins.
    created_at: Instant,
    outcome: Option<Outcome>,
}

impl EventLoop {
    /// Binds the worker's ports. The connection carries its reports out and its directives in.
    pub(crate) fn new(
        mut program: Program,
        address: IpAddr,
        slots: u16,
        mode: Mode,
    ) -> io::Result<(Self, Connection)> {
        network::allow_many_connections();
        let (ports, ping_socket) = Ports::bind(address, slots)?;
        socket_interface::set_defaults(&mut program, address);
        let supervisor = Supervisor::new(ports.host()?, mode);
        let (report_sender, reports) = watch::channel(supervisor.report().clone());
        let (directive_sender, directives) = watch::channel(None);
        let event_loop = Self {
            supervisor,
            protector: Protector::new(&program)?,
            program,
            mode,
            ports,
            children: (0..slots).map(|_| None).collect(),
            child_events: ChildEvents::new(),
            local_server: LocalServer::start()?,
            peer_monitor: PeerMonitor::new(ping_socket)?,
            orphan_reaper: (mode == Mode::Launcher).then(OrphanReaper::start).transpose()?,
            reports: report_sender,
            directives,
            created_at: Instant::now(),
            outcome: None,
        };
        Ok((event_loop, Connection { reports, directives: directive_sender }))
    }

    pub(crate) async fn run(mut self) -> io::Result<Outcome> {
        let mut child_exits = signal(SignalKind::child())?;
        let mut signals = SignalListener::new()?;
        loop {
            if let Some(outcome) = self.outcome {
                return Ok(outcome);
            }
            let deadline = self.supervisor.deadline().map(|deadline| self.created_at + deadline);
            let event = tokio::select! {
                Some((id, event)) = self.child_events.receiver.recv() => {
                    self.handle_child_event(id, event)?;
                    continue;
                }
                _ = child_exits.recv() => None,
                signal = signals.next() => Some(Event::Signal(signal)),
                Ok(()) = self.directives.changed() => {
                    self.directives.borrow_and_update().clone().map(Event::Directive)
                }
                silent = self.peer_monitor.changed() => Some(Event::PeersSilent(silent)),
                () = tokio::time::sleep_until(deadline.unwrap_or(self.created_at)), if deadline.is_some() => {
                    Some(Event::Timeout)
                }
            };
            // What the processes have done by now comes first. Otherwise one that has already failed by
            // itself could be signalled, and count as stopped, and one that has just said that it saves on
            // a stop could be ended with its work unsaved.
            if matches!(event, Some(Event::Signal(_) | Event::Directive(_))) {
                self.wait_for_sent_messages();
            }
            self.reap()?;
            self.handle_queued_child_events()?;
            if let Some(event) = event {
                self.handle(event)?;
            }
        }
    }

    /// Gives the supervisor an event, and then those that its actions lead to at once.
    fn handle(&mut self, event: Event) -> io::Result<()> {
        let mut events = VecDeque::from([event]);
        while let Some(event) = events.pop_front() {
            log_event(&event);
            if let (Event::Directive(directive), Some(protector)) = (&event, &mut self.protector) {
                protector.follow(directive);
            }
            let now = Time { monotonic: self.created_at.elapsed(), wall: roundel_rendezvous::now() };
            for action in self.supervisor.handle(event, now) {
                events.extend(self.take_action(action)?);
            }
        }
        Ok(())
    }

    fn take_action(&mut self, action: Action) -> io::Result<Option<Event>> {
        match action {
            Action::Start(slot, assignment) => return self.start(slot, &assignment),
            Action::Assign(slot, assignment) => {
                if let Some(child) = self.child(slot) {
                    child.assign(self.ports.listener(slot), &assignment);
                }
            }
            Action::Tell(slot, message) => {
                if let Some(child) = self.child(slot) {
                    debug!("telling slot {slot}: {message:?}");
                    child.tell(&message);
                }
            }
            Action::Signal(slot, signal, target) => {
                if let Some(child) = self.child(slot) {
                    info!("sending {signal} to slot {slot}");
                    child.signal(signal, target);
                }
            }
            Action::Kill(slot, cause) => {
                if let Some(child) = self.child(slot) {
                    kill(child, cause);
                }
            }
            Action::SkipOutput(slot) => {
                return Ok(self.child(slot).map(|child| Event::OutputEnded(slot, child.last_lines())));
            }
            Action::WatchPeers(peers) => return Ok(self.peer_monitor.watch(peers).map(Event::PeersSilent)),
            Action::Report(report) => _ = self.reports.send_replace(report),
            Action::Exit(outcome) => self.outcome = Some(outcome),
        }
        Ok(None)
    }

    fn child(&self, Slot(slot): Slot) -> Option<&Child> {
        self.children[slot].as_ref()
    }

    fn start(&mut self, slot: Slot, assignment: &RankAssignment) -> io::Result<Option<Event>> {
        let rank = assignment.rank();
        let size = assignment.membership.ranks().count();
        let attempt = self.supervisor.report().attempt;
        match self.mode {
            // `kubectl horovod logs` reads this line to learn whose output follows, so it is no log event.
            Mode::Pod { .. } => {
                print_to_stderr(format_args!("roundel: starting rank {rank} of {size}, attempt {attempt}"));
            }
            Mode::Launcher => info!("starting rank {rank} of {size} in slot {slot}"),
        }
        self.children[slot.0] = None;
        let events = self.child_events.new_sender(slot);
        let registration = self.local_server.register(events.clone())?;
        let mut command = self.program.command_for(assignment, self.mode);
        if let Some(protector) = &mut self.protector {
            command.envs(protector.variables_for(&self.program, assignment, attempt)?);
        }
        match Child::spawn(command, &self.program, assignment, registration, events) {
            Ok(child) => {
                self.children[slot.0] = Some(child);
                self.update_orphan_reaper();
                Ok(None)
            }
            Err(error) => {
                let reason = format!("cannot start {:?}: {error}", self.program.command[0]);
                error!("rank {rank} {reason}");
                Ok(Some(Event::StartFailed(slot, reason)))
            }
        }
    }

    fn wait_for_sent_messages(&self) {
        let deadline = std::time::Instant::now() + SENT_MESSAGES_TIMEOUT;
        for child in self.children.iter().flatten() {
            child.registration.wait_for_sent_messages(deadline);
        }
    }

    fn handle_queued_child_events(&mut self) -> io::Result<()> {
        for _ in 0..self.child_events.receiver.len() {
            if let Ok((id, event)) = self.child_events.receiver.try_recv() {
                self.handle_child_event(id, event)?;
            }
        }
        Ok(())
    }

    fn handle_child_event(&mut self, id: ChildId, event: ChildEvent) -> io::Result<()> {
        let slot = id.slot;
        let Some(child) = self.children[slot.0].as_mut().filter(|child| child.id == id) else {
            if let ChildEvent::Connected(channel) = event {
                channel.close();
            }
            return Ok(());
        };
        let event = match event {
            ChildEvent::Connected(channel) => {
                child.connect(channel);
                Event::Connected(slot)
            }
            ChildEvent::Message(message) => Event::Message(slot, message),
            ChildEvent::Disconnected => {
                child.disconnect();
                Event::Disconnected(slot)
            }
            ChildEvent::OutputEnded => Event::OutputEnded(slot, child.last_lines()),
        };
        self.handle(event)
    }

    fn reap(&mut self) -> io::Result<()> {
        let mut exits = Vec::new();
        for (pid, status) in self.wait_for_exited() {
            if let Some(child) = self.children.iter_mut().flatten().find(|child| child.pid() == Some(pid)) {
                child.clean_up();
                exits.push(Event::Exited(child.id.slot, child::exit_status(status)));
            }
        }
        self.update_orphan_reaper();
        exits.into_iter().try_for_each(|exit| self.handle(exit))
    }

    fn wait_for_exited(&self) -> Vec<(Pid, WaitStatus)> {
        match self.mode {
            // A container's first process inherits every orphan, so it waits for any child.
            Mode::Pod { .. } => {
                std::iter::from_fn(|| rustix::process::wait(WaitOptions::NOHANG).ok().flatten()).collect()
            }
            // The launcher's other children belong to other workers, or are ssh.
            Mode::Launcher => running_pids(&self.children)
                .filter_map(|pid| rustix::process::waitpid(Some(pid), WaitOptions::NOHANG).ok().flatten())
                .collect(),
        }
    }

    fn update_orphan_reaper(&mut self) {
        if let Some(orphan_reaper) = &mut self.orphan_reaper {
            orphan_reaper.watch(running_pids(&self.children));
        }
    }
}

fn running_pids(children: &[Option<Child>]) -> impl Iterator<Item = Pid> {
    children.iter().flatten().filter_map(Child::pid)
}

fn kill(child: &Child, cause: KillCause) {
    match cause {
        KillCause::IgnoredSignal => info!("killing slot {}, which has not exited", child.id.slot),
        KillCause::Frozen(rank) => {
            let reason =
                format!("rank {rank} has been frozen for {MAX_MISSED_HEARTBEATS} s, so it is killed");
            child.append_to_last_lines(&format!("roundel: {reason}"));
            warn!("{reason}");
        }
    }
    child.kill();
}

fn log_event(event: &Event) {
    match event {
        Event::Signal(signal) => info!("the agent has got {signal}"),
        Event::PeersSilent(silent) => info!("the peers that do not answer pings are now {silent:?}"),
        Event::Exited(slot, status) => info!("slot {slot} has ended with {status}"),
        Event::Directive(directive) => debug!("received {directive:?}"),
        Event::Connected(slot) => debug!("slot {slot} has connected"),
        Event::Disconnected(slot) => debug!("slot {slot} has disconnected"),
        Event::Message(slot, message) => trace!("slot {slot} says {message:?}"),
        Event::StartFailed(..) | Event::OutputEnded(..) | Event::Timeout => {}
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, PipeWriter};
    use std::net::Ipv4Addr;
    use std::sync::Arc;

    use roundel_membership::supervisor::{DEFAULT_GRACE_PERIOD, Signal};
    use roundel_membership::{Attempt, ExitCause, Order};

    use super::*;
    use crate::fixture::membership_of;
    use crate::output::{OutputSink, StreamId, Writer};

    impl OutputSink for PipeWriter {
        fn open(&self, _: StreamId) -> io::Result<Writer> {
            Ok(Box::new(self.try_clone()?))
        }
    }

    #[tokio::test]
    async fn a_pod_passes_sigterm_on_and_reports_the_exit_before_it_ends() {
        let script = "exec 2>/dev/null; trap 'echo term; exit 3' TERM; echo up; while :; do sleep 0.05; done";
        let (output, sink) = io::pipe().unwrap();
        let program = Program::new(["sh", "-c", script].map(Into::into).into(), Vec::new(), Arc::new(sink));
        let mode = Mode::Pod { grace_period: DEFAULT_GRACE_PERIOD };
        let (event_loop, connection) = EventLoop::new(program, Ipv4Addr::LOCALHOST.into(), 1, mode).unwrap();
        let membership = membership_of(connection.reports.borrow().host.clone());
        let order = Order::Run { attempt: Attempt(1), incarnation: 0, membership, finishing: false };
        connection.direct(Directive { revision: 1, order });
        std::thread::spawn(move || {
            if BufReader::new(output).lines().next().is_some() {
                crate::signals::raise(Signal::Terminate);
            }
        });

        assert_eq!(event_loop.run().await.unwrap(), Outcome::Signalled(Signal::Terminate));
        let report = connection.reports.borrow();
        let exit = report.processes[0].exit.as_ref().unwrap();
        assert!(report.leaving);
        assert_eq!((exit.code, exit.cause, &*exit.last_lines), (3, ExitCause::Stopped, "up\nterm"));
    }
}
