//! Finds the cluster as kubectl does, and reads a job and its pods.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::config::KubeConfigOptions;
use kube::{Api, Client, Config, Resource, ResourceExt};
use roundel_api::{HorovodJob, JOB_LABEL};

use crate::error::{Error, Result, refuse};
use crate::kubeconfig;

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub struct Connection {
    /// The namespace [default: the context's]
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The kubeconfig [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

impl Connection {
    pub async fn open(&self) -> Result<Cluster> {
        let unusable =
            |error: &dyn std::error::Error| Error::Refused(format!("cannot use the kubeconfig: {error}"));
        let mut config = self.config().await.map_err(|error| unusable(&error))?;
        // A rank may print nothing for hours. `ask` limits the wait for an answer.
        config.read_timeout = None;
        if let Some(namespace) = self.namespace.as_ref().filter(|namespace| !namespace.is_empty()) {
            config.default_namespace.clone_from(namespace);
        }
        Ok(Cluster(Client::try_from(config).map_err(|error| unusable(&error))?))
    }

    /// kubectl itself, for the same cluster and user.
    pub fn kubectl(&self) -> std::process::Command {
        let mut command = std::process::Command::new("kubectl");
        if let Some(context) = &self.context {
            command.arg("--context").arg(context);
        }
        if let Some(path) = &self.kubeconfig {
            command.arg("--kubeconfig").arg(path);
        }
        command
    }

    async fn config(&self) -> Result<Config> {
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let config = match kubeconfig::read(self.kubeconfig.as_deref()) {
            Ok(file) => Config::from_custom_kubeconfig(file, &options)
                .await
                .map_err(|error| Error::Refused(error.to_string())),
            Err(error) => Err(error),
        };
        match config {
            Err(error) if self.kubeconfig.is_none() && self.context.is_none() => {
                Config::incluster().or(Err(error))
            }
            config => config,
        }
    }
}

/// One namespace of a cluster.
pub struct Cluster(Client);

impl Cluster {
    pub fn namespace(&self) -> &str {
        self.0.default_namespace()
    }

    pub fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::default_namespaced(self.0.clone())
    }

    /// Takes `net`, and also `hvd/net` and the like, which kubectl prints.
    pub async fn job(&self, name: &str) -> Result<HorovodJob> {
        let name = match name.split_once('/') {
            Some(("hvd" | "horovodjob" | "horovodjobs" | "horovodjob.roundel.dev", name)) => name,
            _ => name,
        };
        match ask(format!("read the job {name:?}"), self.api().get(name)).await {
            Err(error) if error.code() == Some(404) => {
                refuse!(
                    "the namespace {} has no HorovodJob {name:?}. `kubectl get hvd` lists them.",
                    self.namespace()
                )
            }
            answer => answer,
        }
    }

    pub async fn pods(&self, job: &HorovodJob) -> Result<Vec<Pod>> {
        let filter = ListParams::default().labels(&selector(job));
        let pods = ask("list the job's pods".into(), self.api().list(&filter)).await?;
        Ok(pods.into_iter().filter(|pod| owns(job, pod)).collect())
    }
}

pub fn selector(job: &HorovodJob) -> String {
    format!("{JOB_LABEL}={}", job.name_any())
}

/// The pods of a deleted job of the same name have the same labels.
pub fn owns(job: &HorovodJob, pod: &Pod) -> bool {
    pod.owner_references().iter().any(|owner| Some(&owner.uid) == job.metadata.uid.as_ref())
}

/// Waits a limited time for a request. `action` follows "cannot" in the error.
pub async fn ask<T>(action: String, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
        Ok(answer) => answer.map_err(|source| Error::Cluster { action, source: source.into() }),
        Err(_) => refuse!("cannot {action}: the cluster gave no answer in {} s", REQUEST_TIMEOUT.as_secs()),
    }
}
