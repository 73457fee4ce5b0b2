//! NCCL's calls, always as slow to start as its non-blocking mode allows.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_uint};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use roundel_collectives::{DataType, ReduceOp};

use crate::collectives::{Call, Kind};
use crate::cuda::current_device;
use crate::endpoint::Endpoint;
use crate::ffi::{exports, text, violation};
use crate::graphs;
use crate::machine::{MACHINE, POLL_INTERVAL, UNFINISHED, await_kernels, stall};

const SUCCESS: c_uint = 0;
const CUDA_ERROR: c_uint = 1;
const INVALID_USAGE: c_uint = 5;
const REMOTE_ERROR: c_uint = 6;
const IN_PROGRESS: c_uint = 7;
/// From a link's breaking to NCCL's report of it.
const ERROR_DELAY: Duration = Duration::from_millis(20);

enum State {
    Joining,
    Idle,
    /// A group reaches its stream only at the second look.
    Launching {
        calls: Vec<Call>,
        stream: usize,
        looked: bool,
    },
    Finalizing,
    Finalized,
    Failed(c_uint),
}

struct Communicator {
    endpoint: Arc<Endpoint>,
    state: State,
    collectives: u64,
    /// The addresses of its registered buffers.
    registered: Vec<usize>,
    thread: std::thread::ThreadId,
}

static COMMUNICATORS: Mutex<BTreeMap<usize, Communicator>> = Mutex::new(BTreeMap::new());

/// Each call with its communicator and its stream.
type Group = Vec<(usize, usize, Call)>;
thread_local!(static GROUP: RefCell<Option<Group>> = const { RefCell::new(None) });

thread_local! {
    /// The communicator whose last call this thread has yet to clear up after.
    static OPEN_CALL: Cell<Option<usize>> = const { Cell::new(None) };
}

fn version() -> c_int {
    std::env::var("DOUBLE_NCCL_VERSION").ok().and_then(|code| code.parse().ok()).unwrap_or(22_703)
}

fn open_call(handle: usize) {
    let is_stale = OPEN_CALL.replace(Some(handle)).is_some_and(|open| open != handle);
    if is_stale && (22_300..22_600).contains(&version()) {
        violation("this version crashes on a second communicator while the first one's call is not cleared");
    }
}

pub fn break_network() {
    for communicator in COMMUNICATORS.lock().values_mut() {
        communicator.state = State::Failed(REMOTE_ERROR);
    }
}

/// A graph's replay is no call of NCCL's, so any thread may make it.
fn on_any_thread(handle: usize) -> MappedMutexGuard<'static, Communicator> {
    MutexGuard::map(COMMUNICATORS.lock(), |all| {
        all.get_mut(&handle).unwrap_or_else(|| violation("use after abort or destroy"))
    })
}

fn communicator(handle: usize) -> MappedMutexGuard<'static, Communicator> {
    let found = on_any_thread(handle);
    if found.thread != std::thread::current().id() {
        violation("a communicator is used from a second thread");
    }
    found
}

fn remove(handle: usize) -> c_uint {
    COMMUNICATORS.lock().remove(&handle);
    MACHINE.lock().count("communicators", -1);
    SUCCESS
}

fn op(code: c_uint) -> ReduceOp {
    [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Max, ReduceOp::Min, ReduceOp::Average][code as usize]
}

