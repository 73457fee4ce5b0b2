//! Starts and stops a rank's monitor thread.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, mpsc};
use std::thread::JoinHandle;

use parking_lot::Mutex;
use roundel_collectives::{DataType, Rank};
use roundel_engine::tracker::Recording;
use roundel_engine::{Buffer, Engine, Layout, Operation, Request, Result, SetId, Tensor};
use roundel_membership::{Diagnosis, MembershipId};
use roundel_net::handshake::Key;

use crate::client::Client;
use crate::coordinator::Coordinator;
use crate::options::Options;
use crate::protocol::{COLLECT_INTERVAL, COORDINATOR, FLUSH_TIMEOUT};
use crate::shared::Shared;
use crate::timeline::Timeline;

/// What a monitor needs to know of its membership.
pub struct MonitorContext {
    /// The membership that the engine belongs to.
    pub membership_id: MembershipId,
    /// This process's rank in it.
    pub rank: usize,
    /// How many ranks it has.
    pub size: usize,
    /// Where this rank accepts its peers. Rank 0's monitor takes another port at that IP address.
    pub listen_address: SocketAddr,
    /// Where rank 0 is reached.
    pub coordinator_ip: IpAddr,
    /// The secret that only the membership's ranks hold.
    pub key: Vec<u8>,
    /// Called on the monitor's thread with each new diagnosis. The default one withdraws the last.
    pub report: Box<dyn Fn(Diagnosis) + Send + Sync>,
}

/// Watches one engine, until it is stopped or dropped.
pub struct Monitor {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Monitor {
    /// Starts the thread. All ranks must call this, since it runs a collective on `engine`.
    pub fn start(
        engine: &Engine,
        context: MonitorContext,
        options: Options,
        timeline: Arc<Mutex<Timeline>>,
    ) -> Result<Self> {
        let rank = Rank(context.rank);
        let key = Key::new(&context.key, "monitor");
        timeline.lock().enter_membership(context.membership_id, rank)?;
        let recording = timeline.lock().recording();
        let shared = Arc::new(Shared {
            membership_id: context.membership_id,
            rank,
            options,
            tracker: engine.tracker().clone(),
            engine: engine.control(),
            timeline,
            report: context.report,
            poll_waiters: Mutex::default(),
            stopping: AtomicBool::new(false),
        });
        let thread = std::thread::Builder::new().name("roundel-monitor".into());
        let thread = if rank == COORDINATOR {
            warn_of_ignored_options(&shared.options);
            let (coordinator, port) =
                Coordinator::listen(shared.clone(), context.size, context.listen_address, &key)?;
            Announcement { port, is_recording: recording != Recording::Off }.broadcast(engine)?;
            shared.tracker.set_recording(recording);
            thread.spawn(|| coordinator.run())?
        } else {
            let Announcement { port, is_recording } = Announcement::default().broadcast(engine)?;
            shared.tracker.set_recording(if is_recording { Recording::Spans } else { Recording::Off });
            let client = Client::connect(shared.clone(), SocketAddr::new(context.coordinator_ip, port), key);
            thread.spawn(|| client.run())?
        };
        Ok(Self { shared, thread: Mutex::new(Some(thread)) })
    }

    /// On rank 0, waits until all ranks know whether to record, and their spans so far are in the timeline.
    pub fn synchronize(&self) {
        if self.is_running_coordinator() {
            let (waiter, poll_ended) = mpsc::channel();
            self.shared.poll_waiters.lock().push(waiter);
            self.shared.tracker.waker().wake();
            let _ = poll_ended.recv_timeout(FLUSH_TIMEOUT);
        }
    }

    /// On rank 0, brings a timeline up to date. It first gives the other ranks a moment to end the
    /// collectives that this one has ended.
    pub fn catch_up(&self) {
        if self.is_running_coordinator() && self.shared.tracker.is_recording() {
            std::thread::sleep(2 * COLLECT_INTERVAL);
            self.synchronize();
        }
    }

    /// Completes the timeline and ends the thread. Further calls do nothing.
    pub fn stop(&self) {
        if let Some(thread) = self.thread.lock().take() {
            self.catch_up();
            self.shared.stopping.store(true, Ordering::SeqCst);
            self.shared.tracker.waker().wake();
            let _ = thread.join();
        }
    }

    fn is_running_coordinator(&self) -> bool {
        self.shared.rank == COORDINATOR && !self.shared.is_stopping()
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Once in a process, and not again with each membership.
fn warn_of_ignored_options(options: &Options) {
    static WARNED: Once = Once::new();
    if let Some(warning) = &options.warning {
        WARNED.call_once(|| tracing::warn!("{warning}"));
    }
}

/// What rank 0 tells the others at the start, so that their first spans are not lost.
#[derive(Default)]
struct Announcement {
    port: u16,
    is_recording: bool,
}

impl Announcement {
    /// Gives all ranks rank 0's.
    fn broadcast(self, engine: &Engine) -> Result<Self> {
        let bytes = [&self.port.to_le_bytes()[..], &[self.is_recording.into()]].concat();
        let layout = Layout { dtype: DataType::Uint8, shape: vec![bytes.len()] };
        let mut outcome = engine.run(Request {
            set: SetId::GLOBAL,
            name: Some("init".into()),
            operation: Operation::Broadcast { root: COORDINATOR },
            tensors: vec![Tensor { layout, buffer: Buffer::Host(Box::new(bytes)) }],
            allocator: None,
        })?;
        let bytes = outcome.tensors[0].host_bytes();
        Ok(Self { port: u16::from_le_bytes([bytes[0], bytes[1]]), is_recording: bytes[2] != 0 })
    }
}
