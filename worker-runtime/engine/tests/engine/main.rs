//! Real engines, one thread per rank, two ranks to a host.
#![allow(clippy::unwrap_used)]

mod allocators;
mod fixture;

use std::sync::Barrier;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use roundel_collectives::{DataType, Rank, ReduceOp, Reduction};
use roundel_engine::{
    Buffer, Error, ErrorKind, Gathered, Layout, Operation, Output, Request, SetId, Settings, SmallAllreduce,
    Tensor,
};

use fixture::*;

proptest! {
    #![proptest_config(Config { cases: 60, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Config::default() })]

    /// The lengths straddle the limits for payloads and for fusion.
    #[test]
    fn equal_names_are_matched_in_any_order(
        orders in prop::collection::vec(Just((0..12).collect::<Vec<usize>>()).prop_shuffle(), 1..=6),
        lengths in prop::collection::vec(prop_oneof![1..10_usize, 1000..6000_usize, 30_000..40_000_usize], 12),
    ) {
        let size = orders.len();
        on_ranks(size, |engine, rank| {
            for _ in 0..2 {
                let submit = |&tensor: &usize| {
                    let mut request = sum(&format!("t{tensor}"), &[lengths[tensor]], 100 * tensor + rank);
                    if tensor % 4 == 0 {
                        request.operation = Operation::Broadcast { root: Rank(size - 1) };
                    }
                    (tensor, engine.submit(request).unwrap())
                };
                for (tensor, handle) in orders[rank].iter().map(submit).collect::<Vec<_>>() {
                    let inputs = (0..size).map(|rank| 100 * tensor + rank);
                    let expected = if tensor % 4 == 0 { inputs.max().unwrap() } else { inputs.sum() };
                    assert_eq!(values(engine.wait(&handle)), [expected]);
                }
            }
        });
    }
}

#[test]
fn an_elastic_jobs_sums_have_the_same_bits_whichever_tensors_are_ready_together() {
    let settings = Settings { is_elastic: true, ..Settings::default() };
    for (size, per_host) in [(3, 1), (4, 4), (6, 2)] {
        with_settings(size, per_host, &settings, |engine, rank| {
            let tensors = || {
                [3_001, 9_000, 32_000, 20_000, 300_000, 30_001].map(|length| {
                    let inexact = |index: usize| ((index * 7 + rank * 1_000_003) as f32).sin().to_ne_bytes();
                    Tensor {
                        layout: Layout { dtype: DataType::Float32, shape: [length][..].into() },
                        buffer: Buffer::Host(Box::new((0..length).flat_map(inexact).collect::<Vec<_>>())),
                    }
                })
            };
            let reduce = |tensors| {
                let outcome = engine.run(request("", Operation::Allreduce(ReduceOp::Sum.into()), tensors));
                outcome.unwrap().tensors.iter_mut().map(|each| each.host_bytes().to_vec()).collect::<Vec<_>>()
            };
            let apart: Vec<_> = tensors().into_iter().flat_map(|tensor| reduce(vec![tensor])).collect();
            assert!(reduce(tensors().into()) == apart, "on {size} ranks");
        });
    }
}

#[test]
fn an_unmatched_request_blocks_nothing_and_its_name_is_taken() {
    on_ranks(3, |engine, rank| {
        let early = (rank == 1).then(|| engine.submit(sum("late", &[2], 1)).unwrap());
        assert_eq!(values(engine.run(sum("", &[2], 1))), [3]);
        if let Some(early) = &early {
            assert!(!early.is_done());
            assert!(
                matches!(error(engine.run(sum("late", &[2], 1))), Error::Invalid(text) if text.contains("same name"))
            );
        }
        engine.run(request("", Operation::Barrier, vec![])).unwrap();
        assert_eq!(
            values(early.map_or_else(|| engine.run(sum("late", &[2], 1)), |early| engine.wait(&early))),
            [3]
        );
    });
}

