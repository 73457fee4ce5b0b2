use bytemuck::cast_slice_mut;
use half::{bf16, f16};
use roundel_collectives::{Algorithm, CostModel, DataType, Overrides, ReduceOp, Reduction, Tuner, Tuning};

use crate::{configs, noise, run};

#[test]
fn two_levels_give_the_results_of_one_however_ranks_lie_on_hosts() {
    for (size, is_dealt_in_turn, algorithm) in [
        (4, false, Algorithm::Ring),
        (6, true, Algorithm::HalvingDoubling),
        (9, false, Algorithm::RecursiveDoubling),
    ] {
        let mut configs = configs(size, 2 + size % 2);
        for config in configs.iter_mut().filter(|_| is_dealt_in_turn) {
            config.peers.iter_mut().enumerate().for_each(|(rank, peer)| peer.host = rank % 3);
        }
        run(configs, |mesh, group| {
            let overrides = Overrides { algorithm: Some(algorithm), hierarchical: Some(true) };
            let mut tuner = Tuner::new(mesh, overrides, Tuning::Repeatable);
            for (length, op) in
                [(1, ReduceOp::Average), (7, ReduceOp::Min), (200_001, ReduceOp::Average), (5, ReduceOp::Sum)]
            {
                let input = |rank, index| (noise(1, rank, index) % 100) as i32 - 50;
                let expected = |index| {
                    let all = (0..size).map(|rank| 2 * input(rank, index));
                    let result = if op == ReduceOp::Min { all.min().unwrap() } else { all.sum() };
                    f64::from(3 * result) / if op == ReduceOp::Average { size as f64 } else { 1.0 }
                };
                let mut integers: Vec<_> = (0..length).map(|index| input(group.position(), index)).collect();
                let mut floats: Vec<_> = integers.iter().copied().map(f64::from).collect();
                let reduction = Reduction { op, prescale: 2.0, postscale: 3.0 };
                tuner
                    .allreduce(mesh, group, (DataType::Int32, None), reduction, cast_slice_mut(&mut integers))
                    .unwrap();
                tuner
                    .allreduce(mesh, group, (DataType::Float64, None), reduction, cast_slice_mut(&mut floats))
                    .unwrap();
                assert!((0..length).all(|index| integers[index] == expected(index) as i32));
                assert!((0..length).all(|index| (floats[index] - expected(index)).abs() < 1e-9));
            }
        });
    }
}

#[test]
fn compressed_inputs_are_rounded_then_summed_in_float32_and_rounded_once_more() {
    type Rounding = fn(f32) -> f32;
    let roundings: [(_, Rounding); 2] = [
        (DataType::Float16, |x| f16::from_f32(x).into()),
        (DataType::Bfloat16, |x| bf16::from_f32(x).into()),
    ];
    let layouts = [(1, 1), (4, 1), (4, 4)].into_iter();
    for ((size, per_host), (wire, round)) in layouts.flat_map(|layout| roundings.map(|each| (layout, each))) {
        run(configs(size, per_host), |mesh, group| {
            // Their sum is beyond float16.
            let input = |rank, index| 30_000.0 + (noise(2, rank, index) % 1000) as f32;
            let mut data: Vec<_> = (0..300_001).map(|index| input(group.position(), index)).collect();
            let (mut tuner, average) =
                (Tuner::new(mesh, Overrides::default(), Tuning::Adaptive), ReduceOp::Average.into());
            tuner
                .allreduce(mesh, group, (DataType::Float32, Some(wire)), average, cast_slice_mut(&mut data))
                .unwrap();
            let expected =
                |index| round((0..size).map(|rank| round(input(rank, index))).sum::<f32>() / size as f32);
            assert!(data.iter().enumerate().all(|(index, result)| *result == expected(index)));
        });
    }
}

#[test]
fn all_ranks_learn_the_same_model_unless_runs_must_repeat() {
    for tuning in [Tuning::Adaptive, Tuning::Repeatable] {
        let models = run(configs(3, 1), |mesh, group| {
            let (mut tuner, mut data) = (Tuner::new(mesh, Overrides::default(), tuning), vec![0; 1 << 20]);
            for _ in 0..4 {
                tuner
                    .allreduce(mesh, group, (DataType::Float32, None), ReduceOp::Sum.into(), &mut data)
                    .unwrap();
            }
            tuner.model()
        });
        assert!(models.iter().all(|model| *model == models[0] && model.network.seconds_per_byte.is_normal()));
        assert_eq!(models[0] == CostModel::default(), tuning == Tuning::Repeatable);
    }
}
