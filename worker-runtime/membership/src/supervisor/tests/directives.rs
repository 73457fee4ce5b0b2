//! Starting processes, giving them ranks, and ending with the job.

use super::fixture::*;
use crate::supervisor::{Action, Event, Mode, Outcome, SignalTarget};
use crate::{
    AgentEvent, Attempt, Directive, Membership, MembershipId, Order, ProcessEvent, Rank, Slot, Throughput,
};

fn started_ranks(actions: &[Action]) -> Vec<(Slot, Rank)> {
    let started = |action: &Action| match action {
        Action::Start(slot, assignment) => Some((*slot, assignment.rank())),
        _ => None,
    };
    actions.iter().filter_map(started).collect()
}

/// Has the first process call `shutdown` and `init`, and returns the session that it gets.
fn reconnect(worker: &mut Worker) -> u32 {
    worker.handle(Event::Disconnected(FIRST));
    match &worker.handle(Event::Connected(FIRST))[..] {
        [Action::Assign(FIRST, assignment)] => assignment.session,
        actions => panic!("{actions:?}"),
    }
}

#[test]
fn an_attempt_starts_each_slot_once_however_often_it_is_ordered() {
    let membership = fixed_size(1, 2, 2);
    let mut worker = Worker::idle(POD, &membership);
    let actions = worker.order(run(1, membership.clone()));
    assert_eq!(started_ranks(&actions), [(FIRST, Rank(2)), (SECOND, Rank(3))]);
    assert_eq!(worker.order(run(1, membership.clone())), []);
    worker.exit(FIRST, 1);
    worker.exit(SECOND, 1);
    assert_eq!(worker.order(run(1, membership)), []);
}

#[test]
fn the_next_attempt_starts_only_when_the_last_one_has_ended() {
    let mut worker = Worker::training(POD, fixed_size(0, 1, 1));
    assert_eq!(worker.order(run(2, fixed_size(0, 1, 1))), [sigterm(SignalTarget::ConnectedProcess)]);
    assert_eq!(worker.supervisor.report().attempt, Attempt(1));
    assert_eq!(started_ranks(&worker.exit(FIRST, 143)), [(FIRST, Rank(0))]);
    assert_eq!(worker.supervisor.report().attempt, Attempt(2));
}

#[test]
fn an_older_directive_cannot_undo_a_newer_one() {
    let mut worker = Worker::training(POD, fixed_size(0, 1, 1));
    assert_eq!(worker.handle(Event::Directive(Directive { revision: 0, order: Order::Wait })), []);
}

#[test]
fn a_new_membership_gives_running_processes_new_ranks_and_starts_their_sessions_afresh() {
    let mut worker = Worker::training(POD, elastic(1, 2, 1));
    assert_eq!([reconnect(&mut worker), reconnect(&mut worker)], [1, 2]);
    let actions = worker.order(run(1, Membership { membership_id: MembershipId(2), ..elastic(0, 1, 1) }));
    let [Action::Tell(FIRST, AgentEvent::Reassigned(assignment)), Action::WatchPeers(_)] = &actions[..]
    else {
        panic!("{actions:?}");
    };
    assert_eq!((assignment.rank(), assignment.session), (Rank(0), 0));
    assert_eq!(worker.supervisor.report().processes[0].rank, Rank(0));
    assert_eq!(reconnect(&mut worker), 1);
}

#[test]
fn a_process_hears_once_that_the_job_is_finishing_also_if_it_connects_later() {
    let membership = fixed_size(0, 2, 2);
    let mut worker = Worker::started(POD, membership.clone());
    worker.handle(Event::Connected(FIRST));
    let finishing = Order::Run { attempt: Attempt(1), incarnation: 0, membership, finishing: true };
    assert_eq!(worker.order(finishing.clone()), [told(AgentEvent::Finishing)]);
    assert_eq!(worker.order(finishing), []);
    let actions = worker.handle(Event::Connected(SECOND));
    assert!(matches!(actions[..], [Action::Assign(SECOND, _), Action::Tell(SECOND, AgentEvent::Finishing)]));
}

#[test]
fn only_a_change_is_reported() {
    let mut worker = Worker::training(POD, fixed_size(0, 1, 1));
    let throughput = Event::Message(FIRST, ProcessEvent::Throughput(Throughput::default()));
    assert!(matches!(worker.handle_with_reports(throughput.clone())[..], [Action::Report(_)]));
    assert_eq!(worker.handle_with_reports(throughput), []);
}

#[test]
fn the_worker_of_a_failed_job_ends_with_the_code_of_its_own_failure_if_it_had_one() {
    for (message, code) in [(ProcessEvent::OutOfMemory, 7), (ProcessEvent::PeerLost, 1)] {
        let mut worker = Worker::training(POD, fixed_size(0, 2, 1));
        worker.say(FIRST, message);
        assert_eq!(worker.exit(FIRST, 7), []);
        let [Action::Exit(outcome)] = worker.order(Order::Exit { success: false })[..] else { panic!() };
        assert_eq!(outcome.exit_code(), code);
    }
}

#[test]
fn the_worker_of_a_complete_job_stops_what_still_runs_and_then_does_nothing_more() {
    let mut worker = Worker::started(Mode::Launcher, fixed_size(0, 1, 1));
    assert_eq!(worker.order(Order::Exit { success: true }), [sigterm(SignalTarget::ProcessGroup)]);
    assert_eq!(worker.exit(FIRST, 143), [Action::Exit(Outcome::Complete)]);
    assert_eq!(worker.order(run(2, fixed_size(0, 1, 1))), []);
}

#[test]
fn the_worker_of_a_deleted_job_lets_its_processes_run_and_ends_as_they_do() {
    for (code, outcome) in [(0, Outcome::Complete), (3, Outcome::Failed(Some(3)))] {
        let mut worker = Worker::training(POD, fixed_size(0, 1, 1));
        assert_eq!([worker.order(Order::Abandon), worker.wait(3600)], [[], []]);
        assert_eq!(worker.exit(FIRST, code), [Action::Exit(outcome)]);
    }
    let mut never_started = Worker::idle(POD, &fixed_size(0, 1, 1));
    assert_eq!(never_started.order(Order::Abandon), [Action::Exit(Outcome::Failed(None))]);
}
