//! The launcher's end: it runs ssh, and stands in for the supervisor at the other end.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader, PipeReader, Write};
use std::net::Ipv4Addr;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use roundel_membership::{Directive, Host, Order, Report};
use roundel_rendezvous::Connection;
use tokio::io::AsyncWriteExt;
use tokio::process::{ChildStdin, Command};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{oneshot, watch};

use super::{Briefing, Down, GREETING, Up, VERSION, encode, receive, receive_bytes};
use crate::console::Tagged;
use crate::horovodrun::options::Options;
use crate::output::{self, Kind, Outlet, Stream, Tail};
use crate::process::die_with_parent;
use crate::program::Program;

/// Nobody can answer a prompt, and a host that stops answering is given up after a minute.
const SETTINGS: [&str; 4] = ["-T", "-oBatchMode=yes", "-oServerAliveInterval=15", "-oServerAliveCountMax=4"];

/// How other hosts are reached.
pub(in crate::horovodrun) struct Ssh {
    flags: Vec<OsString>,
    remote_command: Vec<String>,
    start_timeout: Duration,
    pub(in crate::horovodrun) interfaces: Option<String>,
}

impl Ssh {
    pub(in crate::horovodrun) fn new(
        options: &Options,
        remote_command: Vec<String>,
        interfaces: Option<String>,
    ) -> Self {
        let mut flags: Vec<OsString> = SETTINGS.map(Into::into).into();
        flags.extend(options.ssh_port.map(|port| format!("-p{port}").into()));
        flags.extend(options.ssh_identity_file.iter().flat_map(|file| ["-i".into(), file.into()]));
        Self {
            flags,
            remote_command,
            start_timeout: Duration::from_secs(options.start_timeout.into()),
            interfaces,
        }
    }

    /// Until the worker has answered, its report has no ports.
    pub(in crate::horovodrun) fn start(
        self: Arc<Self>,
        program: Program,
        host: String,
        slots: u16,
    ) -> (impl Future<Output = io::Result<()>>, Connection) {
        let (report, reports) =
            watch::channel(Report::idle(Host { address: Ipv4Addr::UNSPECIFIED.into(), ports: Vec::new() }));
        let (directives_sender, directives) = watch::channel(None);
        let work = async move { self.run(&program, &host, slots, report, directives).await };
        (work, Connection { reports, directives: directives_sender })
    }

    fn briefing(&self, program: &Program, host: &str, slots: u16) -> io::Result<Vec<u8>> {
        let inherited = std::env::vars_os().filter(|(name, _)| travels(name));
        let briefing = Briefing {
            command: program.command.clone(),
            environment: inherited.chain(program.environment.iter().cloned()).collect(),
            folder: std::env::current_dir()?.into(),
            host: host.into(),
            slots,
            interfaces: self.interfaces.clone(),
            call_bytes: program.call.as_ref().map(|call| call.len()),
        };
        encode(&briefing)
    }

    async fn command(&self, host: &str) -> io::Result<Command> {
        let base = || {
            let mut ssh = Command::new("ssh");
            ssh.args(&self.flags).process_group(0).kill_on_drop(true);
            ssh
        };
        let settings = base().args(["-G", "--", host]).stdin(Stdio::null()).output().await;
        let settings = settings.map_err(|error| io::Error::other(format!("cannot run ssh: {error}")))?.stdout;
        // Where ssh would ask about a new host, it is accepted. Any other choice is the user's.
        let would_ask =
            String::from_utf8_lossy(&settings).lines().any(|line| line == "stricthostkeychecking ask");
        let line =
            shlex::try_join(self.remote_command.iter().map(String::as_str)).map_err(io::Error::other)?;
        let mut ssh = base();
        ssh.args(would_ask.then_some("-oStrictHostKeyChecking=accept-new")).args(["--", host, &line]);
        die_with_parent(ssh.as_std_mut());
        Ok(ssh)
    }

