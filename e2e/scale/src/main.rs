//! Benchmarks the operator on the lab's real API server and scheduler, with simulated nodes and agents,
//! beside Kubernetes' own controller of Indexed Jobs. `make bench-scale` runs it.

mod agent;
mod error;
mod nodes;
mod operator;

use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use kube::api::{ApiResource, DeleteParams, DynamicObject};
use kube::{Api, Client};
use roundel_api::HorovodJob;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::agent::Agent;
use crate::error::Result;
use crate::nodes::MAX_CONCURRENT_REQUESTS;
use crate::operator::{Leader, kubectl, writes};

/// Jobs, and the pods of each.
const CASES: [(usize, usize); 4] = [(1, 100), (1, 1024), (100, 1), (100, 10)];
const WATCHED_FOR: Duration = Duration::from_secs(10);
const CASE_TIMEOUT: Duration = Duration::from_secs(600);
const JOBS: [&str; 1] = ["horovodjobs"];

#[tokio::main]
async fn main() -> Result<()> {
    if std::env::var("ROUNDEL_CLUSTER").as_deref() != Ok("lab") {
        return Err("this fills a cluster with false nodes, so it runs only on the lab".into());
    }
    let client = Client::try_default().await?;
    nodes::register(&client).await?;
    println!(
        "| jobs × pods | all created | Job controller | all bound | Job controller | last join to membership | peak memory | processor | status writes | writes at rest | progress writes a job |"
    );
    println!("|{}", " --- |".repeat(11));
    let cases = async {
        for (jobs, pods) in CASES {
            timeout(CASE_TIMEOUT, measure(&client, jobs, pods)).await??;
        }
        Ok(())
    };
    tokio::select! {
        outcome = cases => outcome,
        outcome = nodes::keep_alive(client.clone()) => outcome,
    }
}

async fn measure(client: &Client, jobs: usize, pods: usize) -> Result<()> {
    let trainer = json!({"name": "train", "image": "stock:1", "command": ["python"], "resources": {"limits": {"nvidia.com/gpu": 1}}});
    let tolerations = json!([{"key": "nvidia.com/gpu", "operator": "Exists"}]);
    let template =
        json!({"spec": {"containers": [trainer], "tolerations": tolerations, "restartPolicy": "Never"}});
    let case = |name, kind| Case { client, namespace: format!("{name}-{jobs}-{pods}"), kind, jobs, pods };

    let peer = case("peer", ApiResource::erase::<Job>(&()));
    let indexed =
        json!({"completionMode": "Indexed", "completions": pods, "parallelism": pods, "template": template});
    let (peer_created, peer_bound) = peer.submit(indexed).await?;
    peer.remove().await?;

    let ours = case("roundel", ApiResource::erase::<HorovodJob>(&()));
    let (leader, writes_before) = (Leader::fresh(client).await?, writes(client, &JOBS).await?);
    let (created, bound) = ours.submit(json!({"replicas": pods, "template": template})).await?;
    let (agents, formed) = ours.start(&leader).await?;
    sleep(WATCHED_FOR).await;
    let (status_writes, processor) =
        (writes(client, &JOBS).await? - writes_before - jobs as u64, leader.processor_seconds()?);

    let everything = ["horovodjobs", "pods", "services", "events"];
    let before = writes(client, &everything).await?;
    sleep(WATCHED_FOR).await;
    let at_rest = writes(client, &everything).await? - before;
    for step in 1..=100 {
        agents.iter().for_each(|agent| agent.report_step(step));
        sleep(WATCHED_FOR / 100).await;
    }
    let progress = (writes(client, &everything).await? - before - at_rest) as f64 / jobs as f64;
    println!(
        "| {jobs} × {pods} | {created:.1} s | {peer_created:.1} s | {bound:.1} s | {peer_bound:.1} s | {formed:.2} s | {:.0} MiB | {processor:.1} s | {status_writes} | {at_rest} | {progress:.1} |",
        leader.peak_mebibytes()?,
    );
    drop(agents);
    ours.remove().await
}

struct Case<'a> {
    client: &'a Client,
    namespace: String,
    kind: ApiResource,
    jobs: usize,
    pods: usize,
}

impl Case<'_> {
    fn api<K: kube::Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>>(
        &self,
    ) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    fn job_api(&self) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), &self.namespace, &self.kind)
    }

    /// Returns the seconds until all pods exist, and until all have nodes.
    async fn submit(&self, spec: Value) -> Result<(f64, f64)> {
        kubectl(&format!("create namespace {}", self.namespace))?;
        sleep(Duration::from_secs(3)).await;
        let ((created, mut all), (bound, mut placed)) = (watch::channel(0), watch::channel(0));
        let (api, start) = (self.job_api(), Instant::now());
        let create = async |number| {
            let job = DynamicObject::new(&format!("job{number}"), &self.kind).data(json!({"spec": spec}));
            api.create(&Default::default(), &job).await.map(drop)
        };
        let time = async |count: &mut watch::Receiver<usize>| {
            count.wait_for(|count| *count >= self.jobs * self.pods).await?;
            Result::Ok(start.elapsed().as_secs_f64())
        };
        let submit = async {
            Ok(stream::iter(0..self.jobs)
                .map(Ok)
                .try_for_each_concurrent(MAX_CONCURRENT_REQUESTS, create)
                .await?)
        };
        let counters = async {
            tokio::try_join!(
                nodes::count(self.api(), "", created),
                nodes::count(self.api(), "spec.nodeName!=", bound)
            )
        };
        tokio::select! {
            times = async { tokio::try_join!(submit, time(&mut all), time(&mut placed)) } => times.map(|((), all, placed)| (all, placed)),
            outcome = counters => outcome.and(Err("a watch ended".into())),
        }
    }

    /// Returns the agents, and the seconds from the last one's join until all have their directives.
    async fn start(&self, leader: &Leader) -> Result<(Vec<Agent>, f64)> {
        let (pods, accounts) =
            (self.api::<Pod>().list(&Default::default()).await?.items, self.api::<ServiceAccount>());
        nodes::start(&self.api(), &pods).await?;
        let joins =
            pods.iter().enumerate().map(|(number, pod)| Agent::join(&accounts, pod, &leader.address, number));
        let mut agents: Vec<_> = stream::iter(joins).buffered(MAX_CONCURRENT_REQUESTS).try_collect().await?;
        let last_join = agents.iter().map(|agent| agent.joined_at).max().ok_or("there are no pods")?;
        let mut last_start = last_join;
        for agent in &mut agents {
            last_start = last_start.max(agent.started_at().await?);
        }
        Ok((agents, (last_start - last_join).as_secs_f64()))
    }

    async fn remove(&self) -> Result<()> {
        self.job_api().delete_collection(&DeleteParams::background(), &Default::default()).await?;
        // No kubelet will confirm that a pod has ended, and the Job controller has a finalizer on each of its own.
        while !self.api::<Pod>().list_metadata(&Default::default()).await?.items.is_empty() {
            let _ = self
                .api::<Pod>()
                .delete_collection(&DeleteParams::default().grace_period(0), &Default::default())
                .await;
            sleep(Duration::from_secs(2)).await;
        }
        Ok(())
    }
}
