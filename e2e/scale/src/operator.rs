//! The lab's operator, and what it has used.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::core::Request;
use kube::{Api, Client};

use crate::error::Result;

const NAMESPACE: &str = "roundel-system";
const TICKS_PER_SECOND: f64 = 100.0;

pub fn kubectl(arguments: &str) -> Result<()> {
    let output = Command::new("kubectl").args(arguments.split(' ')).output()?;
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
}

pub struct Leader {
    pub address: String,
    process: PathBuf,
}

impl Leader {
    /// A new process, so that its peak of memory is that of one case.
    pub async fn fresh(client: &Client) -> Result<Self> {
        tokio::task::block_in_place(|| {
            kubectl(&format!("--namespace={NAMESPACE} delete pods --all"))?;
            kubectl(&format!("--namespace={NAMESPACE} rollout status deployment/roundel"))
        })?;
        loop {
            tokio::time::sleep(Duration::from_secs(2)).await;
            let lease = Api::<Lease>::namespaced(client.clone(), NAMESPACE).get("roundel").await?;
            let holder = lease.spec.and_then(|spec| spec.holder_identity).unwrap_or_default();
            let Some((pod, address)) = holder.split_once('@') else { continue };
            let mut processes = std::fs::read_dir("/proc")?.flatten().map(|entry| entry.path());
            let is_leader = |command: String| command.contains(&format!("--pod-name={pod}"));
            if let Some(process) =
                processes.find(|path| std::fs::read_to_string(path.join("cmdline")).is_ok_and(is_leader))
            {
                return Ok(Self { address: address.into(), process });
            }
        }
    }

    pub fn peak_mebibytes(&self) -> Result<f64> {
        let status = std::fs::read_to_string(self.process.join("status"))?;
        let kibibytes = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1);
        Ok(kibibytes.ok_or("the process has ended")?.parse::<f64>()? / 1024.0)
    }

    pub fn processor_seconds(&self) -> Result<f64> {
        let stat = std::fs::read_to_string(self.process.join("stat"))?;
        let ticks =
            stat.split(' ').skip(13).take(2).map(str::parse::<f64>).sum::<std::result::Result<f64, _>>()?;
        Ok(ticks / TICKS_PER_SECOND)
    }
}

/// How many requests to change these resources the API server has had, from anyone.
pub async fn writes(client: &Client, resources: &[&str]) -> Result<u64> {
    let metrics = client.request_text(Request::new("").get("metrics", &Default::default())?).await?;
    let is_write = |line: &&str| {
        let has = |label: &str, values: &[&str]| {
            values.iter().any(|value| line.contains(&format!(",{label}=\"{value}\"")))
        };
        line.starts_with("apiserver_request_total{")
            && has("resource", resources)
            && has("verb", &["POST", "PUT", "PATCH", "APPLY", "DELETE"])
    };
    metrics
        .lines()
        .filter(is_write)
        .map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<u64>()?))
        .sum()
}
