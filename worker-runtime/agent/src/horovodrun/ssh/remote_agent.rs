//! The other host's end: an agent that lives for as long as its standard input is open.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use roundel_config::Environment;
use roundel_membership::supervisor::Mode;
use roundel_membership::{Directive, Order, Report};
use roundel_net::{framing, network};
use roundel_rendezvous::Connection;
use tokio::sync::watch;
use tracing::warn;

use super::protocol::{GREETING, LaunchSpec, MAX_MESSAGE_BYTES, MAX_RAW_BYTES, ToAgent, ToLauncher, VERSION};
use crate::command::init_logging;
use crate::event_loop::EventLoop;
use crate::output::{OutputSink, StreamId, Writer};
use crate::program::{Program, environment_with};
use crate::signals;

const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);

/// `roundel-agent remote`. Returns its exit code.
pub(crate) async fn run_remote_agent(environment: &Environment) -> io::Result<u8> {
    writeln!(io::stdout(), "\n{GREETING}{VERSION}")?;
    let LaunchSpec { command, variables, working_folder, hostname, slots, interfaces, has_call } =
        framing::read(io::stdin().lock(), MAX_MESSAGE_BYTES)?;
    let call = has_call.then(|| framing::read_bytes(io::stdin().lock(), MAX_RAW_BYTES)).transpose()?;
    init_logging(&environment_with(&variables));
    if let Err(error) = std::env::set_current_dir(&working_folder) {
        warn!("cannot enter {working_folder:?}, so the processes start in the home folder: {error}");
    }
    let (address, launcher) = match interfaces {
        Some(names) => (network::address_of(&names)?, None),
        None => SshEndpoints::find(environment).map(|ends| (ends.agent, Some(ends.launcher)))?,
    };
    let mut program = Program::new(command, variables, Arc::new(LauncherSink));
    program.hostname = Some(hostname);
    program.call = call.map(Arc::from);

    let (event_loop, connection) = EventLoop::new(program, address, slots, Mode::Launcher)?;
    let translation = Arc::new(LoopbackTranslation { launcher, originals: Mutex::default() });
    let sending = send_reports(connection.reports.clone(), translation.clone());
    let receiving = tokio::task::spawn_blocking(move || receive_messages(&connection, &translation));
    // If the launcher is gone, the event loop is dropped, and its orphan reaper ends the processes.
    tokio::select! {
        outcome = event_loop.run() => Ok(outcome?.exit_code()),
        _ = receiving => Ok(1),
        Err(error) = sending => Err(error),
    }
}

/// Returns when the launcher has closed the connection.
fn receive_messages(connection: &Connection, translation: &LoopbackTranslation) {
    while let Ok(message) = framing::read(io::stdin().lock(), MAX_MESSAGE_BYTES) {
        match message {
            ToAgent::Directive(directive) => connection.direct(translation.apply(directive)),
            ToAgent::Signal(signal) => signals::raise(signal),
        }
    }
}

/// The launcher expects a report as the first message.
async fn send_reports(
    mut reports: watch::Receiver<Report>,
    translation: Arc<LoopbackTranslation>,
) -> io::Result<Infallible> {
    reports.mark_changed();
    loop {
        let message = match tokio::time::timeout(KEEP_ALIVE_INTERVAL, reports.changed()).await {
            Ok(_) => ToLauncher::Report(translation.undo(reports.borrow_and_update().clone())),
            Err(_) => ToLauncher::KeepAlive,
        };
        tokio::task::spawn_blocking(move || send(&message, None)).await??;
    }
}

fn send(message: &ToLauncher, raw_bytes: Option<&[u8]>) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    framing::write(&mut stdout, message)?;
    if let Some(bytes) = raw_bytes {
        framing::write_bytes(&mut stdout, bytes)?;
    }
    stdout.flush()
}

/// Sends the processes' output to the launcher.
struct LauncherSink;

impl OutputSink for LauncherSink {
    fn open(&self, stream: StreamId) -> io::Result<Writer> {
        Ok(Box::new(LauncherWriter(stream)))
    }
}

struct LauncherWriter(StreamId);

impl Write for LauncherWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        send(&ToLauncher::Output(self.0), Some(bytes)).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The two ends of the ssh connection, which are on a network that is known to join the two hosts.
struct SshEndpoints {
    launcher: IpAddr,
    agent: IpAddr,
}

impl SshEndpoints {
    fn find(environment: &Environment) -> io::Result<Self> {
        // sshd gives the client's address and port, and then the server's.
        let text = environment.text("SSH_CONNECTION").unwrap_or_default();
        let address = |index| Some(text.split(' ').nth(index)?.parse::<IpAddr>().ok()?.to_canonical());
        let (launcher, agent) = address(0).zip(address(2)).ok_or_else(|| {
            io::Error::other("sshd has set no SSH_CONNECTION, so name the network with --network-interface")
        })?;
        Ok(Self { launcher, agent })
    }
}

/// A worker on the launcher's machine may give loopback as its address. This host reaches it at the
/// launcher's address, but must still use the original when it reports that worker as silent.
struct LoopbackTranslation {
    launcher: Option<IpAddr>,
    /// By the translated heartbeat address.
    originals: Mutex<HashMap<SocketAddr, SocketAddr>>,
}

impl LoopbackTranslation {
    fn apply(&self, mut directive: Directive) -> Directive {
        if let (Order::Run { membership, .. }, Some(launcher)) = (&mut directive.order, self.launcher) {
            for host in membership.hosts.iter_mut().filter(|host| host.address.is_loopback()) {
                let original = host.heartbeat_address();
                host.address = launcher;
                self.originals.lock().insert(host.heartbeat_address(), original);
            }
        }
        directive
    }

    fn undo(&self, mut report: Report) -> Report {
        for silence in &mut report.silent {
            if let Some(original) = self.originals.lock().get(&silence.peer) {
                silence.peer = *original;
            }
        }
        report
    }
}