    async fn run(
        &self,
        program: &Program,
        host: &str,
        slots: u16,
        report: watch::Sender<Report>,
        mut directives: watch::Receiver<Option<Directive>>,
    ) -> io::Result<()> {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let ((stdout, stdout_writer), (stderr, stderr_writer), (exited, alive)) =
            (io::pipe()?, io::pipe()?, io::pipe()?);
        let mut ssh = self
            .command(host)
            .await?
            .stdin(Stdio::piped())
            .stdout(stdout_writer)
            .stderr(stderr_writer)
            .spawn()?;
        let (reports, outlet) = (report.subscribe(), program.outlet.clone());
        let mut listening = in_thread(move || listen(stdout, &report, &*outlet))?;
        let screen = Box::new(Tagged::new(Box::new(io::stderr()), format!("[{host}]<ssh>:")));
        let last_lines = in_thread(move || {
            let mut tail = Tail::default();
            output::pump(vec![Stream::new(stderr, screen)], &exited, |bytes| tail.push(bytes));
            tail.lines()
        })?;
        let input = ssh.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let (messages, due) = tokio::sync::mpsc::unbounded_channel();
        tokio::spawn(speak(input, self.briefing(program, host, slots)?, program.call.clone(), due));

        let has_answered = || !reports.borrow().host.ports.is_empty();
        let (late, mut is_ending) = (tokio::time::Instant::now() + self.start_timeout, false);
        loop {
            let message = tokio::select! {
                outcome = &mut listening => break outcome.map_err(io::Error::other)??,
                _ = terminate.recv() => Down::Terminate,
                _ = interrupt.recv() => Down::Interrupt,
                Ok(()) = directives.changed() => match directives.borrow_and_update().clone() {
                    Some(directive) => Down::Directive(directive),
                    None => continue,
                },
                () = tokio::time::sleep_until(late), if !has_answered() => {
                    if has_answered() { continue }
                    let seconds = self.start_timeout.as_secs();
                    return Err(io::Error::other(format!("it did not answer within {seconds} s, which is the --start-timeout")));
                }
            };
            is_ending |= !matches!(&message, Down::Directive(directive) if !matches!(directive.order, Order::Exit { .. }));
            if is_ending && !has_answered() {
                return Ok(());
            }
            let _ = messages.send(message);
        }
        drop(messages);
        let status = ssh.wait().await?;
        drop(alive);
        let last_lines = last_lines.await.unwrap_or_default();
        match last_lines.lines().last() {
            _ if is_ending => Ok(()),
            Some(line) => {
                Err(io::Error::other(format!("ssh ended with {status}: {}", line.trim_end_matches('.'))))
            }
            None => Err(io::Error::other(format!("ssh ended with {status}"))),
        }
    }
}

/// The others are secret, or mean something only on this machine.
fn travels(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    !(name.starts_with("BASH_FUNC_")
        || name.ends_with("CUDA_VISIBLE_DEVICES")
        || ["OLDPWD", "HOROVOD_SECRET_KEY"].contains(&&*name))
}

/// Tokio's own threads for blocking work are too few for hundreds of hosts.
fn in_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<oneshot::Receiver<T>> {
    let (sender, receiver) = oneshot::channel();
    std::thread::Builder::new().spawn(move || _ = sender.send(work())).map(|_| receiver)
}

async fn speak(
    mut input: ChildStdin,
    briefing: Vec<u8>,
    call: Option<Arc<[u8]>>,
    mut due: tokio::sync::mpsc::UnboundedReceiver<Down>,
) -> io::Result<()> {
    input.write_all(&briefing).await?;
    input.write_all(call.as_deref().unwrap_or_default()).await?;
    while let Some(message) = due.recv().await {
        input.write_all(&encode(&message)?).await?;
    }
    Ok(())
}

/// Returns when the connection ends. It blocks for as long as nobody reads the output.
fn listen(stdout: PipeReader, report: &watch::Sender<Report>, outlet: &dyn Outlet) -> io::Result<()> {
    let mut input = BufReader::new(stdout);
    let mut lines = (&mut input).split(b'\n').map_while(Result::ok);
    match lines.find_map(|line| Some(String::from_utf8_lossy(&line).strip_prefix(GREETING)?.to_owned())) {
        None => return Ok(()),
        Some(version) if version == VERSION => {}
        Some(version) => {
            return Err(io::Error::other(format!("it has Roundel {version}, and this machine {VERSION}")));
        }
    }
    let mut sinks = HashMap::new();
    while let Ok(message) = receive(&mut input) {
        match message {
            Up::Heartbeat => {}
            Up::Report(new) => _ = report.send_replace(new),
            Up::Output(source, count) => {
                let Ok(bytes) = receive_bytes(&mut input, count) else { break };
                match sinks.entry(source) {
                    _ if source.kind == Kind::Result => outlet.open(source)?.write_all(&bytes)?,
                    Entry::Occupied(mut sink) => _ = Write::write_all(sink.get_mut(), &bytes),
                    Entry::Vacant(place) => _ = place.insert(outlet.open(source)?).write_all(&bytes),
                }
            }
        }
    }
    Ok(())
}
