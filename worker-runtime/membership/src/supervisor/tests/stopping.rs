//! The steps by which an order to stop ends a process.

use super::fixture::*;
use crate::supervisor::SignalTarget::{ConnectedProcess, ProcessGroup};
use crate::supervisor::{Action, Event, KillCause, Mode};
use crate::{AgentEvent, Order, ProcessEvent, Silence};

#[test]
fn a_process_that_ignores_sigterm_is_killed_after_5_s() {
    let mut worker = Worker::started(POD, fixed_size(0, 1, 1));
    assert_eq!(worker.order(Order::Wait), [sigterm(ProcessGroup)]);
    assert_eq!(worker.wait(4), []);
    assert_eq!(worker.wait(1), [Action::Kill(FIRST, KillCause::IgnoredSignal)]);
    assert_eq!(worker.supervisor.deadline(), None);
}

#[test]
fn sigterm_spares_the_data_loaders_of_a_process_that_has_called_init() {
    let mut worker = Worker::training(POD, fixed_size(0, 1, 1));
    assert_eq!(worker.order(Order::Wait), [sigterm(ConnectedProcess)]);
}

#[test]
fn a_process_that_is_exiting_by_itself_gets_no_signal_for_10_s() {
    let mut worker = Worker::checkpointing(POD, fixed_size(0, 1, 1));
    worker.handle(Event::Disconnected(FIRST));
    assert_eq!([worker.order(Order::Wait), worker.wait(9)], [[], []]);
    assert_eq!(worker.wait(1), [sigterm(ProcessGroup)]);
}

#[test]
fn a_process_that_keeps_checkpoints_has_20_s_to_reach_a_commit() {
    let mut worker = Worker::checkpointing(POD, fixed_size(1, 2, 1));
    assert_eq!(worker.order(Order::Wait), [told(AgentEvent::StopRequested)]);
    assert_eq!([worker.wait(19), worker.order(Order::Wait)], [[], []]);
    assert_eq!(worker.wait(1), [sigterm(ConnectedProcess)]);
}

#[test]
fn rank_0_has_the_whole_grace_period_to_save() {
    let mut worker = Worker::checkpointing(POD, fixed_size(0, 2, 1));
    assert!(worker.supervisor.report().processes[0].saves_on_stop);
    worker.order(Order::Wait);
    assert_eq!([worker.say(FIRST, ProcessEvent::Saved(9)), worker.wait(119)], [[], []]);
    assert_eq!(worker.wait(3), [sigterm(ConnectedProcess)]);
}

#[test]
fn a_rank_0_that_can_reach_no_further_commit_has_2_s_to_exit_once_it_has_saved() {
    let membership = fixed_size(0, 2, 1);
    let silence = Silence { peer: membership.hosts[1].heartbeat_address(), overdue: true };
    for (mode, silent_peers) in [(POD, vec![silence]), (Mode::Launcher, Vec::new())] {
        let mut worker = Worker::checkpointing(mode, membership.clone());
        worker.handle(Event::PeersSilent(silent_peers));
        worker.order(Order::Wait);
        assert_eq!(
            [worker.wait(61), worker.say(FIRST, ProcessEvent::Saved(9)), worker.wait(1)],
            [[], [], []]
        );
        assert_eq!(worker.wait(1), [sigterm(ConnectedProcess)]);
    }
}

#[test]
fn a_pod_keeps_the_only_copy_of_the_state_for_as_long_as_the_store_fails() {
    let mut worker = Worker::checkpointing(POD, fixed_size(0, 1, 1));
    worker.order(Order::Wait);
    worker.say(FIRST, ProcessEvent::StoreProblem(Some("denied".into())));
    assert_eq!([worker.wait(86_400), worker.say(FIRST, ProcessEvent::Saved(9))], [[], []]);
    assert_eq!(worker.wait(2), [sigterm(ConnectedProcess)]);
}
