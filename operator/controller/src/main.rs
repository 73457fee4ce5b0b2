//! The operator. `plan` decides and does no I/O. `cluster` watches, and `reconcile` applies the
//! decisions. The operator also hosts the rendezvous, but is never on a job's data path.

mod authority;
mod cache;
mod cluster;
mod companions;
mod creation;
mod gate;
mod leadership;
mod line;
mod metrics;
mod pacing;
mod reconcile;
mod web;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use futures::future::OptionFuture;
use roundel_rendezvous::Server;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tracing_subscriber::EnvFilter;

use crate::authority::Authority;
use crate::cluster::{Cluster, Triggers};
use crate::gate::TokenGate;
use crate::leadership::{Election, Leader};
use roundel_planner::objects::Installation;

type Fatal = Box<dyn std::error::Error>;

/// Under this name, clap does not take the list for a repeatable flag.
type EgressRules = Vec<serde_json::Value>;

/// Runs HorovodJobs. The Helm chart starts it.
#[derive(Parser)]
#[command(name = "roundel-operator", version)]
struct Options {
    /// The image that brings the runtime to the workers of new jobs
    #[arg(long)]
    runtime_image: String,
    /// The pull policy for that image
    #[arg(long, default_value = "IfNotPresent")]
    runtime_pull_policy: String,
    /// A pull secret for that image, which each job's namespace holds (repeatable)
    #[arg(long = "runtime-pull-secret")]
    runtime_pull_secrets: Vec<String>,
    /// Where workers find the rendezvous, as host:port
    #[arg(long)]
    rendezvous_address: String,
    /// The port that the rendezvous listens on
    #[arg(long, default_value_t = 8443)]
    rendezvous_port: u16,
    /// The port for /metrics, /healthz and /readyz
    #[arg(long, default_value_t = 8080)]
    http_port: u16,
    /// The Secret, in the operator's namespace, that keeps its certificate authority
    #[arg(long, default_value = "roundel-ca")]
    ca_secret: String,
    /// The key of a taint which says that a node is about to be taken away (repeatable)
    #[arg(long = "notice-taint")]
    notice_taints: Vec<String>,
    /// The key of a taint which says that somebody would like a node emptied, and can wait (repeatable)
    #[arg(long = "drain-taint")]
    drain_taints: Vec<String>,
    /// Run only the jobs of this namespace (repeatable)
    #[arg(long = "namespace")]
    namespaces: Vec<String>,
    /// Keep other pods from the ports that a job does not declare, with a NetworkPolicy
    #[arg(long)]
    isolate_jobs: bool,
    /// Give each job a NetworkPolicy. Its workers may reach each other, and what this JSON list of egress rules allows
    #[arg(long, value_parser = |text: &str| serde_json::from_str::<EgressRules>(text))]
    worker_egress: Option<EgressRules>,
    /// The longest that a gang may take to be placed while one of another namespace waits
    #[arg(long, default_value_t = 3600)]
    longest_turn_seconds: u32,
    /// The Lease, in the operator's namespace, by which replicas elect a leader. Without it, run only one
    #[arg(long, requires_all = ["pod_name", "pod_ip"])]
    lease: Option<String>,
    /// This replica's name in the Lease
    #[arg(long)]
    pod_name: Option<String>,
    /// Where the other replicas send agents while this one leads
    #[arg(long)]
    pod_ip: Option<IpAddr>,
    /// What to log, as a level or a tracing filter
    #[arg(long, default_value = "info")]
    log_level: String,
}

#[tokio::main(worker_threads = 2)]
async fn main() -> ExitCode {
    match run(Options::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("roundel-operator: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(mut options: Options) -> Result<(), Fatal> {
    // kube-runtime would put a long span in front of every line.
    let filter = EnvFilter::try_new(format!("kube_runtime=warn,{}", options.log_level))?;
    tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false).init();
    let mut terminate = signal(SignalKind::terminate())?;
    let client = kube::Client::try_default().await?;
    let authority = Authority::load_or_create(&client, &options.ca_secret)
        .await
        .map_err(|error| format!("cannot use the Secret {}: {error}", options.ca_secret))?;
    let (certificate, key) = authority.issue_server_certificate()?;
    options.namespaces.sort();
    options.namespaces.dedup();
    let election = options.lease.zip(options.pod_name.zip(options.pod_ip));
    let election = election
        .map(|(lease, (pod, ip))| Election::new(&client, lease, &pod, (ip, options.rendezvous_port).into()));
    let installation = Installation {
        namespaces: options.namespaces,
        runtime_pull_secrets: options.runtime_pull_secrets,
        isolates_jobs: options.isolate_jobs,
        worker_egress: options.worker_egress,
        longest_turn: Some(Duration::from_secs(options.longest_turn_seconds.into())),
        runtime_image: options.runtime_image,
        runtime_pull_policy: options.runtime_pull_policy,
        rendezvous_address: options.rendezvous_address,
        notice_taints: options.notice_taints,
        drain_taints: options.drain_taints,
        authority_pem: authority.certificate_pem.clone(),
    };
    let (cluster, triggers) = Cluster::new(client, installation, authority.epoch_secret)?;
    let rendezvous =
        Server::new(&certificate, &key, TokenGate::new(cluster.clone()), cluster.registry.clone())?;
    let (agents, http) = (listen(options.rendezvous_port).await?, listen(options.http_port).await?);
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "started");

    // Everything that matters is stored before it takes effect, so stopping at any point is safe.
    let mut tasks = JoinSet::new();
    tasks.spawn(rendezvous.serve(agents));
    let outcome = tokio::select! {
        _ = terminate.recv() => Ok(()),
        error = lead(cluster.clone(), triggers, election.as_ref()) => Err(error),
        _ = tasks.join_next() => Err("the rendezvous stopped".into()),
        outcome = web::serve(http, cluster.clone()) => Ok(outcome?),
    };
    tasks.shutdown().await;
    if let Some(election) = election {
        election.resign().await;
    }
    outcome
}

/// Waits to be elected, and then does the work. A leader that is deposed ends, and comes back afresh.
async fn lead(cluster: Arc<Cluster>, triggers: Triggers, election: Option<&Election>) -> Fatal {
    if let Some(election) = election {
        election.win(&cluster.leader).await;
    }
    tracing::info!("leading");
    cluster.leader.send_replace(Leader::ThisReplica);
    let mut tasks = JoinSet::new();
    tasks.spawn(cluster.clone().watch());
    tasks.spawn(reconcile::run(cluster, triggers));
    tokio::select! {
        Some(()) = OptionFuture::from(election.map(Election::hold)) => "this replica has lost the Lease".into(),
        _ = tasks.join_next() => "the controller stopped".into(),
    }
}

/// On both address families where the pod has IPv6.
async fn listen(port: u16) -> Result<TcpListener, Fatal> {
    let addresses: [SocketAddr; 2] =
        [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    Ok(TcpListener::bind(&addresses[..])
        .await
        .map_err(|error| format!("cannot listen on port {port}: {error}"))?)
}