#[test]
fn a_mismatch_raises_the_same_error_everywhere_and_the_engine_goes_on() {
    type Change = fn(&mut Request);
    let cases: [(Change, &str); 5] = [
        (
            |odd| odd.tensors[0].layout.shape = vec![3, 2],
            "tensor shapes: [3, 2] on rank 0, [2, 3] on ranks 1-3.",
        ),
        (
            |odd| odd.tensors[0].layout.dtype = DataType::Float32,
            "data types: float32 on rank 0, int32 on ranks 1-3.",
        ),
        (
            |odd| odd.operation = Operation::Allgather,
            "operations: allgather on rank 0, allreduce on ranks 1-3.",
        ),
        (
            |odd| odd.operation = Operation::Allreduce(ReduceOp::Max.into()),
            "reduction operation: Max on rank 0",
        ),
        (
            |odd| {
                odd.operation =
                    Operation::Allreduce(Reduction { op: ReduceOp::Sum, prescale: 2.0, postscale: 1.0 })
            },
            "prescale and/or postscale factors: 2 and 1 on rank 0",
        ),
    ];
    for (change, expected) in cases {
        let errors = on_ranks(4, |engine, rank| {
            let mut request = sum("fc.weight", &[2, 3], 1);
            if rank == 0 {
                change(&mut request);
            }
            let error = error(engine.run(request));
            assert_eq!(values(engine.run(sum("fc.weight", &[5], 1))), [4]);
            error
        });
        assert!(errors.iter().all(|error| *error == errors[0]));
        assert!(
            matches!(&errors[0], Error::Rejected(text) if text.contains("\"fc.weight\": Mismatched") && text.contains(expected)),
            "{errors:?}"
        );
    }
}

#[test]
fn a_ragged_allgather_mixes_tensors_that_fit_a_round_with_ones_that_do_not() {
    for rows in [[1, 0, 2], [1, 0, 9000]] {
        on_ranks(3, |engine, rank| {
            let outcome =
                engine.run(request("", Operation::Allgather, vec![filled(&[rows[rank], 2], rank)])).unwrap();
            let bytes =
                (0..3).flat_map(|rank| filled(&[rows[rank], 2], rank).host_bytes().to_vec()).collect();
            assert_eq!(
                outcome.output,
                Output::Gathered(vec![Gathered { rows: rows.into(), bytes, on_device: None }])
            );
        });
    }
}

#[test]
fn an_errors_kind_says_whether_the_engine_goes_on() {
    on_ranks(1, |engine, _| {
        let scalar = request("", Operation::Allgather, vec![filled(&[], 0)]);
        assert_eq!(error(engine.run(scalar)).kind(), ErrorKind::BadRequest);
        engine.control().stop("it stalled");
        let stalled = error(engine.run(sum("", &[1], 1)));
        assert_eq!((stalled.kind(), stalled), (ErrorKind::Recoverable, Error::Stalled("it stalled".into())));
    });
    on_ranks(1, |engine, _| {
        engine.shut_down();
        assert_eq!(error(engine.run(sum("", &[1], 1))), Error::ShutdownCalled);
    });
}

#[test]
fn two_hosts_agree_on_tensors_either_side_of_their_larger_rounds() {
    on_hosts(2, 1, |engine, rank| {
        let run = |request| engine.wait(&engine.submit(request).unwrap());
        for length in [4097, 16_384, 16_385] {
            assert_eq!(values(run(sum("sum", &[length], rank + 1))), [3]);
        }
        let mismatch = error(run(sum("odd", &[16_384 + rank], 1))).to_string();
        assert!(mismatch.contains("[16384] on rank 0, [16385] on rank 1"), "{mismatch}");
    });
}

#[test]
fn a_group_is_reduced_as_a_whole() {
    on_ranks(3, |engine, _| {
        let mut group = sum("", &[3], 1);
        group.tensors.extend([filled(&[], 2), filled(&[100_000], 3), filled(&[7], 4)]);
        assert_eq!(values(engine.run(group)), [3, 6, 9, 12]);
    });
}

#[test]
fn overlapping_process_sets_run_while_other_ranks_are_idle() {
    on_ranks(4, |engine, rank| {
        let add = |ranks: [usize; 2]| {
            engine.run(request("", Operation::AddProcessSet { ranks: ranks.map(Rank).into() }, vec![]))
        };
        let sets = [[0, 1], [1, 2]];
        for (index, ranks) in sets.into_iter().enumerate() {
            assert_eq!(add(ranks).unwrap().output, Output::ProcessSet(SetId(index + 1)));
        }
        assert_eq!(error(add([0, 1])), Error::Invalid("duplicate process set".into()));
        for (index, ranks) in sets.into_iter().enumerate() {
            let outcome = engine.run(Request { set: SetId(index + 1), ..sum("same", &[50_000], rank) });
            if ranks.contains(&rank) {
                assert_eq!(values(outcome), [ranks[0] + ranks[1]]);
            } else {
                assert!(error(outcome).to_string().contains("not a member"));
            }
        }
    });
}

