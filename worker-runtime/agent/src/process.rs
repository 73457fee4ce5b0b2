//! One training process, from its start to its entry in the report.

use std::io::{self, PipeWriter};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use roundel_membership::{AgentEvent, RankAssignment};
use roundel_membership::{Exit, ExitCause, Rank};
use roundel_rendezvous::local::TOKEN_VARIABLE;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::heartbeat::SILENT_AFTER_TICKS;
use crate::last_save::Allowance;
use crate::output::{self, Kind, Source, Stream};
use crate::program::Program;
use crate::reception::Record;
use crate::supervisor::Setting;

/// From SIGTERM to SIGKILL.
const KILL_AFTER: Duration = Duration::from_secs(5);
/// A process that is already exiting gets this long unsignalled. It may be the one that failed
/// first, and a signal would replace its exit code.
const LEAVE_WITHIN: Duration = Duration::from_secs(10);
/// For the next commit. The rendezvous gives up on a worker a little later, unless that has rank 0.
const SAVE_WITHIN: Duration = Duration::from_secs(20);
/// Rank 0's time to save is extended by this much, again and again.
const SAVE_EXTENSION: Duration = Duration::from_secs(2);
/// What a shell returns for a command that it cannot start.
pub(crate) const CANNOT_START: i32 = 127;

enum State {
    Running(Stop),
    /// It has exited, but its last output and notes may be unread.
    Draining(Exit),
    Ended(Exit),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stop {
    NotAsked,
    TerminateAt(Instant),
    Requested { terminate_at: Option<Instant> },
    Signalled { kill_at: Option<Instant> },
}

pub(crate) struct Process {
    rank: Rank,
    pid: Option<Pid>,
    state: State,
    record: Arc<Mutex<Record>>,
    /// When it was first dismissed, and the step that it had saved by then.
    dismissal: Option<(Instant, Option<u64>)>,
    /// Closing this tells the thread that copies its output to finish.
    alive: Option<PipeWriter>,
    output_ended: Arc<AtomicBool>,
}

impl Process {
    /// A command that cannot start is a process that failed at once.
    pub(crate) fn start(
        program: &Program,
        setting: Setting,
        record: Arc<Mutex<Record>>,
        ticket: &str,
        changed: &Arc<Notify>,
    ) -> Self {
        let assignment = record.lock().assignment.clone();
        let state = State::Running(Stop::NotAsked);
        let mut process = Self {
            rank: assignment.rank(),
            pid: None,
            state,
            record,
            dismissal: None,
            alive: None,
            output_ended: Arc::default(),
        };
        if let Err(error) = process.spawn(program, &assignment, setting, ticket, changed.clone()) {
            let last_lines = format!("cannot start {:?}: {error}", program.command[0]);
            output::say(format_args!("roundel: rank {} {last_lines}", process.rank));
            let exit = Exit {
                code: CANNOT_START,
                reason: None,
                cause: ExitCause::Own,
                at: roundel_rendezvous::now(),
                last_lines,
            };
            process.signal_group(Signal::KILL);
            process.state = State::Ended(exit);
        }
        process
    }

    fn spawn(
        &mut self,
        program: &Program,
        assignment: &RankAssignment,
        setting: Setting,
        ticket: &str,
        changed: Arc<Notify>,
    ) -> io::Result<()> {
        let (stdout, stdout_writer) = io::pipe()?;
        let (stderr, stderr_writer) = io::pipe()?;
        let (exited, alive) = io::pipe()?;
        self.alive = Some(alive);
        let size = assignment.topology().size;
        let source = |kind| Source { rank: assignment.rank(), size, kind };
        let streams = vec![
            Stream::new(stdout, program.outlet.open(source(Kind::Stdout))?),
            Stream::new(stderr, program.outlet.open(source(Kind::Stderr))?),
        ];
        let stdin = match program.call.clone() {
            Some(call) => crate::call::deliver(call, program.outlet.clone(), source(Kind::Result))?.into(),
            None => Stdio::null(),
        };
        let mut command = Command::new(&program.command[0]);
        command.args(&program.command[1..]).envs(program.environment.iter().cloned());
        // With torchrun's mark, `init` would take that for the innermost launcher.
        command.envs(program.variables_for(assignment, setting)).env_remove("TORCHELASTIC_RUN_ID");
        command.env(TOKEN_VARIABLE, ticket).stdin(stdin).stdout(stdout_writer).stderr(stderr_writer);
        die_with_parent(&mut command);
        // The supervisor reaps every child, this one too.
        self.pid = Some(Pid::from_child(&command.process_group(0).spawn()?));

        let (record, ended) = (self.record.clone(), self.output_ended.clone());
        std::thread::Builder::new().spawn(move || {
            output::pump(streams, &exited, |bytes| record.lock().tail.push(bytes));
            ended.store(true, Ordering::SeqCst);
            changed.notify_one();
        })?;
        Ok(())
    }

