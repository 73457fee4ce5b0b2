//! Spans as the events of a Chrome trace. As in Horovod, each tensor is a process. Each rank is a thread in it.

use std::fmt;
use std::io::Write;

use roundel_collectives::Rank;
use roundel_engine::SetId;
use roundel_engine::tracker::{Batch, Executor, OpKey, Recording, Span, Time};
use rustc_hash::FxHashMap;
use serde_json::json;

pub(crate) const ENDING: &[u8] = b"\n]\n";
/// Past this the rows are forgotten, and a tensor that comes again gets new ones.
const MAX_ROWS: usize = 1 << 17;

struct Row {
    id: u64,
    busy_until: u64,
}

struct Tensor {
    id: u64,
    /// Operations with no name overlap, which events of one thread may not. So a rank can have several.
    rows: FxHashMap<Rank, Vec<Row>>,
}

pub(crate) struct Trace {
    start: Time,
    tensors: FxHashMap<OpKey, Tensor>,
    rows: usize,
    last_id: u64,
    /// What it wants the trackers to keep.
    pub(crate) recording: Recording,
    /// What has not been written yet. With [`ENDING`] after it, the whole is JSON.
    pub(crate) text: Vec<u8>,
}

impl Trace {
    pub(crate) fn new(start: Time, recording: Recording) -> Self {
        let args = json!({"name": "job", "start_time_since_epoch_in_micros": start / 1000});
        let mut text =
            format!("[\n{}", json!({"ph": "M", "name": "process_name", "pid": 0, "args": args})).into();
        add_metadata(&mut text, "process_sort_index", (0, 0), json!({"sort_index": 0}));
        Self { start, tensors: FxHashMap::default(), rows: 0, last_id: 0, recording, text }
    }

    /// Adds an instant event, which viewers draw as a line across all rows.
    pub(crate) fn mark(&mut self, name: &str, at: Time, args: &serde_json::Value) {
        let at = at.saturating_sub(self.start) / 1000;
        let _ = write!(
            self.text,
            ",\n{{\"ph\":\"i\",\"s\":\"g\",\"name\":\"{name}\",\"pid\":0,\"tid\":0,\"ts\":{at},\"args\":{args}}}"
        );
    }

    /// Adding `offset` takes the spans' times to this process's clock.
    pub(crate) fn add(&mut self, rank: Rank, batch: &Batch, offset: i64) {
        for span in &batch.spans {
            self.add_span(rank, span, offset);
        }
        if self.recording == Recording::SpansAndRounds {
            for at in &batch.rounds {
                self.mark("CYCLE_START", *at, &json!({}));
            }
        }
        if let Some(last) = batch.spans.last().filter(|_| batch.dropped > 0) {
            let args = json!({"rank": rank, "collectives": batch.dropped});
            self.mark("DROPPED", last.ended.saturating_add_signed(offset), &args);
        }
    }

    fn add_span(&mut self, rank: Rank, span: &Span, offset: i64) {
        let start = self.start;
        // Whole microseconds, since a viewer that rounds fractions could make neighbours overlap.
        let at = |time: Time| time.saturating_add_signed(offset).saturating_sub(start) / 1000;
        let (submitted, ended) = (at(span.submitted), at(span.ended));
        // The operation was over before this trace began.
        if ended == 0 {
            return;
        }
        let (pid, tid) = self.row(&span.key, rank, submitted, ended);
        let mut event = |name: fmt::Arguments<'_>, from: u64, to: u64, args: &str| {
            let length = to.saturating_sub(from);
            let _ = write!(
                self.text,
                ",\n{{\"ph\":\"X\",\"name\":\"{name}\",\"pid\":{pid},\"tid\":{tid},\"ts\":{from},\"dur\":{length}{args}}}"
            );
        };
        let verb = span.verb.to_ascii_uppercase();
        let failed = if span.failed { ",\"failed\":true" } else { "" };
        let args = format!(",\"args\":{{\"rank\":{rank}{failed}}}");
        event(format_args!("NEGOTIATE_{verb}"), submitted, span.matched.map_or(ended, at), &args);
        event(format_args!("{rank}"), submitted, submitted, "");
        let Some(matched) = span.matched.map(at) else { return };
        let layout = span.layouts.first().map_or_else(String::new, |first| {
            let shapes: Vec<_> = span.layouts.iter().map(|layout| format!("{:?}", layout.shape)).collect();
            format!(",\"dtype\":\"{}\",\"shape\":\"{}\"", first.dtype, shapes.join(" "))
        });
        let args = format!(",\"args\":{{\"rank\":{rank},\"bytes\":{}{layout}{failed}}}", span.bytes);
        event(format_args!("{verb}"), matched, ended, &args);
        if let Some((started, executor)) = span.started {
            let started = at(started);
            // Horovod names the transfer after its library.
            let library = match executor {
                Executor::Host => "GLOO",
                Executor::Nccl => "NCCL",
            };
            event(format_args!("QUEUE"), matched, started, "");
            event(format_args!("{library}_{verb}"), started, ended, "");
        }
    }

    /// The process and the thread in which the span fits. Viewers want threads' ids to be unique.
    fn row(&mut self, key: &OpKey, rank: Rank, from: u64, to: u64) -> (u64, u64) {
        if self.rows >= MAX_ROWS {
            self.tensors.clear();
            self.rows = 0;
        }
        let Self { tensors, text, last_id, .. } = self;
        let tensor = match tensors.get_mut(key) {
            Some(known) => known,
            None => {
                *last_id += 1;
                let name = match key.set {
                    SetId::GLOBAL => key.name.clone(),
                    SetId(set) => format!("{} (process set {set})", key.name),
                };
                add_metadata(text, "process_name", (*last_id, *last_id), json!({"name": name}));
                add_metadata(
                    text,
                    "process_sort_index",
                    (*last_id, *last_id),
                    json!({"sort_index": last_id}),
                );
                tensors.entry(key.clone()).or_insert(Tensor { id: *last_id, rows: FxHashMap::default() })
            }
        };
        let rows = tensor.rows.entry(rank).or_default();
        let index = rows.iter().position(|row| row.busy_until <= from).unwrap_or_else(|| {
            *last_id += 1;
            self.rows += 1;
            add_metadata(text, "thread_name", (tensor.id, *last_id), json!({"name": format!("rank {rank}")}));
            add_metadata(text, "thread_sort_index", (tensor.id, *last_id), json!({"sort_index": rank}));
            rows.push(Row { id: *last_id, busy_until: 0 });
            rows.len() - 1
        });
        rows[index].busy_until = to;
        (tensor.id, rows[index].id)
    }
}

fn add_metadata(text: &mut Vec<u8>, name: &str, (pid, tid): (u64, u64), args: serde_json::Value) {
    let _ = write!(text, ",\n{}", json!({"ph": "M", "name": name, "pid": pid, "tid": tid, "args": args}));
}