#[test]
fn a_rank_that_has_joined_feeds_zeros_until_all_have() {
    on_ranks(3, |engine, rank| {
        for step in 0..rank {
            assert_eq!(values(engine.run(sum("", &[1 + 50_000 * step], 1))), [2 - step]);
        }
        if rank == 2 {
            let gather = engine.run(request("", Operation::Allgather, vec![filled(&[1], 0)]));
            assert!(error(gather).to_string().contains("not supported with Join, which ranks 0-1 called"));
        }
        assert_eq!(engine.run(request("", Operation::Join, vec![])).unwrap().output, Output::Joined(Rank(2)));
        assert_eq!(values(engine.run(sum("", &[1], 1))), [3]);
    });
}

#[test]
fn a_rank_that_shuts_down_fails_the_others_pending_and_later_requests() {
    for (size, culprit) in [(5, 3), (8, 0), (2, 1)] {
        let started = Barrier::new(size);
        on_ranks(size, |engine, rank| {
            started.wait();
            if rank == culprit {
                return engine.shut_down();
            }
            // The late ones find that their neighbours have given up.
            std::thread::sleep(std::time::Duration::from_millis(rank as u64 % 3 * 20));
            for name in ["first", "second"] {
                let Error::PeerLost(cause) = error(engine.run(sum(name, &[1], 1))) else { panic!() };
                assert!(
                    cause.starts_with(&format!("lost rank {culprit}:")) && cause.contains(name),
                    "{cause}"
                );
            }
        });
    }
}

#[test]
fn the_fast_path_matches_ordinary_requests_late_ranks_and_mismatches() {
    on_ranks(3, |engine, rank| {
        let try_small_allreduce = |shape: &[usize]| {
            let mut data = (rank as i32).to_ne_bytes();
            let call = SmallAllreduce {
                name: Some("x"),
                reduction: ReduceOp::Sum.into(),
                dtype: DataType::Int32,
                shape,
                data: &mut data,
            };
            engine.try_small_allreduce(call).map(|has_run| has_run.then(|| i32::from_ne_bytes(data)))
        };
        assert_eq!(try_small_allreduce(&[1]), Ok(None), "its signature is not known yet");
        for shape in [&[1][..], &[]] {
            engine.run(sum("x", shape, 0)).unwrap();
        }
        let mut fast_runs = 0;
        for turn in 0..300 {
            let other = (turn % 7 == 0).then(|| engine.submit(sum("other", &[1], 1)).unwrap());
            if turn == 100 + rank {
                std::thread::sleep(std::time::Duration::from_millis(150));
            }
            let result = if turn % 5 == rank { None } else { try_small_allreduce(&[1]).unwrap() };
            fast_runs += usize::from(result.is_some());
            assert_eq!(result.unwrap_or_else(|| values(engine.run(sum("x", &[1], rank)))[0] as i32), 3);
            assert!(other.is_none_or(|other| values(engine.wait(&other)) == [3]));
        }
        assert!(fast_runs > 0);
        let shape = &[1][..rank % 2];
        let mismatch =
            try_small_allreduce(shape).err().unwrap_or_else(|| error(engine.run(sum("x", shape, 0))));
        assert!(mismatch.to_string().contains("Mismatched tensor shapes"));
    });
}

/// A thread that finds the progress engine taken relies on its holder, so a lost wake-up would hang this.
#[test]
fn threads_that_compete_for_the_progress_engine_all_finish() {
    on_ranks(2, |engine, _| {
        let work = |name: &str| {
            for turn in 0..300 {
                let mut data = 1_i32.to_ne_bytes();
                let reduction = ReduceOp::Sum.into();
                let call = SmallAllreduce {
                    name: Some(name),
                    reduction,
                    dtype: DataType::Int32,
                    shape: &[1],
                    data: &mut data,
                };
                if turn % 3 == 0 {
                    assert_eq!(values(engine.wait(&engine.submit(sum(name, &[1], 1)).unwrap())), [2]);
                } else if engine.try_small_allreduce(call).unwrap() {
                    assert_eq!(i32::from_ne_bytes(data), 2);
                } else {
                    assert_eq!(values(engine.run(sum(name, &[1], 1))), [2]);
                }
            }
        };
        std::thread::scope(|scope| {
            for name in ["a", "b", "c"] {
                scope.spawn(move || work(name));
            }
        });
    });
}

