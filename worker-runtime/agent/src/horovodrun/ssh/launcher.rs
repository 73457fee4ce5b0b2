//! The launcher's end: it runs ssh, and relays between the worker pool and the remote agent.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use roundel_config::Environment;
use roundel_membership::{Directive, Order, Report};
use roundel_net::framing;
use roundel_net::network::INTERFACE_VARIABLE;
use roundel_rendezvous::Connection;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, ChildStdin, Command};
use tokio::sync::{mpsc, oneshot, watch};
use tracing::debug;

use super::protocol::{GREETING, LaunchSpec, MAX_MESSAGE_BYTES, MAX_RAW_BYTES, ToAgent, ToLauncher, VERSION};
use crate::child::die_with_parent;
use crate::console::TaggedWriter;
use crate::horovodrun::options::Options;
use crate::output::{self, OutputPipe, OutputSink, StreamKind, Tail};
use crate::program::Program;
use crate::signals::SignalListener;

/// Nobody can answer a prompt, and a host that stops answering is given up after a minute.
const FIXED_FLAGS: [&str; 4] =
    ["-T", "-oBatchMode=yes", "-oServerAliveInterval=15", "-oServerAliveCountMax=4"];

/// How other hosts are reached.
pub(crate) struct Ssh {
    flags: Vec<OsString>,
    remote_command: Vec<String>,
    start_timeout: Duration,
    /// The network interfaces that the user has named, with commas between them.
    pub(in crate::horovodrun) interfaces: Option<String>,
}

impl Ssh {
    pub(in crate::horovodrun) fn new(
        options: &Options,
        remote_command: Vec<String>,
        environment: &Environment,
    ) -> Self {
        let mut flags: Vec<OsString> = FIXED_FLAGS.map(Into::into).into();
        if let Some(port) = options.ssh_port {
            flags.push(format!("-p{port}").into());
        }
        if let Some(file) = &options.ssh_identity_file {
            flags.extend(["-i".into(), file.into()]);
        }
        let interfaces = Some(options.network_interfaces.join(",")).filter(|names| !names.is_empty());
        Self {
            flags,
            remote_command,
            start_timeout: Duration::from_secs(options.start_timeout.into()),
            interfaces: interfaces.or_else(|| environment.text(INTERFACE_VARIABLE)),
        }
    }

    /// Starts an agent on `host`, and waits for its first report.
    pub(in crate::horovodrun) async fn connect(
        &self,
        program: Program,
        host: &str,
        slots: u16,
    ) -> io::Result<(Session, Connection)> {
        // It is made first, so that a signal that comes while ssh connects is still passed on.
        let signals = SignalListener::new()?;
        let spec = framing::encode(&self.launch_spec(&program, host, slots)?)?;
        let (process, stdin, stdout) = SshProcess::spawn(self.command(host).await?, host)?;
        let (outgoing, queued) = mpsc::unbounded_channel();
        tokio::spawn(write_messages(stdin, spec, program.call, queued));
        let (answer, answered) = oneshot::channel();
        let reader = in_thread(move || read_messages(stdout, answer, &*program.output))?;

        let Ok(answered) = tokio::time::timeout(self.start_timeout, answered).await else {
            let seconds = self.start_timeout.as_secs();
            return Err(io::Error::other(format!(
                "it did not answer within {seconds} s, which is the --start-timeout"
            )));
        };
        let Ok(reports) = answered else {
            reader.await.map_err(io::Error::other)??;
            drop(outgoing);
            return Err(io::Error::other(process.wait().await?));
        };
        debug!("the agent on {host} has answered");
        let (directive_sender, directives) = watch::channel(None);
        let session = Session { process, reader, outgoing, directives, signals };
        Ok((session, Connection { reports, directives: directive_sender }))
    }

