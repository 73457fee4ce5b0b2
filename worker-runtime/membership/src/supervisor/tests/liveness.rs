//! Frozen processes and silent peers.

use super::fixture::*;
use crate::supervisor::{Action, Event, KillCause, Mode};
use crate::{ExitCause, Membership, ProcessEvent, Rank, Silence};

#[test]
fn a_process_of_an_elastic_job_that_is_frozen_for_8_s_is_killed_and_blamed() {
    let mut worker = Worker::training(POD, elastic(1, 2, 1));
    assert_eq!([worker.wait(7), worker.say(FIRST, ProcessEvent::Heartbeat), worker.wait(7)], [[], [], []]);
    assert_eq!(worker.wait(1), [Action::Kill(FIRST, KillCause::Frozen(Rank(1)))]);
    worker.exit(FIRST, 137);
    assert_eq!(worker.reported_exit(FIRST).unwrap().cause, ExitCause::Own);
    assert_eq!(worker.supervisor.deadline(), None);
}

#[test]
fn a_process_that_owes_no_heartbeats_is_never_taken_for_frozen() {
    assert_eq!(Worker::training(POD, fixed_size(0, 2, 1)).wait(60), []);
    assert_eq!(Worker::started(POD, elastic(0, 2, 1)).wait(60), []);
}

#[test]
fn an_agent_that_was_itself_paused_takes_nobody_for_frozen() {
    let mut worker = Worker::training(POD, elastic(0, 2, 1));
    worker.pause(3600);
    assert_eq!(worker.wait(1), []);
}

/// The first ports of the peers that a worker watches, if it watches any.
fn watched_ports(mode: Mode, membership: Membership) -> Option<Vec<u16>> {
    Worker::idle(mode, &membership).order(run(1, membership)).into_iter().find_map(|action| match action {
        Action::WatchPeers(peers) => Some(peers.iter().map(|peer| peer.port()).collect()),
        _ => None,
    })
}

#[test]
fn a_small_job_watches_all_peers_and_a_large_one_a_few() {
    assert_eq!(watched_ports(POD, fixed_size(1, 4, 1)).unwrap(), [2, 3, 0]);
    assert_eq!(watched_ports(POD, fixed_size(0, 32, 1)).unwrap().len(), 31);
    assert_eq!(watched_ports(POD, fixed_size(30, 33, 1)).unwrap(), [31, 32, 1, 5, 13, 29]);
}

#[test]
fn a_launcher_watches_peers_only_if_it_can_go_on_without_them() {
    assert_eq!(watched_ports(Mode::Launcher, fixed_size(0, 2, 1)), None);
    assert_eq!(watched_ports(Mode::Launcher, elastic(0, 2, 1)), Some(vec![1]));
}

#[test]
fn silent_peers_are_reported_and_stop_no_process() {
    let membership = elastic(0, 2, 1);
    let silent = vec![Silence { peer: membership.hosts[1].heartbeat_address(), overdue: true }];
    let mut worker = Worker::training(POD, membership);
    assert_eq!(worker.handle(Event::PeersSilent(silent.clone())), []);
    assert_eq!(worker.supervisor.report().silent, silent);
}
