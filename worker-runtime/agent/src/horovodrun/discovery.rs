//! Which hosts a job may use, now and later, and which of them are this machine.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::process::Stdio;
use std::time::Duration;

use roundel_net::network;
use tokio::io::AsyncReadExt;
use tokio::sync::watch;
use tracing::warn;

use super::files::read_text;
use super::hosts::{self, HostEntry, MAX_SLOTS};
use super::options::Options;

const DISCOVERY_INTERVAL: Duration = Duration::from_secs(1);
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(60);
/// The limit on a host file, and on a discovery script's output. It leaves room for a line for each process
/// of the largest job.
const MAX_LIST_BYTES: usize = 4 << 20;
/// Looking up a name and a route takes a port. Nothing is sent to it.
const ANY_PORT: u16 = 22;

/// How a host is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    /// It is this machine.
    Local,
    /// Through ssh. The address is this machine's own on the way there, and unknown if only ssh's
    /// configuration knows the name.
    Ssh(Option<IpAddr>),
}

/// A host that the job may use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct HostSlots {
    pub(super) name: String,
    pub(super) slots: u16,
    pub(super) route: Route,
}

/// Each name is looked up once, so a fault of the name server cannot retire a worker.
#[derive(Default)]
struct RouteCache(HashMap<String, Route>);

impl RouteCache {
    async fn locate(&mut self, entries: Vec<HostEntry>) -> Vec<HostSlots> {
        let mut hosts = Vec::new();
        for HostEntry { host, slots } in entries {
            let route = match self.0.get(&host) {
                Some(route) => *route,
                None => route_to(&host).await,
            };
            self.0.insert(host.clone(), route);
            hosts.push(HostSlots { name: host, slots, route });
        }
        hosts
    }
}

async fn route_to(host: &str) -> Route {
    let own_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    if ["localhost", &own_name].iter().any(|name| name.eq_ignore_ascii_case(host)) {
        return Route::Local;
    }
    let name = host.rsplit('@').next().unwrap_or(host);
    let found: Vec<_> = tokio::net::lookup_host((name, ANY_PORT)).await.into_iter().flatten().collect();
    let own = network::addresses();
    let is_own = |ip: IpAddr| ip.is_loopback() || own.iter().any(|(_, own)| *own == ip);
    if name == host && found.iter().any(|address| is_own(address.ip())) {
        return Route::Local;
    }
    // Connecting a UDP socket sends nothing, and only asks the kernel for the route.
    Route::Ssh(found.iter().find_map(|address| {
        let any: IpAddr =
            if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect(address).and_then(|()| socket.local_addr()).ok().map(|own| own.ip())
    }))
}

/// The hosts of `-H` or `--hostfile`, or else this machine.
fn fixed_hosts(options: &Options) -> Result<Vec<HostEntry>, String> {
    let wanted = options.initial_processes();
    let default_slots = options.slots_per_host;
    let entries = if let Some(file) = &options.hostfile {
        hosts::parse_file(&read_text(file, MAX_LIST_BYTES)?, default_slots)
            .map_err(|problem| format!("{}, {problem}", file.display()))?
    } else if let Some(list) = &options.hosts {
        hosts::parse_list(list.split(','), default_slots).map_err(|problem| format!("-H: {problem}"))?
    } else if wanted > MAX_SLOTS {
        return Err(format!("Requested more processes ({wanted}) than one host can run ({MAX_SLOTS})."));
    } else {
        vec![HostEntry { host: "localhost".into(), slots: wanted }]
    };
    let slots: usize = entries.iter().map(|entry| usize::from(entry.slots)).sum();
    if slots < wanted.into() {
        return Err(format!("Requested more processes ({wanted}) than the hosts have slots ({slots})."));
    }
    Ok(entries)
}

/// The hosts that the job may use. With a discovery script they are updated every second.
pub(super) async fn watch(options: &Options) -> io::Result<watch::Receiver<Vec<HostSlots>>> {
    let mut routes = RouteCache::default();
    let default_slots = options.slots_per_host;
    let Some(script) = options.host_discovery_script.clone() else {
        let entries =
            fixed_hosts(options).map_err(|problem| io::Error::new(io::ErrorKind::InvalidInput, problem))?;
        return Ok(watch::channel(routes.locate(entries).await).1);
    };
    let first = discover(&script, default_slots).await.map_err(io::Error::other)?;
    let (sender, receiver) = watch::channel(routes.locate(first).await);
    tokio::spawn(async move {
        let mut last_problem = None;
        loop {
            tokio::time::sleep(DISCOVERY_INTERVAL).await;
            match discover(&script, default_slots).await {
                Ok(entries) => {
                    sender.send_replace(routes.locate(entries).await);
                    last_problem = None;
                }
                Err(problem) if last_problem.as_ref() == Some(&problem) => {}
                Err(problem) => {
                    warn!("{problem}. Going on with the last hosts.");
                    last_problem = Some(problem);
                }
            }
        }
    });
    Ok(receiver)
}

async fn discover(script: &OsStr, default_slots: u16) -> Result<Vec<HostEntry>, String> {
    let output = tokio::time::timeout(SCRIPT_TIMEOUT, run_script(script)).await;
    let output = output.map_err(|_| format!("it did not end within {} s", SCRIPT_TIMEOUT.as_secs()));
    output
        .and_then(|output| {
            hosts::parse_list(output.map_err(|error| error.to_string())?.split(['\n', '\r']), default_slots)
        })
        .map_err(|problem| format!("the host discovery script failed: {problem}"))
}

async fn run_script(script: &OsStr) -> io::Result<String> {
    let mut command = tokio::process::Command::new("sh");
    let mut child = command
        .arg("-c")
        .arg(script)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    let mut output = String::new();
    if let Some(stdout) = child.stdout.take()
        && stdout.take(MAX_LIST_BYTES as u64 + 1).read_to_string(&mut output).await? > MAX_LIST_BYTES
    {
        return Err(io::Error::other(format!(
            "its output is over the limit of {} MiB",
            MAX_LIST_BYTES >> 20
        )));
    }
    let status = child.wait().await?;
    if status.success() { Ok(output) } else { Err(io::Error::other(format!("it ended with {status}"))) }
}