#[test]
fn a_callback_gets_the_outcome_or_the_failure() {
    on_ranks(2, |engine, rank| {
        let (sender, outcomes) = std::sync::mpsc::channel();
        let submit = |name: &str| {
            let sender = sender.clone();
            engine.submit_then(sum(name, &[9], 1), move |outcome| sender.send(outcome).unwrap()).unwrap();
        };
        submit(&format!("only on {rank}"));
        submit("shared");
        assert_eq!(values(outcomes.recv().unwrap()), [2]);
        engine.shut_down();
        assert!(outcomes.recv().unwrap().is_err());
    });
}

#[test]
fn adasum_follows_its_definition_on_a_tree_of_pairs() {
    let input = |rank: usize, length: usize| {
        (0..length)
            .map(|index| ((rank * rank + 3) * (index + 1) % 7) as f64 * rank as f64 - rank.min(2) as f64)
            .collect::<Vec<_>>()
    };
    let pair = |a: &[f64], b: &[f64]| {
        let dot = |x: &[f64], y: &[f64]| x.iter().zip(y).map(|(x, y)| x * y).sum::<f64>();
        let weight = |own| if dot(own, own) == 0.0 { 1.0 } else { 1.0 - dot(a, b) / (2.0 * dot(own, own)) };
        let (of_a, of_b) = (weight(a), weight(b));
        a.iter().zip(b).map(|(a, b)| a * of_a + b * of_b).collect::<Vec<_>>()
    };
    for size in [1, 2, 3, 8] {
        for length in [0, 1, 13, 100_001] {
            let results = on_ranks(size, |engine, rank| {
                let bytes = bytemuck::cast_slice(&input(rank, length)).to_vec();
                let layout = Layout { dtype: DataType::Float64, shape: vec![length] };
                let operation = Operation::Adasum { prescale: 2.0, postscale: 0.25 };
                let outcome = engine.run(request(
                    "",
                    operation,
                    vec![Tensor { layout, buffer: Buffer::Host(Box::new(bytes)) }],
                ));
                outcome.map(|mut outcome| outcome.tensors[0].host_bytes().to_vec())
            });
            assert!(results.iter().all(|result| *result == results[0]));
            if size == 3 {
                assert!(matches!(&results[0], Err(Error::Unsupported(problem)) if problem.contains("not 3")));
                continue;
            }
            let mut level: Vec<_> = (0..size).map(|rank| input(rank, length)).collect();
            while level.len() > 1 {
                level = level.chunks(2).map(|two| pair(&two[0], &two[1])).collect();
            }
            let result = results[0].as_ref().unwrap().chunks(8).map(bytemuck::pod_read_unaligned::<f64>);
            assert!(
                result.zip(&level[0]).all(|(got, expected)| (got - expected / 2.0).abs() < 1e-9),
                "{size} {length}"
            );
        }
    }
}

#[test]
fn an_interrupted_wait_leaves_the_request_under_way() {
    let interrupted = Barrier::new(2);
    on_ranks(2, |engine, rank| {
        if rank == 0 {
            INTERRUPTED.set(true);
            assert_eq!(error(engine.run(sum("", &[1], 1))), Error::Interrupted);
            interrupted.wait();
        } else {
            interrupted.wait();
            assert_eq!(values(engine.run(sum("", &[1], 1))), [2]);
        }
        assert_eq!(values(engine.run(sum("", &[1], 5))), [10]);
    });
}

#[test]
fn matching_survives_more_names_than_the_signature_cache_holds() {
    on_ranks(2, |engine, _| {
        let padding = "x".repeat(10_000);
        let submit = |number| engine.submit(sum(&format!("{padding}{number}"), &[1], number)).unwrap();
        for (number, handle) in (0..2_000).map(submit).collect::<Vec<_>>().iter().enumerate() {
            assert_eq!(values(engine.wait(handle)), [2 * number]);
        }
    });
}
