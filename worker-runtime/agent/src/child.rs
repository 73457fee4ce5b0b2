//! One training process as the system sees it: its process group, its output and its connection.

use std::io::{self, PipeWriter};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;

use parking_lot::Mutex;
use roundel_membership::supervisor::{self, ExitStatus, SignalTarget};
use roundel_membership::{AgentEvent, RankAssignment};
use roundel_rendezvous::local::{Channel, TOKEN_VARIABLE};
use rustix::process::{Pid, Signal, WaitStatus};

use crate::call;
use crate::child_events::{ChildEvent, ChildEventSender, ChildId};
use crate::local_server::Registration;
use crate::output::{self, OutputPipe, StreamId, StreamKind, Tail};
use crate::program::Program;
use crate::signals::system_signal;

pub(crate) struct Child {
    pub(crate) id: ChildId,
    /// `None` once it has been reaped, because the system may then reuse its id.
    running: Option<Running>,
    channel: Option<Arc<Channel>>,
    tail: Arc<Mutex<Tail>>,
    pub(crate) registration: Registration,
}

struct Running {
    /// The id of the process, and of its process group.
    pid: Pid,
    /// Closing this tells the thread that forwards the output to finish.
    _alive: PipeWriter,
}

impl Child {
    /// The caller must reap the process, and then call [`Self::clean_up`].
    pub(crate) fn spawn(
        mut command: Command,
        program: &Program,
        assignment: &RankAssignment,
        registration: Registration,
        events: ChildEventSender,
    ) -> io::Result<Self> {
        let id = events.child;
        let (rank, size) = (assignment.rank(), assignment.topology().size);
        let stream = |kind| StreamId { rank, size, kind };
        let (stdout, stdout_writer) = io::pipe()?;
        let (stderr, stderr_writer) = io::pipe()?;
        let pipes = vec![
            OutputPipe::new(stdout, program.output.open(stream(StreamKind::Stdout))?),
            OutputPipe::new(stderr, program.output.open(stream(StreamKind::Stderr))?),
        ];
        let (exited, alive) = io::pipe()?;
        let tail = Arc::<Mutex<Tail>>::default();
        let shared_tail = tail.clone();
        std::thread::Builder::new().name("roundel-output".into()).spawn(move || {
            output::forward(pipes, &exited, |bytes| shared_tail.lock().push(bytes));
            events.send(ChildEvent::OutputEnded);
        })?;
        let stdin = match program.call.clone() {
            Some(call) => call::deliver(call, program.output.clone(), stream(StreamKind::Result))?.into(),
            None => Stdio::null(),
        };
        command.env(TOKEN_VARIABLE, &registration.token);
        command.stdin(stdin).stdout(stdout_writer).stderr(stderr_writer).process_group(0);
        die_with_parent(&mut command);
        let running = Some(Running { pid: Pid::from_child(&command.spawn()?), _alive: alive });
        Ok(Self { id, running, channel: None, tail, registration })
    }

    /// The id of the process and of its group, until it has been reaped.
    pub(crate) fn pid(&self) -> Option<Pid> {
        self.running.as_ref().map(|running| running.pid)
    }

    pub(crate) fn connect(&mut self, channel: Arc<Channel>) {
        if self.running.is_some() {
            self.channel = Some(channel);
        } else {
            channel.close();
        }
    }

    pub(crate) fn disconnect(&mut self) {
        self.channel = None;
    }

    pub(crate) fn assign(&self, listener: &TcpListener, assignment: &RankAssignment) {
        if let Some(channel) = &self.channel
            && channel.send_assignment(listener, assignment).is_err()
        {
            channel.close();
        }
    }

    pub(crate) fn tell(&self, message: &AgentEvent) {
        if let Some(channel) = &self.channel {
            // If this fails, the process has disconnected or is frozen, and the supervisor will hear of it.
            let _ = channel.send(message);
        }
    }

    pub(crate) fn signal(&self, signal: supervisor::Signal, target: SignalTarget) {
        let signal = system_signal(signal);
        // Not every system tells which process is at the other end of a socket.
        match (target, self.channel.as_ref().and_then(|channel| channel.peer())) {
            (SignalTarget::ConnectedProcess, Some(pid)) => _ = rustix::process::kill_process(pid, signal),
            _ => self.signal_group(signal),
        }
    }

    pub(crate) fn kill(&self) {
        self.signal_group(Signal::KILL);
    }

    fn signal_group(&self, signal: Signal) {
        if let Some(pid) = self.pid() {
            let _ = rustix::process::kill_process_group(pid, signal);
        }
    }

    /// Ends what a reaped process has left. Its children, such as data loaders, hold its sockets open
    /// and would outlive a restart.
    pub(crate) fn clean_up(&mut self) {
        self.kill();
        self.running = None;
        if let Some(channel) = &self.channel {
            channel.close();
        }
    }

    /// Adds a line of the agent's to the process's last lines, which the job's status may show.
    pub(crate) fn append_to_last_lines(&self, line: &str) {
        self.tail.lock().push(format!("{line}\n").as_bytes());
    }

    pub(crate) fn last_lines(&self) -> String {
        self.tail.lock().lines()
    }
}

pub(crate) fn exit_status(status: WaitStatus) -> ExitStatus {
    let Some(number) = status.terminating_signal() else {
        return ExitStatus::Code(status.exit_status().unwrap_or(1));
    };
    let name = signal_hook::low_level::signal_name(number);
    ExitStatus::Signal { number, name: name.map_or_else(|| format!("signal {number}"), String::from) }
}

/// Has the kernel kill the command when the thread that started it ends.
#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "the call must be made between fork and exec")]
pub(crate) fn die_with_parent(command: &mut Command) {
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn die_with_parent(_: &mut Command) {}