    /// Its process group, until that has been killed.
    pub(crate) fn group(&self) -> Option<Pid> {
        self.pid.filter(|_| matches!(self.state, State::Running(_)))
    }

    pub(crate) fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock()
    }

    /// Kills a process that is frozen, since its peers would wait for it for ever.
    pub(crate) fn check_pulse(&mut self) {
        let mut record = self.record();
        record.missed_pulses = if record.channel.is_some() { record.missed_pulses + 1 } else { 0 };
        if record.missed_pulses == SILENT_AFTER_TICKS {
            let verdict = format!(
                "roundel: rank {} has been frozen for {SILENT_AFTER_TICKS} s, so it is killed",
                record.assignment.rank()
            );
            record.tail.push(format!("{verdict}\n").as_bytes());
            output::say(format_args!("{verdict}"));
            self.signal_group(Signal::KILL);
        }
    }

    /// Ends the process within a bounded time, unless it already has a signal to answer.
    pub(crate) fn stop(&mut self) {
        if matches!(self.state, State::Running(Stop::NotAsked)) && !self.dismiss(true) {
            let leaving = self.record.lock().left_at.is_some();
            let due = Instant::now() + if leaving { LEAVE_WITHIN } else { Duration::ZERO };
            self.state = State::Running(Stop::TerminateAt(due));
        }
    }

    /// Asks the process to save its next commit and exit, and with `insist` stops it a little later.
    /// Returns `false` if it keeps no checkpoints.
    pub(crate) fn dismiss(&mut self, insist: bool) -> bool {
        let State::Running(stop @ (Stop::NotAsked | Stop::Requested { .. })) = &mut self.state else {
            return false;
        };
        let record = self.record.lock();
        let told = record.dismissible && record.tell(&AgentEvent::StopRequested);
        if told {
            *stop = Stop::Requested { terminate_at: insist.then(|| Instant::now() + SAVE_WITHIN) };
            self.dismissal.get_or_insert((Instant::now(), record.checkpoints.saved.map(|(step, _)| step)));
        }
        told
    }

    /// Puts off the signal for a dismissed rank 0, while `allowance` covers its last save.
    pub(crate) fn extend_save(&mut self, allowance: Allowance) {
        let record = self.record.lock();
        if let State::Running(Stop::Requested { terminate_at: Some(due) }) = &mut self.state
            && let Some((since, saved_before)) = self.dismissal
            && record.saves_on_stop()
            && allowance.covers(since.elapsed(), saved_before, &record.checkpoints)
        {
            *due = (Instant::now() + SAVE_EXTENSION).max(*due);
        }
    }

    /// Reaps this process alone, if it has exited.
    pub(crate) fn reap(&mut self) {
        if let (State::Running(_), Some(pid)) = (&self.state, self.pid)
            && let Ok(Some((pid, status))) = rustix::process::waitpid(Some(pid), WaitOptions::NOHANG)
        {
            self.reaped(pid, status);
        }
    }

    /// Sends `signal`, and with `insist` SIGKILL a little later.
    pub(crate) fn signal(&mut self, signal: Signal, insist: bool) {
        if let State::Running(stop) = &mut self.state {
            let deadline = if let Stop::Signalled { kill_at } = *stop { kill_at } else { None };
            *stop = Stop::Signalled {
                kill_at: insist.then(|| deadline.unwrap_or_else(|| Instant::now() + KILL_AFTER)),
            };
            // The operator's order to stop can outrun the kubelet's SIGTERM for the same deletion.
            // The process then has its signal, and is owed the pod's grace period.
            if signal == Signal::TERM && !insist && deadline.is_some() {
                return;
            }
            // A script that handles SIGTERM, say to save its model, crashes if its data loaders
            // die of it. So the whole group gets it only if no process has called `init`.
            let trainer = self.record.lock().channel.as_ref().and_then(|channel| channel.peer());
            match trainer.filter(|_| signal == Signal::TERM) {
                Some(trainer) => _ = rustix::process::kill_process(trainer, signal),
                None => self.signal_group(signal),
            }
        } else {
            // Whoever reads the output may never do so.
            self.output_ended.store(true, Ordering::SeqCst);
        }
    }

    fn signal_group(&self, signal: Signal) {
        if let Some(pid) = self.pid {
            let _ = rustix::process::kill_process_group(pid, signal);
        }
    }

    /// Takes note of a reaped child, if it is this process.
    pub(crate) fn reaped(&mut self, pid: Pid, status: WaitStatus) {
        let State::Running(stop) = self.state else { return };
        if self.pid != Some(pid) {
            return;
        }
        // Its children, such as data loaders, hold its sockets open and would outlive a restart.
        self.signal_group(Signal::KILL);
        let signal = status.terminating_signal();
        let obeyed = matches!(stop, Stop::Signalled { .. })
            || (matches!(stop, Stop::Requested { .. }) && status.exit_status() == Some(0));
        let exit = Exit {
            code: status.exit_status().or(signal.map(|signal| 128 + signal)).unwrap_or(1),
            reason: signal.map(signal_name),
            cause: if obeyed { ExitCause::Stopped } else { ExitCause::Own },
            at: roundel_rendezvous::now(),
            last_lines: String::new(),
        };
        (self.state, self.alive) = (State::Draining(exit), None);
        self.record.lock().channel.iter().for_each(|channel| channel.close());
    }

