//! Follows the pods of a job as they come and go, until it has ended and their last lines are out.

use std::collections::HashSet;
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event, watch_object, watcher};
use roundel_api::{HorovodJob, Phase};
use tokio::time::sleep;

use super::source::{LogLine, Reader};
use super::view::View;
use crate::error::{Error, Result, refuse};
use crate::{cluster, status, terminal};

/// A log that ends before its job may only have lost its connection.
const REOPEN_AFTER: Duration = Duration::from_secs(1);
/// Once the job has ended. The log of a pod on a silent node never does.
const LAST_LINES_TIMEOUT: Duration = Duration::from_secs(20);

struct Follower<'a> {
    view: View<'a>,
    /// The pods that exist.
    present: HashSet<String>,
    /// The pods whose containers have all ended.
    ended: HashSet<String>,
    open: HashSet<String>,
    /// The pods that have been read to their end.
    drained: HashSet<String>,
    /// A trouble that lasts is told once.
    warnings: HashSet<String>,
    phase: String,
}

pub async fn until_the_end(view: View<'_>, present: HashSet<String>) -> Result<()> {
    let mut jobs = pin!(watch_object(view.cluster.api(), &view.job.name_any()).default_backoff());
    let of_the_job = watcher::Config::default().labels(&cluster::selector(&view.job));
    let mut pods = pin!(watcher(view.cluster.api::<Pod>(), of_the_job).default_backoff());
    let mut readings = FuturesUnordered::new();
    let [ended, open, drained, warnings] = Default::default();
    let mut follower = Follower { view, present, ended, open, drained, warnings, phase: String::new() };
    // The watch lists the pods first, and again whenever it has fallen behind.
    let mut listed = HashSet::new();
    loop {
        readings.extend(follower.due()?.into_iter().map(|reader| next_line(reader, Duration::ZERO)));
        if follower.is_over() && follower.open.is_empty() && !follower.awaits_a_pod() {
            return follower.outcome();
        }
        // Lines alone change nothing of the above.
        loop {
            tokio::select! {
                // The status comes first, since it says whose the next lines are.
                biased;
                Some(job) = jobs.next() => match job {
                    Ok(job) => follower.observe_job(job)?,
                    Err(error) => follower.warn(watch_error("watch the job", error))?,
                },
                Some(event) = pods.next() => match event {
                    Ok(Event::Init) => listed.clear(),
                    Ok(Event::InitApply(pod)) => {
                        listed.insert(pod.name_any());
                        follower.observe_pod(&pod);
                    }
                    Ok(Event::InitDone) => follower.present.retain(|pod| listed.contains(pod)),
                    Ok(Event::Apply(pod)) => follower.observe_pod(&pod),
                    Ok(Event::Delete(pod)) => _ = follower.present.remove(&pod.name_any()),
                    Err(error) => follower.warn(watch_error("watch the job's pods", error))?,
                },
                Some((reader, outcome)) = readings.next() => match outcome {
                    Ok(Some(line)) => {
                        follower.view.print(&reader.pod, &line)?;
                        readings.push(next_line(reader, Duration::ZERO));
                        continue;
                    }
                    end => readings.extend(follower.reopen(reader.pod, end.err())?.map(|reader| next_line(reader, REOPEN_AFTER))),
                },
                () = sleep(LAST_LINES_TIMEOUT), if follower.is_over() => {
                    terminal::say("warning: the job has ended, but not all its logs have. Lines may be missing.");
                    return follower.outcome();
                }
            }
            break;
        }
    }
}

async fn next_line(mut reader: Reader, delay: Duration) -> (Reader, Result<Option<LogLine>>) {
    if !delay.is_zero() {
        sleep(delay).await;
    }
    let outcome = reader.next().await;
    (reader, outcome)
}

