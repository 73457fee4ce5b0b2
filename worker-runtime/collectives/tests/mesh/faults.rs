use std::io::Write;
use std::net::TcpStream;
use std::sync::mpsc;

use roundel_collectives::{
    Algorithm, BruckAllgather, ConnectProblem, DataType, Error, Group, Mesh, Rank, ReduceOp, Result,
    allreduce, broadcast,
};

use crate::{LAYOUTS, configs, run};

fn count_by(algorithm: Algorithm, mesh: &mut Mesh, group: Group<'_>) -> Result<u8> {
    let mut ones = vec![1; 3 << 20];
    allreduce(mesh, group, algorithm, DataType::Uint8, ReduceOp::Sum.into(), &mut ones)?;
    Ok(ones[0])
}

fn count_ranks(mesh: &mut Mesh, group: Group<'_>) -> Result<u8> {
    count_by(Algorithm::Ring, mesh, group)
}

#[test]
fn a_rank_that_leaves_fails_all_the_others() {
    let rings = LAYOUTS.map(|per_host| (Algorithm::Ring, per_host));
    for (algorithm, per_host) in rings.into_iter().chain([(Algorithm::Pairwise, 4)]) {
        let results = run(configs(4, per_host), |mesh, group| {
            assert_eq!(count_by(algorithm, mesh, group), Ok(4));
            (group.position() != 2).then(|| count_by(algorithm, mesh, group))
        });
        assert_eq!(
            results.iter().flatten().filter(|result| matches!(result, Err(Error::PeerLost { .. }))).count(),
            3
        );
    }
}

#[test]
fn what_a_rank_sent_before_it_left_still_arrives() {
    for per_host in [1, 2] {
        let mut configs = configs(2, per_host);
        let ranks = [Rank(0), Rank(1)];
        let mut late = Mesh::new(configs.pop().unwrap()).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| BruckAllgather::connect(&mut late).map(drop).unwrap());
            run(configs, |mesh, group| broadcast(mesh, group, 0, &mut [7; 100]).unwrap());
        });
        let mut data = [0; 100];
        broadcast(&mut late, Group::new(&ranks, Rank(1)).unwrap(), 0, &mut data).unwrap();
        assert_eq!(data, [7; 100]);
    }
}

#[test]
fn unauthenticated_connections_do_not_disturb_the_ranks() {
    let configs = configs(3, 1);
    let mut connections: Vec<_> =
        (0..100).map(|_| TcpStream::connect(configs[0].peers[0].address).unwrap()).collect();
    for (length, connection) in connections.iter_mut().enumerate() {
        connection.write_all(&vec![1; length]).unwrap();
    }
    assert_eq!(run(configs, count_ranks), [Ok(3), Ok(3), Ok(3)]);
}

#[test]
fn a_rank_with_another_key_is_kept_out_and_one_that_cannot_get_through_says_so() {
    let mut configs = configs(3, 1);
    let signals: Vec<_> = configs.iter().map(|config| config.abort_signal.clone()).collect();
    let (sender, problems) = mpsc::channel();
    configs[1].key = b"another membership".to_vec();
    configs[2].peers[1].address.set_port(1);
    configs[2].on_connect_problem = Box::new(move |problem| {
        sender.send(problem.cloned()).unwrap();
        signals.iter().for_each(|abort_signal| abort_signal.raise("enough"));
    });
    let aborted = Err(Error::Aborted("enough".into()));
    let results = run(configs, |mesh, group| match group.position() {
        2 => count_ranks(mesh, group),
        _ => count_ranks(mesh, Group::new(&[Rank(0), Rank(1)], mesh.rank()).unwrap()),
    });
    assert_eq!(results, vec![aborted; 3]);
    assert!(matches!(problems.recv().unwrap(), Some(ConnectProblem::Unreachable(Rank(1), ..))));
}

#[test]
fn an_interrupt_ends_a_wait_for_a_silent_peer() {
    for algorithm in [Algorithm::Ring, Algorithm::Pairwise] {
        let done = std::sync::Barrier::new(2);
        let results = run(configs(2, 2), |mesh, group| {
            assert_eq!(count_by(algorithm, mesh, group), Ok(2));
            done.wait();
            mesh.wait_policy.interrupted = Some(|| true);
            let result = (group.position() == 0).then(|| count_by(algorithm, mesh, group));
            done.wait();
            result
        });
        assert_eq!(results[0], Some(Err(Error::Interrupted)));
    }
}
