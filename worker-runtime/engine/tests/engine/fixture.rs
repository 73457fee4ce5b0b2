//! Starts the ranks, and makes their requests.

use std::cell::Cell;
use std::net::TcpListener;
use std::sync::{Arc, Barrier};

use roundel_collectives::{AbortSignal, DataType, MeshConfig, Peer, Rank, ReduceOp};
use roundel_engine::{Buffer, Engine, Error, Layout, Operation, Outcome, Request, SetId, Settings, Tensor};

thread_local!(pub static INTERRUPTED: Cell<bool> = const { Cell::new(false) });

pub fn on_ranks<T: Send>(size: usize, work: impl Fn(&Engine, usize) -> T + Sync) -> Vec<T> {
    on_hosts(size, 2, work)
}

pub fn on_hosts<T: Send>(size: usize, per_host: usize, work: impl Fn(&Engine, usize) -> T + Sync) -> Vec<T> {
    with_settings(size, per_host, &Settings::default(), work)
}

pub fn with_settings<T: Send>(
    size: usize,
    per_host: usize,
    settings: &Settings,
    work: impl Fn(&Engine, usize) -> T + Sync,
) -> Vec<T> {
    let listeners: Vec<_> = (0..size).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
    let peers: Vec<_> = (0..size)
        .map(|rank| Peer { address: listeners[rank].local_addr().unwrap(), host: rank / per_host })
        .collect();
    let key = format!("{peers:?}").into_bytes();
    let all_done = Barrier::new(size);
    let as_rank = |(rank, listener)| {
        let (abort_signal, on_connect_problem) =
            (Arc::new(AbortSignal::new().unwrap()), Box::new(|_: Option<&_>| {}));
        let config = MeshConfig {
            rank: Rank(rank),
            peers: peers.clone(),
            listener,
            key: key.clone(),
            abort_signal,
            on_connect_problem,
        };
        let engine = Engine::start(config, settings.clone(), Some(|| INTERRUPTED.take())).unwrap();
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&engine, rank)));
        let result = result.inspect_err(|_| engine.shut_down());
        all_done.wait();
        result.unwrap()
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            listeners.into_iter().enumerate().map(|each| scope.spawn(|| as_rank(each))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn filled(shape: &[usize], value: usize) -> Tensor {
    let bytes = (value as i32).to_ne_bytes().repeat(shape.iter().product());
    Tensor {
        layout: Layout { dtype: DataType::Int32, shape: shape.into() },
        buffer: Buffer::Host(Box::new(bytes)),
    }
}

pub fn request(name: &str, operation: Operation, tensors: Vec<Tensor>) -> Request {
    Request {
        set: SetId::GLOBAL,
        name: (!name.is_empty()).then(|| name.into()),
        operation,
        tensors,
        allocator: None,
    }
}

pub fn sum(name: &str, shape: &[usize], value: usize) -> Request {
    request(name, Operation::Allreduce(ReduceOp::Sum.into()), vec![filled(shape, value)])
}

/// The one value that fills each of the outcome's tensors.
pub fn values(outcome: roundel_engine::Result<Outcome>) -> Vec<usize> {
    let value = |mut tensor: Tensor| {
        let elements: Vec<i32> = tensor.host_bytes().chunks(4).map(bytemuck::pod_read_unaligned).collect();
        assert!(elements.iter().all(|element| *element == elements[0]));
        elements[0] as usize
    };
    outcome.unwrap().tensors.into_iter().map(value).collect()
}

pub fn error(outcome: roundel_engine::Result<Outcome>) -> Error {
    outcome.err().unwrap()
}