fn watch_error(action: &str, error: watcher::Error) -> Error {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    let source = match error {
        InitialListFailed(source) | WatchStartFailed(source) | WatchFailed(source) => source,
        WatchError(status) => kube::Error::Api(status),
        other => return Error::Refused(format!("cannot {action}: {other}")),
    };
    Error::Cluster { action: action.into(), source: source.into() }
}

impl Follower<'_> {
    fn is_over(&self) -> bool {
        self.view.job.status.as_ref().is_some_and(|status| status.phase.is_final())
    }

    fn observe_job(&mut self, job: Option<HorovodJob>) -> Result<()> {
        match job.filter(|job| job.uid() == self.view.job.uid()) {
            Some(job) => self.view.observe_job(job),
            None if self.is_over() => {}
            None => refuse!("the job {} was deleted", self.view.job.name_any()),
        }
        let (phase, message) = status::headline(&self.view.job);
        if phase != self.phase && !self.is_over() {
            // Further lines are a rank's output, which this command has printed already.
            let mut lines = message.lines();
            let first = lines.next().unwrap_or_default();
            terminal::say(&format!("{phase}: {first}{}", if lines.next().is_some() { " ..." } else { "" }));
        }
        self.phase = phase;
        Ok(())
    }

    fn observe_pod(&mut self, pod: &Pod) {
        if cluster::owns(&self.view.job, pod) {
            self.view.observe_pod(pod);
            self.present.insert(pod.name_any());
            if matches!(status::phase(pod), "Succeeded" | "Failed") {
                self.ended.insert(pod.name_any());
            }
        }
    }

    /// Readers for the pods that have none yet.
    fn due(&mut self) -> Result<Vec<Reader>> {
        // Pods that have been replaced must not count against the limit.
        self.view.sources.retain(|pod, _| self.present.contains(pod) || self.open.contains(pod));
        let mut pods = self.view.wanted()?;
        pods.retain(|pod| !self.drained.contains(pod) && self.open.insert(pod.clone()));
        Ok(pods.iter().map(|pod| self.view.sources[pod].read(self.view.cluster, true)).collect())
    }

    /// A short job can be over before the kubelet has reported that its pods started.
    fn awaits_a_pod(&self) -> bool {
        let incidents = self.view.job.status.iter().flat_map(|status| &status.incidents);
        let blamed: HashSet<_> = incidents.filter(|each| each.rank.is_some()).map(|each| &each.pod).collect();
        let mut unread =
            self.present.difference(&self.ended).filter(|pod| !self.view.sources.contains_key(*pod));
        unread.any(|pod| self.view.rank_map.knows(pod) || blamed.contains(pod))
    }

    fn reopen(&mut self, pod: String, error: Option<Error>) -> Result<Option<Reader>> {
        let is_gone =
            !self.present.contains(&pod) || error.as_ref().is_some_and(|error| error.code() == Some(404));
        let is_done = is_gone || self.is_over() || self.ended.contains(&pod);
        error.filter(|_| !is_gone).map_or(Ok(()), |error| self.warn(error))?;
        if is_done {
            self.open.remove(&pod);
            self.drained.insert(pod);
            return Ok(None);
        }
        Ok(Some(self.view.sources[&pod].read(self.view.cluster, true)))
    }

    /// Only a refusal is final. Whatever else fails is tried again.
    fn warn(&mut self, error: Error) -> Result<()> {
        match error.code() {
            Some(401 | 403) => return Err(error),
            // The watch has fallen behind, and lists again.
            Some(410) => {}
            _ if self.warnings.insert(error.to_string()) => terminal::say(&format!("warning: {error}")),
            _ => {}
        }
        Ok(())
    }

    fn outcome(&self) -> Result<()> {
        let (phase, message) = status::headline(&self.view.job);
        if self.view.job.status.as_ref().is_none_or(|status| status.phase != Phase::Complete) {
            refuse!("the job is {phase}: {message}");
        }
        terminal::say(&format!("{phase}: {message}"));
        Ok(())
    }
}