fn call(
    kind: Kind,
    [from, to, count]: [usize; 3],
    type_code: c_uint,
    handle: usize,
    stream: usize,
) -> c_uint {
    use DataType::{Bfloat16, Float16, Float32, Float64, Int8, Int32, Int64, Uint8};
    let dtype = [
        (0, Int8),
        (1, Uint8),
        (2, Int32),
        (4, Int64),
        (6, Float16),
        (7, Float32),
        (8, Float64),
        (9, Bfloat16),
    ]
    .into_iter()
    .find_map(|(code, dtype)| (code == type_code).then_some(dtype))
    .unwrap_or_else(|| violation("an unknown data type"));
    if matches!(kind, Kind::AllReduce(_)) && MACHINE.lock().has_fault("network for allreduces") {
        return REMOTE_ERROR;
    }
    if MACHINE.lock().take_fault("peer's memory in the next collective") {
        return CUDA_ERROR;
    }
    if MACHINE.lock().take_fault("device in the next collective") {
        MACHINE.lock().faults.push("device".into());
        return CUDA_ERROR;
    }
    match communicator(handle).state {
        State::Idle => {}
        State::Failed(code) => return code,
        _ => violation("a call on a communicator whose last one is still in progress"),
    }
    let call = (handle, stream, Call { kind, from, to, count, dtype });
    GROUP.with_borrow_mut(|group| {
        group.as_mut().unwrap_or_else(|| violation("a call outside a group")).push(call)
    });
    SUCCESS
}

/// Tells the peers of each collective, and how many this rank has issued before it on each communicator.
fn announce(handle: usize, calls: &[Call]) -> Vec<String> {
    let announce = |call: &Call| {
        let all = COMMUNICATORS.lock();
        let history: String =
            all.values().map(|each| format!("\n{} {}", each.endpoint.id, each.collectives)).collect();
        drop(all);
        let mut own = on_any_thread(handle);
        // Ranks must not mix registered buffers with others.
        let registration = if own.registered.contains(&call.to) { " registered" } else { "" };
        let header = call.shape() + registration + &history;
        own.collectives += 1;
        own.endpoint.send_to_all("header", header.as_bytes());
        header
    };
    calls.iter().filter(|call| call.is_collective()).map(announce).collect()
}

fn compare(mine: &str, theirs: &str) {
    let disagree = |one: &str| {
        theirs.lines().any(|other| other != one && other.split(' ').next() == one.split(' ').next())
    };
    if mine.lines().next() != theirs.lines().next() || mine.lines().skip(1).any(disagree) {
        violation(&format!("calls in different orders: {mine:?} here, and {theirs:?} on another rank"));
    }
}

