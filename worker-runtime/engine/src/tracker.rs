//! This rank's record of its own requests: which are open, what they have cost, and their spans
//! while a timeline records. It is always on, so an entry costs a lock and a look at the clock.

#![expect(missing_docs, reason = "to be written")]

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use roundel_membership::Counters;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::request::Signature;
use crate::{Layout, Operation, SetId};

/// Spans that wait to be collected. More are counted and dropped.
const MOST_SPANS: usize = 16 << 10;
const LONGEST_NAME: usize = 256;
const MOST_SHAPES: usize = 8;
/// As many as a warning names.
pub const MAX_OVERDUE: usize = 6;

/// Nanoseconds since 1970, on a clock that never steps.
pub type Time = u64;

pub fn now() -> Time {
    static ORIGIN: LazyLock<(Instant, Time)> = LazyLock::new(|| {
        (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as Time)
    });
    ORIGIN.1 + ORIGIN.0.elapsed().as_nanos() as Time
}

/// What makes requests meet. A request with no name goes by its kind.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OpKey {
    pub set: SetId,
    pub name: String,
}

impl OpKey {
    fn new(set: SetId, name: Option<&str>, verb: &str) -> Self {
        let name = name.map_or_else(
            || format!("{verb}.noname"),
            |name| name[..name.floor_char_boundary(LONGEST_NAME)].into(),
        );
        Self { set, name }
    }
}

/// One request, from its submission to its end.
#[derive(Serialize, Deserialize)]
pub struct Span {
    pub subject: OpKey,
    pub verb: std::borrow::Cow<'static, str>,
    pub layouts: Vec<Layout>,
    pub bytes: u64,
    pub submitted: Time,
    pub matched: Option<Time>,
    pub started: Option<Time>,
    pub ended: Time,
    pub by_nccl: bool,
    pub failed: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Batch {
    pub spans: Vec<Span>,
    pub dropped: u64,
    pub rounds: Vec<Time>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.spans.is_empty() && self.rounds.is_empty()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Overdue {
    pub subject: OpKey,
    pub waited: Duration,
    /// All ranks have submitted it, though some may have finished it.
    pub matched: bool,
}

/// A rank's answer to a roll call.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RankStatus {
    pub counters: Counters,
    pub overdue: Vec<Overdue>,
    /// How many open requests it has of each subject that it was asked about.
    pub counts: Vec<usize>,
    pub joined: bool,
    /// Why its GPU tensors go through host memory, if they do.
    pub gpu_fallback: Option<String>,
}

/// Finds a request's entry. A request that was never entered has the default.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OpId(u64);

struct Entry {
    set: SetId,
    name: Option<String>,
    verb: &'static str,
    /// A rank that has joined waits by choice.
    is_join: bool,
    submitted: Time,
    matched: Option<Time>,
    started: Option<Time>,
    by_nccl: bool,
}

impl Entry {
    fn subject(&self) -> OpKey {
        OpKey::new(self.set, self.name.as_deref(), self.verb)
    }
}

#[derive(Default)]
struct Book {
    open: FxHashMap<OpId, Entry>,
    entered: u64,
    unmatched: usize,
    waiting_since: Time,
    counters: Counters,
    batch: Batch,
    gpu_fallback: Option<String>,
    stirred: bool,
    /// The monitor sleeps with no deadline, and must be rung.
    dozing: bool,
}

impl Book {
    fn stop_waiting(&mut self, at: Time) {
        self.unmatched -= 1;
        if self.unmatched == 0 {
            self.counters.wait_nanoseconds += at.saturating_sub(self.waiting_since);
        }
    }

    fn count(&mut self, bytes: u64, latency: u64) {
        let counters = &mut self.counters;
        counters.collectives += 1;
        counters.bytes = counters.bytes.wrapping_add(bytes);
        counters.latency_nanoseconds = counters.latency_nanoseconds.wrapping_add(latency);
    }
}

pub struct OpTracker {
    book: Mutex<Book>,
    recording: AtomicBool,
    marks_rounds: AtomicBool,
    clapper: UnixStream,
    /// Readable once the monitor has been rung.
    pub ear: UnixStream,
}

impl OpTracker {
    pub fn new() -> io::Result<Self> {
        let (clapper, ear) = UnixStream::pair()?;
        clapper.set_nonblocking(true)?;
        ear.set_nonblocking(true)?;
        Ok(Self { book: Mutex::default(), recording: false.into(), marks_rounds: false.into(), clapper, ear })
    }

    pub fn wake(&self) {
        // A full socket is already readable.
        let _ = (&self.clapper).write(&[0]);
    }

    pub fn hush(&self) {
        let _ = (&self.ear).read(&mut [0; 64]);
    }

    fn stir(&self, book: &mut Book) {
        book.stirred = true;
        if std::mem::take(&mut book.dozing) {
            self.wake();
        }
    }

    /// Whether a request is open, or has been since this was last asked. If not, the next one rings.
    pub fn is_busy(&self) -> bool {
        let mut book = self.book.lock();
        book.dozing = !std::mem::take(&mut book.stirred) && book.open.is_empty();
        !book.dozing
    }

