//! Captures streams into graphs, with CUDA's rules for what may happen meanwhile, and replays them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_uint;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::ffi::{exports, violation};

/// Queues one piece of work on the stream that it is given.
type Node = Arc<dyn Fn(usize) + Send + Sync>;
/// The nodes that come before some point of a capture.
type Ancestors = BTreeSet<usize>;

struct Capture {
    origin: usize,
    streams: BTreeMap<usize, Ancestors>,
    nodes: Vec<Node>,
}

struct Graphs {
    capture: Option<Capture>,
    captured_events: BTreeMap<usize, Ancestors>,
    finished: Vec<Vec<Node>>,
}

static GRAPHS: Mutex<Graphs> =
    Mutex::new(Graphs { capture: None, captured_events: BTreeMap::new(), finished: Vec::new() });

pub fn is_capturing(stream: usize) -> bool {
    GRAPHS.lock().capture.as_ref().is_some_and(|capture| capture.streams.contains_key(&stream))
}

/// No graph is ever destroyed here.
pub fn any_exists() -> bool {
    !GRAPHS.lock().finished.is_empty()
}

/// Has `enqueue` put its work on `stream` now, or else at each replay of the graph that it is captured in.
pub fn run_or_capture(stream: usize, enqueue: impl Fn(usize) + Send + Sync + 'static) {
    if let Some(Capture { streams, nodes, .. }) = &mut GRAPHS.lock().capture
        && let Some(ancestors) = streams.get_mut(&stream)
    {
        ancestors.insert(nodes.len());
        return nodes.push(Arc::new(enqueue));
    }
    enqueue(stream);
}

/// Returns whether the stream is being captured, in which case the event only stands for a dependency.
pub fn record(event: usize, stream: usize) -> bool {
    let Graphs { capture, captured_events, .. } = &mut *GRAPHS.lock();
    let ancestors = capture.as_ref().and_then(|capture| capture.streams.get(&stream));
    ancestors.map(|ancestors| captured_events.insert(event, ancestors.clone())).is_some()
}

/// Returns whether the event is a captured one, which draws the stream into the capture.
pub fn wait(stream: usize, event: usize) -> bool {
    let Graphs { capture, captured_events, .. } = &mut *GRAPHS.lock();
    match (capture, captured_events.get(&event)) {
        (Some(capture), Some(ancestors)) => capture.streams.entry(stream).or_default().extend(ancestors),
        (None, Some(_)) => violation("a wait for an event of a capture that has ended"),
        (Some(capture), None) if capture.streams.contains_key(&stream) => {
            violation("a stream that is being captured waits for an event from outside the capture")
        }
        (_, None) => return false,
    }
    true
}

pub fn refuse_query(event: usize) {
    if GRAPHS.lock().captured_events.contains_key(&event) {
        violation("a query of a captured event has broken the capture");
    }
}

// A graph needs no instantiating here.
exports! {
    fn cuStreamBeginCapture_v2(origin: usize, _: c_uint) {
        let streams = [(origin, Ancestors::new())].into();
        GRAPHS.lock().capture = Some(Capture { origin, streams, nodes: Vec::new() });
        0
    }

    fn cuStreamEndCapture(_: usize, graph: *mut usize) {
        let mut graphs = GRAPHS.lock();
        let capture = graphs.capture.take().unwrap_or_else(|| violation("a capture ends that never began"));
        if capture.streams[&capture.origin].len() < capture.nodes.len() {
            violation("a capture ends with work that its stream has not waited for");
        }
        unsafe { *graph = graphs.finished.len() };
        graphs.finished.push(capture.nodes);
        0
    }

    fn cuGraphLaunch(graph: usize, stream: usize) {
        let nodes = GRAPHS.lock().finished[graph].clone();
        nodes.iter().for_each(|enqueue| enqueue(stream));
        0
    }
}
