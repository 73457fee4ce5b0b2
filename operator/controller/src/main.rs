//! The operator. `plan` decides and does no I/O. `cluster` watches, and `reconcile` applies the
//! decisions. The operator also hosts the rendezvous, but is never on a job's data path.

mod authority;
mod cluster;
mod creation;
mod gate;
mod line;
mod metrics;
mod objects;
mod plan;
mod reconcile;
mod web;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::process::ExitCode;

use clap::Parser;
use roundel_rendezvous::Server;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::authority::Authority;
use crate::cluster::Cluster;
use crate::gate::TokenGate;
use crate::objects::Installation;

type Fatal = Box<dyn std::error::Error>;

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

async fn run(options: Options) -> Result<(), Fatal> {
    // kube-runtime would put a long span in front of every line.
    let filter = EnvFilter::try_new(format!("kube_runtime=warn,{}", options.log_level))?;
    tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false).init();
    let mut terminate = signal(SignalKind::terminate())?;
    let client = kube::Client::try_default().await?;
    let authority = Authority::load_or_create(&client, &options.ca_secret)
        .await
        .map_err(|error| format!("cannot use the Secret {}: {error}", options.ca_secret))?;
    let (certificate, key) = authority.issue_server_certificate()?;
    let installation = Installation {
        runtime_image: options.runtime_image,
        runtime_pull_policy: options.runtime_pull_policy,
        rendezvous_address: options.rendezvous_address,
        notice_taints: options.notice_taints,
        authority_pem: authority.certificate_pem.clone(),
    };
    let (cluster, watches) = Cluster::watch(client, installation, authority.epoch_secret)?;
    let rendezvous =
        Server::new(&certificate, &key, TokenGate(cluster.clone()), cluster.switchboard.clone())?;
    let (agents, http) = (listen(options.rendezvous_port).await?, listen(options.http_port).await?);
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "started");

    // Everything that matters is stored before it takes effect, so stopping at any point is safe.
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        () = reconcile::run(cluster.clone(), watches) => Err("the controller stopped".into()),
        () = rendezvous.serve(agents) => Err("the rendezvous stopped".into()),
        outcome = web::serve(http, cluster.clone()) => Ok(outcome?),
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
