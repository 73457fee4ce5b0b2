//! Results that are written to a framework's memory.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Barrier};

use roundel_collectives::DataType;
use roundel_engine::{
    AllocationError, Buffer, ErrorKind, Gathered, HostMemory, Layout, Operation, Output, OutputAllocator,
    Request,
};

use crate::fixture::*;

/// Sends what the engine has written, when the engine lets go of it.
struct FrameworkMemory(Vec<u8>, Sender<Vec<u8>>);

impl HostMemory for FrameworkMemory {
    fn bytes(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for FrameworkMemory {
    fn drop(&mut self) {
        let _ = self.1.send(std::mem::take(&mut self.0));
    }
}

struct Allocator<F>(F);

impl<F: Fn(usize, &Layout) -> Result<Buffer, AllocationError> + Send + Sync> OutputAllocator
    for Allocator<F>
{
    fn allocate(
        &self,
        index: usize,
        layout: &Layout,
        device: Option<u32>,
    ) -> Result<Buffer, AllocationError> {
        assert_eq!(device, None);
        self.0(index, layout)
    }
}

#[test]
fn results_go_to_the_allocators_memory_on_the_ranks_that_have_one() {
    for (operation, rows) in
        [(Operation::Allgather, 3), (Operation::Allgather, 9000), (Operation::Alltoall { splits: None }, 3)]
    {
        let each = if operation == Operation::Allgather { rows } else { rows / 3 };
        let expected: Vec<u8> =
            (0..3).flat_map(|rank| filled(&[each, 2], rank).host_bytes().to_vec()).collect();
        on_ranks(3, |engine, rank| {
            let (sender, written) = channel();
            let mut request = request("", operation.clone(), vec![filled(&[rows, 2], rank)]);
            if rank > 0 {
                request.allocator = Some(Arc::new(Allocator(move |index, layout: &Layout| {
                    assert_eq!(
                        (index, layout.dtype, &layout.shape[..]),
                        (0, DataType::Int32, &[3 * each, 2][..])
                    );
                    Ok(Buffer::Host(Box::new(FrameworkMemory(vec![0xff; layout.bytes()], sender.clone()))))
                })));
            }
            let bytes = if rank > 0 { Vec::new() } else { expected.clone() };
            assert_eq!(
                engine.run(request).unwrap().output,
                Output::Gathered(vec![Gathered { rows: vec![each; 3], bytes, on_device: None }])
            );
            assert!(rank == 0 || written.recv().unwrap() == expected);
        });
    }
}

#[test]
fn an_allocator_may_wait_for_a_thread_that_submits() {
    on_ranks(2, |engine, _| {
        let turns = Arc::new(Barrier::new(2));
        let theirs = turns.clone();
        let allocator = Allocator(move |_, layout: &Layout| {
            theirs.wait();
            theirs.wait();
            Ok(Buffer::Host(Box::new(vec![0; layout.bytes()])))
        });
        let gather = request("rows", Operation::Allgather, vec![filled(&[1], 1)]);
        let gather = engine.submit(Request { allocator: Some(Arc::new(allocator)), ..gather }).unwrap();
        turns.wait();
        let meanwhile = engine.submit(sum("meanwhile", &[1], 1)).unwrap();
        assert_eq!(engine.poll(&gather), Ok(false));
        turns.wait();
        assert!(engine.wait(&gather).is_ok());
        assert_eq!(values(engine.wait(&meanwhile)), [2]);
    });
}

#[test]
fn a_failed_allocation_stops_its_rank_and_hangs_no_other() {
    type Allocate = fn(usize, &Layout) -> Result<Buffer, AllocationError>;
    let cases: [(Allocate, &str); 2] = [
        (|_, _| Err(AllocationError::OutOfMemory("no room".into())), "no room"),
        (|_, _| Ok(Buffer::Host(Box::new(vec![0; 4]))), "it needs int32 of the shape [300000]"),
    ];
    for (allocate, expected) in cases {
        on_ranks(3, |engine, rank| {
            let gather = request("", Operation::Allgather, vec![filled(&[100_000], rank)]);
            if rank == 1 {
                let error =
                    error(engine.run(Request { allocator: Some(Arc::new(Allocator(allocate))), ..gather }));
                assert!(error.kind() == ErrorKind::Fatal && error.to_string().contains(expected), "{error}");
            } else {
                assert_eq!(error(engine.run(gather)).kind(), ErrorKind::Recoverable);
            }
        });
    }
}