    pub fn record(&self, spans: bool, rounds: bool) {
        self.recording.store(spans, Ordering::Relaxed);
        self.marks_rounds.store(rounds, Ordering::Relaxed);
    }

    pub fn is_recording(&self) -> bool {
        self.recording.load(Ordering::Relaxed)
    }

    pub(crate) fn open(&self, signature: &Signature, submitted: Time) -> OpId {
        let entry = Entry {
            set: signature.set,
            name: signature.name.clone(),
            verb: signature.operation.verb(),
            is_join: signature.operation == Operation::Join,
            submitted,
            matched: None,
            started: None,
            by_nccl: false,
        };
        let mut book = self.book.lock();
        if !entry.is_join {
            book.unmatched += 1;
            if book.unmatched == 1 {
                book.waiting_since = submitted;
            }
        }
        book.entered += 1;
        let op_id = OpId(book.entered);
        book.open.insert(op_id, entry);
        self.stir(&mut book);
        op_id
    }

    pub(crate) fn note_gpu_fallback(&self, cause: &str) {
        self.book.lock().gpu_fallback = Some(cause.into());
    }

    pub fn round(&self) {
        if self.marks_rounds.load(Ordering::Relaxed) {
            let rounds = &mut self.book.lock().batch.rounds;
            rounds.extend((rounds.len() < MOST_SPANS).then(now));
        }
    }

    pub fn matched(&self, op_ids: impl Iterator<Item = OpId>) {
        let (at, mut book) = (now(), self.book.lock());
        for op_id in op_ids {
            let Some(entry) = book.open.get_mut(&op_id) else { continue };
            if entry.matched.replace(at).is_none() && !entry.is_join {
                book.stop_waiting(at);
            }
        }
    }

    pub fn started(&self, op_ids: impl Iterator<Item = OpId>, by_nccl: bool) {
        if self.is_recording() {
            let (at, mut book) = (now(), self.book.lock());
            for op_id in op_ids {
                if let Some(entry) = book.open.get_mut(&op_id) {
                    (entry.started, entry.by_nccl) = (Some(at), by_nccl);
                }
            }
        }
    }

    pub fn close(&self, op_id: OpId, layouts: &[Layout], failed: bool) {
        let bytes = layouts.iter().map(|layout| layout.bytes() as u64).fold(0, u64::saturating_add);
        let (ended, mut book) = (now(), self.book.lock());
        let Some(entry) = book.open.remove(&op_id) else { return };
        if entry.matched.is_none() && !entry.is_join {
            book.stop_waiting(ended);
        }
        if !failed && !entry.is_join {
            book.count(bytes, ended.saturating_sub(entry.submitted));
        }
        self.stir(&mut book);
        if self.is_recording() && book.batch.spans.len() == MOST_SPANS {
            book.batch.dropped += 1;
        } else if self.is_recording() {
            let Entry { submitted, matched, started, by_nccl, verb, .. } = entry;
            book.batch.spans.push(Span {
                subject: entry.subject(),
                verb: verb.into(),
                layouts: layouts.iter().take(MOST_SHAPES).cloned().collect(),
                bytes,
                submitted,
                matched,
                started,
                ended,
                by_nccl,
                failed,
            });
        }
    }

    /// A request that was over within its round, and so spent all its time waiting for the others.
    pub fn try_small_allreduce(&self, bytes: usize, took: Duration) {
        let (took, mut book) = (took.as_nanos() as u64, self.book.lock());
        book.count(bytes as u64, took);
        book.counters.wait_nanoseconds += took;
        self.stir(&mut book);
    }

    pub fn take_batch(&self) -> Batch {
        std::mem::take(&mut self.book.lock().batch)
    }

    /// Requests count as overdue once they are older than `patience`.
    pub fn status(&self, patience: Option<Duration>, asked: &[OpKey]) -> RankStatus {
        let (book, at) = (self.book.lock(), now());
        let age = |entry: &Entry| Duration::from_nanos(at.saturating_sub(entry.submitted));
        let is_late = |entry: &Entry| !entry.is_join && patience.is_some_and(|most| age(entry) >= most);
        let mut late: Vec<_> = book.open.iter().filter(|(_, entry)| is_late(entry)).collect();
        late.sort_unstable_by_key(|(op_id, _)| **op_id);
        let overdue = late.into_iter().take(MAX_OVERDUE).map(|(_, entry)| Overdue {
            subject: entry.subject(),
            waited: age(entry),
            matched: entry.matched.is_some(),
        });
        let mut counts = vec![0; asked.len()];
        for subject in book.open.values().filter(|_| !asked.is_empty()).map(Entry::subject) {
            asked.iter().position(|each| *each == subject).into_iter().for_each(|index| counts[index] += 1);
        }
        let mut counters = book.counters;
        if book.unmatched > 0 {
            counters.wait_nanoseconds += at.saturating_sub(book.waiting_since);
        }
        let joined = book.open.values().any(|entry| entry.is_join);
        RankStatus {
            counters,
            overdue: overdue.collect(),
            counts,
            joined,
            gpu_fallback: book.gpu_fallback.clone(),
        }
    }
}
