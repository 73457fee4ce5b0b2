//! The other host's end: a supervisor that lives for as long as its standard input.

use std::collections::HashMap;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use roundel_membership::{Directive, Order};
use roundel_rendezvous::{Connection, network};
use rustix::process::{Signal, getpid, kill_process};

use super::{Briefing, Down, GREETING, Up, VERSION, encode, receive, receive_bytes};
use crate::output::{Outlet, Sink, Source, say};
use crate::program::Program;
use crate::supervisor::{Setting, Supervisor};

const PULSE: Duration = Duration::from_secs(10);

fn send(message: &Up, bytes: &[u8]) -> io::Result<()> {
    let mut output = io::stdout().lock();
    output.write_all(&encode(message)?)?;
    output.write_all(bytes)?;
    output.flush()
}

struct ToLauncher;

impl Outlet for ToLauncher {
    fn open(&self, source: Source) -> io::Result<Sink> {
        Ok(Box::new(Relay(source)))
    }
}

struct Relay(Source);

impl Write for Relay {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        send(&Up::Output(self.0, bytes.len()), bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The addresses of the launcher and of this host, on a network that is known to connect them.
fn connection() -> io::Result<(IpAddr, IpAddr)> {
    let text = std::env::var("SSH_CONNECTION").unwrap_or_default();
    let address = |index| Some(text.split(' ').nth(index)?.parse::<IpAddr>().ok()?.to_canonical());
    let unknown = "sshd has set no SSH_CONNECTION, so name the network with --network-interface";
    address(0).zip(address(2)).ok_or_else(|| io::Error::other(unknown))
}

/// A worker on the launcher's machine may know itself only by loopback. Here it needs another address.
struct Translation {
    launcher: Option<IpAddr>,
    originals: Mutex<HashMap<SocketAddr, SocketAddr>>,
}

impl Translation {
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

    fn undo(&self, peer: SocketAddr) -> SocketAddr {
        self.originals.lock().get(&peer).copied().unwrap_or(peer)
    }
}

pub(crate) async fn run() -> io::Result<u8> {
    writeln!(io::stdout(), "\n{GREETING}{VERSION}")?;
    let briefing: Briefing = receive(&mut io::stdin().lock())?;
    let Briefing { command, environment, folder, host, slots, interfaces, call_bytes } = briefing;
    let call = call_bytes.map(|count| receive_bytes(&mut io::stdin(), count)).transpose()?.map(Arc::from);
    if let Err(error) = std::env::set_current_dir(&folder) {
        say(format_args!(
            "horovodrun: cannot enter {folder:?}, so the processes start in the home folder: {error}"
        ));
    }
    let (launcher, address) = match interfaces {
        Some(names) => (None, network::address_of(&names)?),
        None => connection().map(|(launcher, own)| (Some(launcher), own))?,
    };
    let program = Program { command, environment, hostname: Some(host), call, outlet: Arc::new(ToLauncher) };
    let (supervisor, uplink) = Supervisor::new(program, address, slots, Setting::Launcher)?;
    let translation = Arc::new(Translation { launcher, originals: Mutex::default() });
    let (mut reports, shared) = (uplink.reports.clone(), translation.clone());
    let obeying = tokio::task::spawn_blocking(move || obey(&uplink, &shared));
    let reporting = async {
        reports.mark_changed();
        loop {
            let message = match tokio::time::timeout(PULSE, reports.changed()).await {
                Ok(_) => {
                    let mut report = reports.borrow_and_update().clone();
                    report
                        .silent
                        .iter_mut()
                        .for_each(|silence| silence.peer = translation.undo(silence.peer));
                    Up::Report(report)
                }
                Err(_) => Up::Heartbeat,
            };
            tokio::task::spawn_blocking(move || send(&message, &[])).await??;
        }
    };
    // If the launcher is gone, the supervisor is dropped, and its warden ends the processes.
    tokio::select! {
        ending = supervisor.run() => Ok(ending?.exit_code()),
        _ = obeying => Ok(1),
        error = reporting => error,
    }
}

fn obey(uplink: &Connection, translation: &Translation) {
    while let Ok(message) = receive(&mut io::stdin().lock()) {
        match message {
            Down::Directive(directive) => uplink.direct(translation.apply(directive)),
            Down::Terminate => _ = kill_process(getpid(), Signal::TERM),
            Down::Interrupt => _ = kill_process(getpid(), Signal::INT),
        }
    }
}