    fn launch_spec(&self, program: &Program, host: &str, slots: u16) -> io::Result<LaunchSpec> {
        let inherited = std::env::vars_os().filter(|(name, _)| is_forwarded(name));
        Ok(LaunchSpec {
            command: program.command.clone(),
            variables: inherited.chain(program.variables.iter().cloned()).collect(),
            working_folder: std::env::current_dir()?.into(),
            hostname: host.into(),
            slots,
            interfaces: self.interfaces.clone(),
            has_call: program.call.is_some(),
        })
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
}

/// Whether a variable goes to other hosts. The rest are secret, or mean something only on this machine.
fn is_forwarded(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    !(name.starts_with("BASH_FUNC_")
        || name.ends_with("CUDA_VISIBLE_DEVICES")
        || ["OLDPWD", "HOROVOD_SECRET_KEY"].contains(&&*name))
}

/// The connection to an agent that has answered. Dropping it ends ssh, and with that the agent.
pub(in crate::horovodrun) struct Session {
    process: SshProcess,
    /// The result of [`read_messages`].
    reader: oneshot::Receiver<io::Result<()>>,
    outgoing: mpsc::UnboundedSender<ToAgent>,
    directives: watch::Receiver<Option<Directive>>,
    signals: SignalListener,
}

impl Session {
    /// Passes directives and signals on until the agent ends. An end that was not asked for is an error.
    pub(in crate::horovodrun) async fn run(mut self) -> io::Result<()> {
        let mut is_end_expected = false;
        loop {
            let message = tokio::select! {
                result = &mut self.reader => break result.map_err(io::Error::other)??,
                signal = self.signals.next() => ToAgent::Signal(signal),
                Ok(()) = self.directives.changed() => match self.directives.borrow_and_update().clone() {
                    Some(directive) => ToAgent::Directive(directive),
                    None => continue,
                },
            };
            is_end_expected |= matches!(
                message,
                ToAgent::Signal(_) | ToAgent::Directive(Directive { order: Order::Exit { .. }, .. })
            );
            let _ = self.outgoing.send(message);
        }
        drop(self.outgoing);
        let account = self.process.wait().await?;
        if is_end_expected { Ok(()) } else { Err(io::Error::other(account)) }
    }
}

/// ssh, with its stderr forwarded to the console.
struct SshProcess {
    child: Child,
    /// Closing this tells the thread that forwards stderr to finish.
    alive: PipeWriter,
    last_lines: oneshot::Receiver<String>,
}

impl SshProcess {
    /// Also returns its stdin and its stdout.
    fn spawn(mut command: Command, host: &str) -> io::Result<(Self, ChildStdin, PipeReader)> {
        let (stdout, stdout_writer) = io::pipe()?;
        let (stderr, stderr_writer) = io::pipe()?;
        let (exited, alive) = io::pipe()?;
        let mut child = command.stdin(Stdio::piped()).stdout(stdout_writer).stderr(stderr_writer).spawn()?;
        let stdin = child.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let screen = Box::new(TaggedWriter::new(Box::new(io::stderr()), format!("[{host}]<ssh>:")));
        let last_lines = in_thread(move || {
            let mut tail = Tail::default();
            output::forward(vec![OutputPipe::new(stderr, screen)], &exited, |bytes| tail.push(bytes));
            tail.lines()
        })?;
        Ok((Self { child, alive, last_lines }, stdin, stdout))
    }

    /// Waits for ssh to end, and says how it did.
    async fn wait(mut self) -> io::Result<String> {
        let status = self.child.wait().await?;
        drop(self.alive);
        Ok(match self.last_lines.await.unwrap_or_default().lines().last() {
            Some(line) => format!("ssh ended with {status}: {}", line.trim_end_matches('.')),
            None => format!("ssh ended with {status}"),
        })
    }
}

/// Like `spawn_blocking`, whose threads are too few for hundreds of hosts.
fn in_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<oneshot::Receiver<T>> {
    let (sender, receiver) = oneshot::channel();
    std::thread::Builder::new().name("roundel-ssh".into()).spawn(move || _ = sender.send(work()))?;
    Ok(receiver)
}

/// Closes the agent's input once the queue is closed.
async fn write_messages(
    mut stdin: ChildStdin,
    launch_spec: Vec<u8>,
    call: Option<Arc<[u8]>>,
    mut queue: mpsc::UnboundedReceiver<ToAgent>,
) -> io::Result<()> {
    stdin.write_all(&launch_spec).await?;
    if let Some(call) = call {
        // This is `framing::write_bytes`, without a copy of the function for each host.
        stdin.write_all(&framing::encode(&call.len())?).await?;
        stdin.write_all(&call).await?;
    }
    while let Some(message) = queue.recv().await {
        stdin.write_all(&framing::encode(&message)?).await?;
    }
    Ok(())
}

/// Reads the agent's messages until the connection ends. `answer` gets the reports once there is one.
/// This blocks for as long as nobody reads the launcher's output.
fn read_messages(
    stdout: PipeReader,
    answer: oneshot::Sender<watch::Receiver<Report>>,
    output: &dyn OutputSink,
) -> io::Result<()> {
    let mut input = BufReader::new(stdout);
    let Some(version) = read_greeting(&mut input) else { return Ok(()) };
    if version != VERSION {
        return Err(io::Error::other(format!("it has Roundel {version}, and this machine {VERSION}")));
    }
    let Ok(ToLauncher::Report(first_report)) = framing::read(&mut input, MAX_MESSAGE_BYTES) else {
        return Ok(());
    };
    let (reports, receiver) = watch::channel(first_report);
    let _ = answer.send(receiver);

    let mut writers = HashMap::new();
    while let Ok(message) = framing::read(&mut input, MAX_MESSAGE_BYTES) {
        match message {
            ToLauncher::KeepAlive => {}
            ToLauncher::Report(report) => _ = reports.send_replace(report),
            ToLauncher::Output(stream) => {
                let Ok(bytes) = framing::read_bytes(&mut input, MAX_RAW_BYTES) else { break };
                if stream.kind == StreamKind::Result {
                    output.open(stream)?.write_all(&bytes)?;
                    continue;
                }
                let writer = match writers.entry(stream) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) => entry.insert(output.open(stream)?),
                };
                // A closed console is no reason to stop training.
                let _ = writer.write_all(&bytes);
            }
        }
    }
    Ok(())
}

/// Skips what the login shell prints, and returns the agent's version.
fn read_greeting(input: &mut impl BufRead) -> Option<String> {
    let mut lines = input.split(b'\n').map_while(Result::ok);
    lines.find_map(|line| Some(String::from_utf8_lossy(&line).strip_prefix(GREETING)?.to_owned()))
}
