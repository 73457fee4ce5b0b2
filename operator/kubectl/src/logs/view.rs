//! Chooses the pods to read, merges their logs and labels each line with its rank.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use roundel_api::HorovodJob;

use super::options::Logs;
use super::rank_map::RankMap;
use super::source::{LogLine, Reader, Source};
use crate::cluster::Cluster;
use crate::error::{Result, refuse};
use crate::terminal;

/// What is known of a job while its logs are printed.
pub struct View<'a> {
    pub options: &'a Logs,
    pub cluster: &'a Cluster,
    pub job: HorovodJob,
    /// The pods whose training container has started.
    pub sources: BTreeMap<String, Source>,
    pub rank_map: RankMap,
}

impl View<'_> {
    pub fn observe_job(&mut self, job: HorovodJob) {
        if let Some(status) = &job.status {
            self.rank_map.observe(status);
        }
        self.job = job;
    }

    pub fn observe_pod(&mut self, pod: &Pod) {
        if let Some(source) = Source::of(pod) {
            self.sources.entry(pod.name_any()).or_insert(source);
        }
    }

    pub fn check_rank(&self) -> Result<()> {
        let (Some(rank), Some(status)) = (self.options.rank, &self.job.status) else { return Ok(()) };
        let size = status.membership.as_ref().map_or(0, |membership| membership.ranks);
        if size > 0 && rank >= size {
            let problem = format!("the job has no rank {rank} at present. Its ranks are 0 to {}.", size - 1);
            if self.job.spec.min_replicas.is_none() {
                refuse!("{problem}");
            }
            terminal::say(&format!("warning: {problem}"));
        }
        Ok(())
    }

    /// The pods to read.
    pub fn wanted(&self) -> Result<Vec<String>> {
        let is_within_limit = self.options.reach.check(self.sources.len()).is_ok();
        let may_hold = |rank, pod: &str, source: &Source| {
            // Only its log tells which ranks a pod has held before.
            let has_a_past = self.job.spec.min_replicas.is_some() || !self.rank_map.knows(pod);
            self.rank_map.has_held(pod, source.slots, rank) || (has_a_past && is_within_limit)
        };
        let wanted = self
            .sources
            .iter()
            .filter(|(pod, source)| self.options.rank.is_none_or(|rank| may_hold(rank, pod, source)));
        let pods: Vec<_> = wanted.map(|(pod, _)| pod.clone()).collect();
        self.options.reach.check(pods.len()).map(|()| pods)
    }

    /// A failed job's status has no members, so only the lines that announce ranks tell them. `--tail`
    /// skips those, and the first lines on stdout can overtake them.
    async fn read_announcements(&mut self, pods: &[String]) {
        let unknown = pods.iter().filter(|pod| !self.rank_map.knows(pod));
        let opening = async |pod| (pod, self.sources[pod].opening(self.cluster).await);
        for (pod, lines) in join_all(unknown.map(opening)).await {
            for line in &lines {
                self.rank_map.attribute(pod, self.sources[pod].slots, line);
            }
        }
    }

    /// Merges what the pods have printed so far, holding one line of each. Returns how many failed.
    pub async fn print_history(&mut self) -> Result<usize> {
        let pods = self.wanted()?;
        self.read_announcements(&pods).await;
        let mut readers: Vec<_> =
            pods.iter().map(|pod| self.sources[pod].read(self.cluster, false)).collect();
        let mut arrivals: Vec<_> =
            join_all(readers.iter_mut().map(Reader::next)).await.into_iter().enumerate().collect();
        let mut heads = BinaryHeap::new();
        let mut failures = 0;
        loop {
            for (index, arrival) in arrivals.drain(..) {
                match arrival {
                    Ok(line) => heads.extend(line.map(|line| Reverse((line, index)))),
                    Err(error) if matches!(error.code(), Some(401 | 403)) => return Err(error),
                    Err(error) => {
                        terminal::say(&format!("warning: {error}"));
                        failures += 1;
                    }
                }
            }
            let Some(Reverse((line, index))) = heads.pop() else { return Ok(failures) };
            self.print(&pods[index], &line)?;
            arrivals.push((index, readers[index].next().await));
        }
    }

    pub fn print(&mut self, pod: &str, line: &LogLine) -> Result<()> {
        let Some(source) = self.sources.get_mut(pod) else { return Ok(()) };
        source.seen_until = source.seen_until.max(Some(line.time));
        let (rank, text) = self.rank_map.attribute(pod, source.slots, line);
        let label = match (self.options.rank, rank) {
            (None, Some(rank)) => format!("[{rank}] "),
            (None, None) => format!("[{pod}] "),
            (wanted, rank) if wanted == rank => String::new(),
            _ => return Ok(()),
        };
        let time = if self.options.timestamps { format!("{:.6} ", line.time) } else { String::new() };
        // A progress bar would write over the label, so only its last state is shown.
        let text = text.rsplit('\r').find(|state| !state.trim().is_empty()).unwrap_or_default();
        terminal::print(&format!("{time}{label}{}\n", terminal::inert(text)))
    }
}