    /// Does what is due, and returns when more will be.
    pub(crate) fn advance(&mut self) -> Option<Instant> {
        let now = Instant::now();
        match &mut self.state {
            State::Running(
                Stop::TerminateAt(due)
                | Stop::Requested { terminate_at: Some(due) }
                | Stop::Signalled { kill_at: Some(due) },
            ) if now < *due => {
                return Some(*due);
            }
            State::Running(Stop::TerminateAt(_) | Stop::Requested { terminate_at: Some(_) }) => {
                self.signal(Signal::TERM, true);
                return self.advance();
            }
            State::Running(Stop::Signalled { kill_at: Some(_) }) => self.signal_group(Signal::KILL),
            State::Draining(exit) => {
                let mut record = self.record.lock();
                if !self.output_ended.load(Ordering::SeqCst) || record.channel.is_some() {
                    return None;
                }
                let cause = exit.cause.max(record.foretold);
                let at = record.left_at.map_or(exit.at, |left_at| left_at.min(exit.at));
                self.state =
                    State::Ended(Exit { cause, at, last_lines: record.tail.lines(), ..exit.clone() });
            }
            State::Running(_) | State::Ended(_) => {}
        }
        None
    }

    pub(crate) fn exit(&self) -> Option<&Exit> {
        if let State::Ended(exit) = &self.state { Some(exit) } else { None }
    }

    pub(crate) fn report(&self) -> roundel_membership::Process {
        let record = self.record();
        roundel_membership::Process {
            rank: record.assignment.rank(),
            connect_problem: record.connect_problem.clone(),
            exit: self.exit().cloned(),
            progress: record.progress,
            throughput: record.throughput,
            checkpoints: record.checkpoints.clone(),
            saves_on_stop: record.saves_on_stop(),
            diagnosis: record.diagnosis.clone(),
        }
    }
}

fn signal_name(number: i32) -> String {
    signal_hook::low_level::signal_name(number).map_or_else(|| format!("signal {number}"), String::from)
}

#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "the call must be made between fork and exec")]
pub(crate) fn die_with_parent(command: &mut Command) {
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn die_with_parent(_: &mut Command) {}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::net::{Ipv4Addr, TcpListener};

    use roundel_membership::{Host, Membership, MembershipId, MembershipKey};

    use super::*;
    use crate::output::{Outlet, Sink};

    impl Outlet for PipeWriter {
        fn open(&self, _: Source) -> io::Result<Sink> {
            Ok(Box::new(self.try_clone()?))
        }
    }

    fn shell_in_a_pod(script: &str) -> (Process, impl Iterator<Item = String> + use<>) {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let address = listener.local_addr().unwrap();
        let membership = Membership {
            membership_id: MembershipId(1),
            key: MembershipKey(Vec::new()),
            hosts: vec![Host { address: address.ip(), ports: vec![address.port()] }],
            position: 0,
            elastic: None,
            checkpointed: false,
            saved_step: None,
        };
        let record = Record::new(
            RankAssignment { membership, slot: 0, session: 0, order: Vec::new() },
            Arc::new(listener),
        );
        let (output, outlet) = io::pipe().unwrap();
        let program = Program {
            command: ["sh", "-c", script].map(Into::into).into(),
            environment: Vec::new(),
            hostname: None,
            call: None,
            outlet: Arc::new(outlet),
        };
        let process = Process::start(&program, Setting::Pod, Arc::new(record.into()), "", &Arc::default());
        (process, BufReader::new(output).lines().map(Result::unwrap))
    }

    #[test]
    fn the_kubelets_sigterm_after_an_order_to_stop_lifts_the_deadline_and_is_not_sent_again() {
        // A shell runs pending traps by number, so a second SIGTERM would show before the last line.
        let traps = "trap 'echo term' TERM; trap 'echo last' WINCH";
        let (mut process, mut lines) =
            shell_in_a_pod(&format!("exec 2>/dev/null; {traps}; echo up; while :; do sleep 0.05; done"));
        assert_eq!(lines.next().unwrap(), "up");
        process.stop();
        assert!(process.advance().is_some());
        assert_eq!(lines.next().unwrap(), "term");

        process.signal(Signal::TERM, false);
        assert_eq!(process.advance(), None);
        process.signal_group(Signal::WINCH);
        assert_eq!(lines.next().unwrap(), "last");
        process.signal_group(Signal::KILL);
    }
}
