//! Spans as the events of a Chrome trace. As in Horovod, each tensor is a process. Each rank is a thread in it.

use std::fmt;
use std::io::Write;

use rustc_hash::FxHashMap;
use serde_json::json;

use roundel_engine::SetId;
use roundel_engine::tracker::{Batch, OpKey, Span, Time};

pub(crate) const ENDING: &[u8] = b"\n]\n";
/// Past this the rows are forgotten, and a tensor that comes again gets new ones.
const MOST_ROWS: usize = 1 << 17;

struct Row {
    id: u64,
    busy_until: u64,
}

struct Tensor {
    id: u64,
    /// Requests with no name overlap, which events of one thread may not. So a rank can have several.
    rows: FxHashMap<usize, Vec<Row>>,
}

pub(crate) struct Trace {
    start: Time,
    tensors: FxHashMap<OpKey, Tensor>,
    rows: usize,
    last_id: u64,
    pub(crate) marks_cycles: bool,
    /// What has not been written yet. With [`ENDING`] after it, the whole is JSON.
    pub(crate) text: Vec<u8>,
}

impl Trace {
    pub(crate) fn new(start: Time, marks_cycles: bool) -> Self {
        let args = json!({"name": "job", "start_time_since_epoch_in_micros": start / 1000});
        let mut text =
            format!("[\n{}", json!({"ph": "M", "name": "process_name", "pid": 0, "args": args})).into();
        describe(&mut text, "process_sort_index", (0, 0), json!({"sort_index": 0}));
        Self { start, tensors: FxHashMap::default(), rows: 0, last_id: 0, marks_cycles, text }
    }

    /// A line across all rows.
    pub(crate) fn mark(&mut self, name: &str, at: Time, args: &serde_json::Value) {
        let at = at.saturating_sub(self.start) / 1000;
        let _ = write!(
            self.text,
            ",\n{{\"ph\":\"i\",\"s\":\"g\",\"name\":\"{name}\",\"pid\":0,\"tid\":0,\"ts\":{at},\"args\":{args}}}"
        );
    }

    pub(crate) fn add(&mut self, rank: usize, batch: &Batch, offset: i64) {
        batch.spans.iter().for_each(|span| self.add_span(rank, span, offset));
        if self.marks_cycles {
            batch.rounds.iter().for_each(|at| self.mark("CYCLE_START", *at, &json!({})));
        }
        if let Some(last) = batch.spans.last().filter(|_| batch.dropped > 0) {
            let args = json!({"rank": rank, "collectives": batch.dropped});
            self.mark("DROPPED", last.ended.saturating_add_signed(offset), &args);
        }
    }

    fn add_span(&mut self, rank: usize, span: &Span, offset: i64) {
        let start = self.start;
        // Whole microseconds, since a viewer that rounds fractions could make neighbours overlap.
        let at = |time: Time| time.saturating_add_signed(offset).saturating_sub(start) / 1000;
        let (submitted, ended) = (at(span.submitted), at(span.ended));
        if ended == 0 {
            return;
        }
        let (pid, tid) = self.row(&span.subject, rank, submitted, ended);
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
        if let Some(started) = span.started.map(at) {
            event(format_args!("QUEUE"), matched, started, "");
            event(format_args!("{}_{verb}", if span.by_nccl { "NCCL" } else { "GLOO" }), started, ended, "");
        }
    }

    /// The process and the thread in which the span fits. Viewers want threads' ids to be unique.
    fn row(&mut self, subject: &OpKey, rank: usize, from: u64, to: u64) -> (u64, u64) {
        if self.rows >= MOST_ROWS {
            (self.tensors, self.rows) = (FxHashMap::default(), 0);
        }
        let Self { tensors, text, last_id, .. } = self;
        let tensor = match tensors.get_mut(subject) {
            Some(known) => known,
            None => {
                *last_id += 1;
                let name = match subject.set {
                    SetId::GLOBAL => subject.name.clone(),
                    SetId(set) => format!("{} (process set {set})", subject.name),
                };
                describe(text, "process_name", (*last_id, *last_id), json!({"name": name}));
                describe(text, "process_sort_index", (*last_id, *last_id), json!({"sort_index": last_id}));
                tensors.entry(subject.clone()).or_insert(Tensor { id: *last_id, rows: FxHashMap::default() })
            }
        };
        let rows = tensor.rows.entry(rank).or_default();
        let index = rows.iter().position(|row| row.busy_until <= from).unwrap_or_else(|| {
            (*last_id, self.rows) = (*last_id + 1, self.rows + 1);
            describe(text, "thread_name", (tensor.id, *last_id), json!({"name": format!("rank {rank}")}));
            describe(text, "thread_sort_index", (tensor.id, *last_id), json!({"sort_index": rank}));
            rows.push(Row { id: *last_id, busy_until: 0 });
            rows.len() - 1
        });
        rows[index].busy_until = to;
        (tensor.id, rows[index].id)
    }
}

fn describe(text: &mut Vec<u8>, name: &str, (pid, tid): (u64, u64), args: serde_json::Value) {
    let _ = write!(text, ",\n{}", json!({"ph": "M", "name": name, "pid": pid, "tid": tid, "args": args}));
}