fn launch(handle: usize, calls: Vec<Call>, stream: usize) {
    let (headers, endpoint) = (announce(handle, &calls), on_any_thread(handle).endpoint.clone());
    let regions: Vec<_> = calls.iter().flat_map(|call| call.regions(&endpoint)).collect();
    let mut machine = MACHINE.lock();
    machine.count("NCCL groups", 1);
    UNFINISHED.fetch_add(1, Ordering::SeqCst);
    machine.count(
        "reduce-scatters",
        calls.iter().filter(|call| matches!(call.kind, Kind::ReduceScatter(_))).count() as i64,
    );
    let link_breaks = machine.take_fault("link in the next collective");
    let lags = machine.take_fault("lag in the next collective");
    machine.enqueue(stream, "a collective", &regions, move || {
        endpoint.kernels.fetch_add(u64::from(!headers.is_empty()), Ordering::SeqCst);
        if link_breaks {
            std::thread::sleep(ERROR_DELAY);
            break_network();
            while !endpoint.aborted.load(Ordering::SeqCst) {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
        for (mine, from) in headers.iter().flat_map(|mine| (0..endpoint.size).map(move |from| (mine, from))) {
            if let Some(theirs) = endpoint.receive("header", from) {
                compare(mine, &String::from_utf8_lossy(&theirs));
            }
        }
        if !endpoint.aborted.load(Ordering::SeqCst) {
            for call in &calls {
                call.send(&endpoint);
            }
        }
        while lags && !endpoint.aborted.load(Ordering::SeqCst) && !MACHINE.lock().take_fault("end of the lag")
        {
            std::thread::sleep(POLL_INTERVAL);
        }
        for call in &calls {
            call.receive(&endpoint);
        }
        if endpoint.aborted.load(Ordering::SeqCst) && !headers.is_empty() {
            endpoint.pass_garbage_on();
        }
        UNFINISHED.fetch_sub(1, Ordering::SeqCst);
    });
}

fn progress(handle: usize) -> c_uint {
    let mut own = communicator(handle);
    match std::mem::replace(&mut own.state, State::Idle) {
        State::Joining => {
            let gpus: Option<Vec<_>> =
                (0..own.endpoint.size).map(|from| own.endpoint.first_message("gpu", from)).collect();
            own.state = match gpus {
                _ if MACHINE.lock().has_fault("full memory") => State::Failed(CUDA_ERROR),
                None => State::Joining,
                Some(gpus) if (1..gpus.len()).any(|rank| gpus[..rank].contains(&gpus[rank])) => {
                    State::Failed(INVALID_USAGE)
                }
                Some(_) => State::Idle,
            }
        }
        State::Launching { calls, stream, looked: false } => {
            own.state = State::Launching { calls, stream, looked: true }
        }
        State::Launching { calls, stream, .. } => {
            drop(own);
            graphs::run_or_capture(stream, move |stream| launch(handle, calls.clone(), stream));
            return SUCCESS;
        }
        // A graph holds on to the communicators that it has captured.
        State::Finalizing if graphs::any_exists() || MACHINE.lock().has_fault("stall in finalize") => {
            own.state = State::Finalizing
        }
        State::Finalizing => own.state = State::Finalized,
        settled => own.state = settled,
    }
    match own.state {
        State::Idle | State::Finalized => SUCCESS,
        State::Failed(code) => code,
        _ => IN_PROGRESS,
    }
}

#[repr(C)]
struct UniqueId([u8; 128]);

#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: c_uint) -> *const c_char {
    match code {
        CUDA_ERROR => c"unhandled cuda error",
        REMOTE_ERROR => c"remote process exited or there was a network error",
        _ => c"invalid usage",
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_: usize) -> *const c_char {
    c"".as_ptr()
}

exports! {
    fn ncclGetVersion(code: *mut c_int) {
        unsafe { *code = version() };
        SUCCESS
    }

    fn ncclGetUniqueId(id: *mut UniqueId) {
        let name = format!("{}x{}", std::process::id(), MACHINE.lock().new_handle("ids"));
        unsafe { (*id).0 = std::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0)) };
        SUCCESS
    }

    fn ncclCommInitRankConfig(comm: *mut usize, size: c_int, id: UniqueId, rank: c_int, config: *const Config) {
        if !matches!(unsafe { &*config }, Config { size: 48.., magic: 0xcafe_beef, version: 21_400.., blocking: 0 }) {
            violation("a communicator must be configured as non-blocking, or it cannot be aborted");
        }
        stall("stall in set-up");
        let endpoint = Arc::new(Endpoint::new(text(id.0.as_ptr().cast()), rank as usize, size as usize));
        endpoint.send_to_all("gpu", format!("{} {:?}", current_device(), std::env::var("NCCL_HOSTID")).as_bytes());
        let (handle, thread) = (MACHINE.lock().new_handle("communicators"), std::thread::current().id());
        COMMUNICATORS.lock().insert(handle, Communicator { endpoint, state: State::Joining, collectives: 0, registered: Vec::new(), thread });
        open_call(handle);
        unsafe { *comm = handle };
        IN_PROGRESS
    }

    fn ncclCommGetAsyncError(comm: usize, state: *mut c_uint) {
        unsafe { *state = progress(comm) };
        SUCCESS
    }

    fn ncclCommCount(comm: usize, count: *mut c_int) {
        let own = communicator(comm);
        match own.state {
            State::Idle | State::Finalized => {}
            State::Failed(code) => return code,
            _ => violation("a call on a communicator whose last one is still in progress"),
        }
        OPEN_CALL.set(OPEN_CALL.get().filter(|open| *open != comm));
        unsafe { *count = own.endpoint.size as c_int };
        SUCCESS
    }

    fn ncclCommFinalize(comm: usize) {
        open_call(comm);
        let mut own = communicator(comm);
        if let State::Failed(code) = own.state {
            return code;
        }
        own.state = State::Finalizing;
        IN_PROGRESS
    }

    fn ncclCommDestroy(comm: usize) {
        if !COMMUNICATORS.lock().get(&comm).is_some_and(|own| matches!(own.state, State::Finalized)) {
            violation("destroying a communicator that is not finalized drops what peers still need");
        }
        stall("stall in destroy");
        remove(comm)
    }

    fn ncclCommAbort(comm: usize) {
        stall("stall in abort");
        let all = COMMUNICATORS.lock();
        let own = all.get(&comm).unwrap_or_else(|| violation("use after abort or destroy"));
        let is_in_call = matches!(own.state, State::Joining | State::Launching { .. });
        if is_in_call && version() < 21_900 && own.thread != std::thread::current().id() {
            violation("this version can abort a call only on the thread that made it");
        }
        own.endpoint.aborted.store(true, Ordering::SeqCst);
        drop(all);
        // The real call frees device memory, which waits for every communicator's kernels.
        await_kernels();
        MACHINE.lock().count("aborts", 1);
        remove(comm)
    }

    fn ncclCommRegister(comm: usize, buffer: usize, _: usize, handle: *mut usize) {
        communicator(comm).registered.push(buffer);
        MACHINE.lock().count("registered buffers", 1);
        unsafe { *handle = buffer };
        SUCCESS
    }

    fn ncclCommDeregister(comm: usize, handle: usize) {
        communicator(comm).registered.retain(|buffer| *buffer != handle);
        MACHINE.lock().count("registered buffers", -1);
        SUCCESS
    }

    fn ncclGroupStart() { GROUP.set(Some(Vec::new())); SUCCESS }

    fn ncclGroupEnd() {
        let group = GROUP.take().unwrap_or_else(|| violation("a group ends that never started"));
        let Some(&(handle, stream, _)) = group.first() else { return SUCCESS };
        if group.iter().any(|call| (call.0, call.1) != (handle, stream)) {
            violation("this double takes one communicator and one stream in a group");
        }
        open_call(handle);
        communicator(handle).state = State::Launching { calls: group.iter().map(|call| call.2).collect(), stream, looked: false };
        IN_PROGRESS
    }

    fn ncclAllReduce(from: usize, to: usize, count: usize, kind: c_uint, how: c_uint, comm: usize, stream: usize) {
        call(Kind::AllReduce(op(how)), [from, to, count], kind, comm, stream)
    }
    fn ncclReduce(from: usize, to: usize, count: usize, kind: c_uint, how: c_uint, root: c_int, comm: usize, stream: usize) {
        call(Kind::Reduce(op(how), root as usize), [from, to, count], kind, comm, stream)
    }
    fn ncclReduceScatter(from: usize, to: usize, count: usize, kind: c_uint, how: c_uint, comm: usize, stream: usize) {
        call(Kind::ReduceScatter(op(how)), [from, to, count], kind, comm, stream)
    }
    fn ncclAllGather(from: usize, to: usize, count: usize, kind: c_uint, comm: usize, stream: usize) {
        call(Kind::AllGather, [from, to, count], kind, comm, stream)
    }
    fn ncclBroadcast(from: usize, to: usize, count: usize, kind: c_uint, root: c_int, comm: usize, stream: usize) {
        call(Kind::Broadcast(root as usize), [from, to, count], kind, comm, stream)
    }
    fn ncclSend(from: usize, count: usize, kind: c_uint, peer: c_int, comm: usize, stream: usize) {
        call(Kind::Send(peer as usize), [from, 0, count], kind, comm, stream)
    }
    fn ncclRecv(to: usize, count: usize, kind: c_uint, peer: c_int, comm: usize, stream: usize) {
        call(Kind::Receive(peer as usize), [0, to, count], kind, comm, stream)
    }
}
