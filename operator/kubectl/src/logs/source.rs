//! One pod's log, line by line, from where the last reading stopped.

use std::pin::Pin;

use futures::{AsyncBufRead, AsyncBufReadExt};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::api::LogParams;
use kube::{Api, ResourceExt};

use crate::cluster::{Cluster, REQUEST_TIMEOUT, ask};
use crate::error::{Result, refuse};

/// Only the training container has this variable.
const SLOTS_VARIABLE: &str = "ROUNDEL_SLOTS";
const OPENING_BYTES: i64 = 4096;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct LogLine {
    pub time: Timestamp,
    pub text: String,
}

pub struct Source {
    pod: String,
    container: String,
    pub slots: u32,
    pub tail: Option<i64>,
    pub seen_until: Option<Timestamp>,
}

impl Source {
    /// `None` until the training container has started.
    pub fn of(pod: &Pod) -> Option<Self> {
        let (container, slots) = pod.spec.as_ref()?.containers.iter().find_map(|container| {
            let slots = container.env.iter().flatten().rfind(|variable| variable.name == SLOTS_VARIABLE)?;
            Some((container.name.clone(), slots.value.as_ref()?.parse().ok().filter(|slots| *slots > 0)?))
        })?;
        let status =
            pod.status.as_ref()?.container_statuses.iter().flatten().find(|each| each.name == container)?;
        let has_started = status.container_id.is_some() && status.state.as_ref()?.waiting.is_none();
        has_started.then(|| Self { pod: pod.name_any(), container, slots, tail: None, seen_until: None })
    }

    pub fn read(&self, cluster: &Cluster, follow: bool) -> Reader {
        let request = LogParams {
            container: Some(self.container.clone()),
            follow,
            timestamps: true,
            since_time: self.seen_until,
            tail_lines: self.tail.filter(|_| self.seen_until.is_none()),
            ..LogParams::default()
        };
        Reader { pods: cluster.api(), pod: self.pod.clone(), request, body: None }
    }

    /// The first few lines, or none if they cannot be read.
    pub async fn opening(&self, cluster: &Cluster) -> Vec<LogLine> {
        let (mut reader, mut lines) = (self.read(cluster, false), Vec::new());
        reader.request.tail_lines = None;
        reader.request.limit_bytes = Some(OPENING_BYTES);
        while let Ok(Some(line)) = reader.next().await {
            lines.push(line);
        }
        lines
    }
}

pub struct Reader {
    pods: Api<Pod>,
    pub pod: String,
    request: LogParams,
    body: Option<Pin<Box<dyn AsyncBufRead>>>,
}

impl Reader {
    pub async fn next(&mut self) -> Result<Option<LogLine>> {
        let action = || format!("read the log of {}", self.pod);
        let body = match &mut self.body {
            Some(body) => body,
            none => {
                none.insert(Box::pin(ask(action(), self.pods.log_stream(&self.pod, &self.request)).await?))
            }
        };
        loop {
            let mut bytes = Vec::new();
            let reading = body.read_until(b'\n', &mut bytes);
            let outcome = if self.request.follow {
                reading.await
            } else {
                tokio::time::timeout(REQUEST_TIMEOUT, reading).await.unwrap_or_else(|late| Err(late.into()))
            };
            match outcome {
                Ok(0) => return Ok(None),
                Ok(_) => {}
                Err(error) => refuse!("cannot {}: {error}", action()),
            }
            let whole = String::from_utf8_lossy(bytes.strip_suffix(b"\n").unwrap_or(&bytes));
            let Some((Ok(time), text)) = whole.split_once(' ').map(|(time, text)| (time.parse(), text))
            else {
                // The kubelet reports some of its own errors in place of the log.
                refuse!("cannot {}: {whole}", action());
            };
            // The server rounds sinceTime down to a second.
            if Some(time) > self.request.since_time {
                return Ok(Some(LogLine { time, text: text.into() }));
            }
        }
    }
}
