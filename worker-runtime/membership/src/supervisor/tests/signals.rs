//! What the agent's own signals do to its processes.

use super::fixture::*;
use crate::supervisor::SignalTarget::{ConnectedProcess, ProcessGroup};
use crate::supervisor::{Action, Event, ExitStatus, KillCause, Mode, Outcome, Signal};
use crate::{Activity, AgentEvent, ElasticStatus, MembershipId, Order, ProcessEvent};

const TERMINATED: Action = Action::Exit(Outcome::Signalled(Signal::Terminate));

#[test]
fn a_pod_leaves_the_killing_to_the_kubelet() {
    let mut worker = Worker::started(POD, fixed_size(0, 1, 1));
    assert_eq!(worker.terminate(), [sigterm(ProcessGroup)]);
    assert!(worker.supervisor.report().leaving);
    assert_eq!([worker.order(Order::Wait), worker.wait(3600)], [[], []]);
    assert_eq!(worker.exit(FIRST, 0), [TERMINATED]);
}

#[test]
fn a_launcher_passes_ctrl_c_to_the_whole_group_and_kills_5_s_after_the_first() {
    let mut worker = Worker::checkpointing(Mode::Launcher, fixed_size(0, 1, 1));
    let interrupt = Action::Signal(FIRST, Signal::Interrupt, ProcessGroup);
    for _ in 0..2 {
        assert_eq!(worker.handle(Event::Signal(Signal::Interrupt)), std::slice::from_ref(&interrupt));
        assert_eq!(worker.wait(2), []);
    }
    assert_eq!(worker.wait(1), [Action::Kill(FIRST, KillCause::IgnoredSignal)]);
    let [Action::Exit(outcome)] = worker.exit(FIRST, 137)[..] else { panic!() };
    assert_eq!(outcome.exit_code(), 130);
}

#[test]
fn after_ctrl_c_rank_0_has_120_s_to_save_and_2_s_to_exit_once_it_has() {
    let interrupted = |rank| {
        let mut worker = Worker::checkpointing(Mode::Launcher, fixed_size(rank, 2, 1));
        worker.handle(Event::Signal(Signal::Interrupt));
        worker
    };
    let kill = [Action::Kill(FIRST, KillCause::IgnoredSignal)];
    assert_eq!(interrupted(1).wait(5), kill);

    let mut stuck = interrupted(0);
    assert_eq!(stuck.wait(119), []);
    assert_eq!(stuck.wait(3), kill);

    let mut saving = interrupted(0);
    assert_eq!([saving.wait(61), saving.say(FIRST, ProcessEvent::Saved(9)), saving.wait(1)], [[], [], []]);
    assert_eq!(saving.wait(1), kill);
}

#[test]
fn the_kubelets_sigterm_after_an_order_to_stop_lifts_the_deadline_and_is_not_sent_again() {
    let mut worker = Worker::started(POD, fixed_size(0, 1, 1));
    assert_eq!(worker.order(Order::Wait), [sigterm(ProcessGroup)]);
    assert!(worker.supervisor.deadline().is_some());
    assert_eq!(worker.terminate(), []);
    assert_eq!(worker.supervisor.deadline(), None);
}

#[test]
fn the_first_sigterm_lets_a_process_save_and_the_second_is_passed_on() {
    let mut worker = Worker::checkpointing(POD, fixed_size(1, 2, 1));
    assert_eq!(worker.terminate(), [told(AgentEvent::StopRequested)]);
    assert_eq!(worker.wait(3600), []);
    assert_eq!(worker.terminate(), [sigterm(ConnectedProcess)]);
}

#[test]
fn an_elastic_pod_that_gets_sigterm_trains_on_until_it_is_let_go() {
    let mut worker = Worker::training(POD, elastic(0, 2, 1));
    assert_eq!(worker.terminate(), [told(AgentEvent::TerminationNotice)]);
    assert!(worker.supervisor.report().leaving);
    assert_eq!([worker.order(run(1, elastic(0, 2, 1))), worker.wait(5)], [[], []]);
    assert_eq!(worker.exit(FIRST, 0), [TERMINATED]);
}

#[test]
fn a_draining_pod_stops_its_processes_once_no_membership_can_let_them_go() {
    for (order, action) in [
        (Order::Wait, told(AgentEvent::StopRequested)),
        (run(2, elastic(0, 2, 1)), told(AgentEvent::StopRequested)),
        (Order::Abandon, sigterm(ConnectedProcess)),
    ] {
        let mut worker = Worker::checkpointing(POD, elastic(0, 2, 1));
        worker.terminate();
        assert_eq!(worker.order(order), [action]);
        assert_eq!(worker.exit(FIRST, 0), [TERMINATED]);
    }
}

#[test]
fn a_process_that_no_membership_would_let_go_is_signalled_at_once() {
    let synced_but_of_fixed_size = Worker::training(POD, fixed_size(0, 2, 1));
    let under_a_launcher = Worker::training(Mode::Launcher, elastic(0, 2, 1));
    let mut abandoned = Worker::checkpointing(POD, elastic(0, 2, 1));
    abandoned.order(Order::Abandon);
    let [without_the_state, past_elastic_run] =
        [(Activity::Waiting, false), (Activity::Left, true)].map(|(activity, synced)| {
            let mut worker = Worker::training(POD, elastic(0, 2, 1));
            let status = ElasticStatus { membership_id: MembershipId(1), activity, synced };
            worker.say(FIRST, ProcessEvent::ElasticStatus(status));
            worker
        });
    for mut worker in
        [synced_but_of_fixed_size, under_a_launcher, abandoned, without_the_state, past_elastic_run]
    {
        assert_eq!(worker.terminate(), [sigterm(ConnectedProcess)]);
    }
}

#[test]
fn a_worker_that_runs_nothing_ends_at_once() {
    assert_eq!(Worker::idle(POD, &elastic(0, 1, 1)).terminate(), [TERMINATED]);
}

#[test]
fn a_signal_ends_the_wait_for_output_that_nobody_reads() {
    let mut worker = Worker::started(Mode::Launcher, fixed_size(0, 1, 1));
    worker.handle(Event::Exited(FIRST, ExitStatus::Code(0)));
    assert_eq!([worker.order(Order::Wait), worker.wait(3600)], [[], []]);
    assert_eq!(worker.terminate(), [Action::SkipOutput(FIRST)]);
    assert_eq!(worker.handle(Event::OutputEnded(FIRST, String::new())), [TERMINATED]);
}
