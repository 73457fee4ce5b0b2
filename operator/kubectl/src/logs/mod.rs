//! `logs`: the output of all ranks in the order of time, or that of one rank wherever it runs.

mod follow;
mod options;
mod rank_map;
mod source;
mod view;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use roundel_api::HorovodJob;

pub use self::options::{Logs, Reach};
use self::rank_map::RankMap;
use self::view::View;
use crate::cluster::Cluster;
use crate::error::{Result, refuse};
use crate::status;

impl Logs {
    pub fn following(job: String, reach: Reach) -> Self {
        Self { job, rank: None, follow: true, tail: None, timestamps: false, reach }
    }

    pub async fn execute(&self, cluster: &Cluster) -> Result<()> {
        self.show(cluster, cluster.job(&self.job).await?).await
    }

    pub async fn show(&self, cluster: &Cluster, job: HorovodJob) -> Result<()> {
        let pods = cluster.pods(&job).await?;
        let mut view = View {
            options: self,
            cluster,
            job: job.clone(),
            sources: BTreeMap::new(),
            rank_map: RankMap::default(),
        };
        view.observe_job(job);
        for pod in &pods {
            view.observe_pod(pod);
        }
        // As for kubectl, -1 is all lines. So is the log of a pod that starts later.
        for source in view.sources.values_mut() {
            source.tail = self.tail.filter(|lines| *lines >= 0);
        }
        view.check_rank()?;
        let unread = view.print_history().await?;
        if self.follow {
            return follow::until_the_end(view, pods.iter().map(Pod::name_any).collect()).await;
        }
        if view.sources.is_empty() {
            let (phase, message) = status::headline(&view.job);
            refuse!("no pod of the job has a log. It is {phase}: {message}");
        } else if unread > 0 {
            refuse!("the logs of {unread} of {} pods are incomplete", view.sources.len());
        } else if let Some(rank) = self.rank
            && !view.sources.iter().any(|(pod, source)| view.rank_map.has_held(pod, source.slots, rank))
        {
            refuse!("no pod that is left has held rank {rank}");
        }
        Ok(())
    }
}
