use std::time::Instant;

use proptest::prelude::*;
use proptest::sample::select;
use roundel_collectives::{BruckAllgather, allgather, broadcast};

use crate::{LAYOUTS, configs, noise, run, seeded};

fn bytes(rank: usize, length: usize) -> Vec<u8> {
    (0..length).map(|index| noise(0, rank, index) as u8).collect()
}

fn any_length() -> impl Strategy<Value = usize> {
    prop_oneof![2 => 0..3_usize, 2 => 0..3_000_usize, 1 => 0..700_000_usize]
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn allgather_joins_ragged_inputs_in_rank_order(
        lengths in prop::collection::vec(any_length(), 1..=9),
        per_host in select(&LAYOUTS[..]),
    ) {
        let inputs: Vec<_> = lengths.iter().enumerate().map(|(rank, &length)| bytes(rank, length)).collect();
        let results = run(configs(lengths.len(), per_host), |mesh, group| {
            allgather(mesh, group, &inputs[group.position()], &lengths).unwrap()
        });
        let expected = inputs.concat();
        prop_assert!(results.iter().all(|result| *result == expected));
    }

    #[test]
    fn broadcast_copies_any_root(
        (size, root) in (1..=9_usize).prop_flat_map(|size| (Just(size), 0..size)),
        length in any_length(),
        per_host in select(&LAYOUTS[..]),
    ) {
        let results = run(configs(size, per_host), |mesh, group| {
            let mut data = bytes(group.position(), length);
            broadcast(mesh, group, root, &mut data).unwrap();
            data
        });
        let expected = bytes(root, length);
        prop_assert!(results.iter().all(|result| *result == expected));
    }

    #[test]
    fn a_bruck_allgather_delivers_every_message_even_if_left_at_each_wait(
        lengths in prop::collection::vec(any_length(), 1..=9),
        per_host in select(&LAYOUTS[..]),
    ) {
        let messages: Vec<_> = lengths.iter().enumerate().map(|(rank, &length)| bytes(rank, length)).collect();
        let results = run(configs(lengths.len(), per_host), |mesh, group| {
            let mut round = BruckAllgather::connect(mesh).unwrap();
            round.start(&messages[group.position()]);
            while !round.advance(mesh, Some(Instant::now())).unwrap() {
                std::thread::yield_now();
            }
            round.messages().map(|(_, message)| message.to_vec()).collect::<Vec<_>>()
        });
        prop_assert!(results.iter().all(|received| *received == messages));
    }
}
