//! A test double for a pod's agent. Its token and its connection are real, but it starts no process.

use std::net::Ipv4Addr;
use std::time::Instant;

use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use kube::{Api, ResourceExt};
use roundel_membership::{Directive, Host, MembershipId, Order, Process, Rank, Report, Throughput};
use roundel_rendezvous::{Client, Connection};
use serde_json::json;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::error::Result;

pub struct Agent {
    pub joined_at: Instant,
    report: watch::Sender<Report>,
    started_at: watch::Receiver<Option<Instant>>,
    _token: tempfile::TempPath,
    _tasks: JoinSet<()>,
}

impl Agent {
    /// Returns once it has been admitted.
    pub async fn join(
        accounts: &Api<ServiceAccount>,
        pod: &Pod,
        rendezvous: &str,
        number: usize,
    ) -> Result<Self> {
        let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name_any(), "uid": pod.uid()});
        let request = json!({"spec": {"audiences": ["roundel.dev/rendezvous"], "boundObjectRef": bound}});
        let answer: TokenRequest =
            accounts.create_subresource("token", "default", &Default::default(), &request).await?;
        let token = tempfile::NamedTempFile::new()?.into_temp_path();
        std::fs::write(&token, json!(answer)["status"]["token"].as_str().ok_or("no token came")?)?;
        let variable = |name: &str| {
            let mut variables = pod.spec.iter().flat_map(|spec| spec.containers[0].env.iter().flatten());
            variables
                .find(|each| each.name == name)
                .and_then(|each| each.value.clone())
                .ok_or(format!("no {name}"))
        };
        let client = Client::new(
            rendezvous.into(),
            &variable("ROUNDEL_CA")?,
            variable("ROUNDEL_JOB_UID")?,
            token.to_path_buf(),
        )?;

        let address = Ipv4Addr::from(u32::from(Ipv4Addr::new(198, 19, 128, 0)) + number as u32).into();
        let (report, reports) = watch::channel(Report::idle(Host { address, ports: vec![40000] }));
        let ((directives, orders), (started, started_at)) = (watch::channel(None), watch::channel(None));
        let (connect, mut connected) = watch::channel(false);
        let mut tasks = JoinSet::new();
        tasks.spawn(async move {
            let on_change = |outcome: std::result::Result<(), &str>| match outcome {
                Ok(()) => _ = connect.send_replace(true),
                Err(error) => eprintln!("agent {number}: {error}"),
            };
            match client.run(Connection { reports, directives }, on_change).await {}
        });
        tasks.spawn(obey(orders, report.clone(), started));
        connected.wait_for(|connected| *connected).await?;
        Ok(Self { joined_at: Instant::now(), report, started_at, _token: token, _tasks: tasks })
    }

    /// When it had its membership's hosts.
    pub async fn started_at(&mut self) -> Result<Instant> {
        Ok(self.started_at.wait_for(Option::is_some).await?.ok_or("it has not started")?)
    }

    /// Only rank 0 does.
    pub fn report_step(&self, step: u64) {
        self.report.send_if_modified(|report| {
            let first = report.processes.first_mut().filter(|process| process.rank == Rank(0));
            first
                .map(|process| {
                    process.throughput =
                        Some(Throughput { membership_id: MembershipId(1), step, ..Throughput::default() })
                })
                .is_some()
        });
    }
}

async fn obey(
    mut orders: watch::Receiver<Option<Directive>>,
    report: watch::Sender<Report>,
    started: watch::Sender<Option<Instant>>,
) {
    while orders.changed().await.is_ok() {
        if let Some(Directive { order: Order::Run { attempt, membership, .. }, .. }) = &*orders.borrow() {
            started.send_replace(Some(Instant::now()));
            let process = Process { rank: Rank(membership.position as u32), ..Process::default() };
            return report
                .send_modify(|report| (report.attempt, report.processes) = (*attempt, vec![process]));
        }
    }
}
