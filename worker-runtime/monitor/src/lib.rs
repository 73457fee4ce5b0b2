//! Timelines, stalls and stragglers. A thread in each rank talks to one in rank 0, on a line of its own.
//!
//! Rounds cannot carry this: a rank with nothing pending leaves them unanswered, and that is the
//! rank that a stall is about. The threads need nothing of the script, and sleep while it submits nothing.

#![expect(missing_docs, reason = "to be written")]

mod clock;
mod counter;
mod hub;
mod line;
mod lobby;
mod options;
mod spoke;
mod stall;
mod straggler;
mod timeline;
mod trace;

use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ring::hmac;
use roundel_collectives::{DataType, Rank};
use roundel_membership::{Diagnosis, MembershipId};

use self::counter::Counter;
use self::hub::Hub;
use self::line::Line;
use self::lobby::Lobby;
pub use self::options::Options;
use self::spoke::Spoke;
pub use self::timeline::Timeline;
use roundel_engine::tracker::OpTracker;
use roundel_engine::{Buffer, Engine, EngineControl, Layout, Operation, Request, Result, SetId, Tensor};

/// How often spans move towards the file.
const COLLECT_EVERY: Duration = Duration::from_millis(25);
/// A monitor that takes longer is frozen or cut off.
const ANSWER_WITHIN: Duration = Duration::from_secs(3);
/// The longest that a timeline holds up the script.
const FAREWELL: Duration = Duration::from_secs(1);

static STACK_PRINTER: OnceLock<fn()> = OnceLock::new();

/// Names what prints the process's stacks when others wait for it. It is called on the monitor's thread.
pub fn print_stacks_with(printer: fn()) {
    let _ = STACK_PRINTER.set(printer);
}

/// In one write, so that other threads' lines do not cut in.
fn say(text: &str) {
    let _ = std::io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// What a monitor needs to know of its epoch.
pub struct MonitorContext {
    pub membership_id: MembershipId,
    pub rank: usize,
    pub size: usize,
    /// Where this rank listens, and where rank 0 is reached.
    pub own: SocketAddr,
    pub first: IpAddr,
    pub key: Vec<u8>,
    pub report: Box<dyn Fn(Diagnosis) + Send + Sync>,
}

/// What the monitor's thread shares with the script's.
struct Post {
    tracker: Arc<OpTracker>,
    engine: EngineControl,
    options: Options,
    timeline: Arc<Mutex<Timeline>>,
    membership_id: MembershipId,
    rank: usize,
    report: Box<dyn Fn(Diagnosis) + Send + Sync>,
    /// Each is dropped at the end of the next roll call.
    waiters: Mutex<Vec<mpsc::Sender<()>>>,
    stopping: AtomicBool,
}

impl Post {
    fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::SeqCst)
    }

    /// A stall is warned of when it is found, and again each time that the warning time has passed.
    fn should_warn(&self, finding: &stall::Finding, warned_at: &mut Option<Instant>) -> bool {
        let is_due = warned_at.is_none_or(|at| Some(at.elapsed()) >= self.options.warn_after);
        *warned_at = finding.waited().and(if is_due { Some(Instant::now()) } else { *warned_at });
        is_due && warned_at.is_some()
    }

    fn print_stacks(&self, names: &str) {
        if let Some(print) = STACK_PRINTER.get() {
            say(&format!(
                "roundel: others wait for rank {} to submit {names}. Its threads are at:",
                self.rank
            ));
            print();
        }
    }
}

pub struct Monitor {
    post: Arc<Post>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Monitor {
    /// A collective, in which rank 0 says where its monitor listens.
    pub fn start(
        engine: &Engine,
        context: MonitorContext,
        options: Options,
        timeline: Arc<Mutex<Timeline>>,
    ) -> Result<Self> {
        let MonitorContext { membership_id, rank, size, own, first, key, report } = context;
        let key = hmac::Key::new(hmac::HMAC_SHA256, &key);
        timeline.lock().enter(membership_id, rank == 0)?;
        let lobby = (rank == 0 && size > 1).then(|| Lobby::open(own.ip(), key.clone(), size)).transpose()?;
        let port = lobby.as_ref().map_or(Ok(0), Lobby::port)?;
        let is_recording = timeline.lock().trace().is_some();
        let (port, is_recording) = announce(engine, port, is_recording)?;
        let marks_cycles = timeline.lock().trace().is_some_and(|trace| trace.marks_cycles);
        engine.tracker().record(is_recording, marks_cycles);

        let (tracker, waiters, stopping) =
            (engine.tracker().clone(), Mutex::default(), AtomicBool::new(false));
        let post = Arc::new(Post {
            tracker,
            engine: engine.control(),
            options,
            timeline,
            membership_id,
            rank,
            report,
            waiters,
            stopping,
        });
        let thread = std::thread::Builder::new().name("roundel-monitor".into());
        let thread = if rank == 0 {
            roundel_rendezvous::network::allow_many_connections();
            // Without it the job trains all the same, and whoever asks for a timeline is told.
            let counter = post.options.in_pod.then(|| Counter::open(own.port()).ok()).flatten();
            let hub = Hub::new(post.clone(), size, lobby, counter);
            thread.spawn(|| hub.run())?
        } else {
            let mut line = Line::dial(SocketAddr::new(first, port))
                .inspect_err(|error| {
                    say(&format!("roundel: rank {rank} cannot reach rank 0's monitor: {error}"))
                })
                .ok();
            line.iter_mut().for_each(|line| line.send(&lobby::greeting(&key, rank)));
            let spoke = Spoke::new(post.clone(), line);
            thread.spawn(|| spoke.run())?
        };
        Ok(Self { post, thread: Mutex::new(Some(thread)) })
    }

    /// On rank 0, waits until all ranks know whether to record, and their spans are in the trace.
    pub fn synchronize(&self) {
        if self.post.rank == 0 && !self.post.is_stopping() {
            let (waiter, ending) = mpsc::channel();
            self.post.waiters.lock().push(waiter);
            self.post.tracker.wake();
            let _ = ending.recv_timeout(FAREWELL);
        }
    }

    /// Brings a timeline up to date. Other ranks may need a moment to end what this one has ended.
    pub fn catch_up(&self) {
        if self.post.rank == 0 && self.post.tracker.is_recording() && !self.post.is_stopping() {
            std::thread::sleep(2 * COLLECT_EVERY);
            self.synchronize();
        }
    }

    pub fn stop(&self) {
        if let Some(thread) = self.thread.lock().take() {
            self.catch_up();
            self.post.stopping.store(true, Ordering::SeqCst);
            self.post.tracker.wake();
            let _ = thread.join();
        }
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Gives all ranks rank 0's arguments.
fn announce(engine: &Engine, port: u16, is_recording: bool) -> Result<(u16, bool)> {
    let bytes = [&port.to_le_bytes()[..], &[is_recording.into()]].concat();
    let layout = Layout { dtype: DataType::Uint8, shape: vec![bytes.len()] };
    let mut outcome = engine.run(Request {
        set: SetId::GLOBAL,
        name: Some("init".into()),
        operation: Operation::Broadcast { root: Rank(0) },
        tensors: vec![Tensor { layout, buffer: Buffer::Host(Box::new(bytes)) }],
    })?;
    let bytes = outcome.tensors[0].host_bytes();
    Ok((u16::from_le_bytes([bytes[0], bytes[1]]), bytes[2] != 0))
}
