//! What the report says of a process that has ended.

use super::fixture::*;
use crate::supervisor::{Event, ExitStatus};
use crate::{Activity, ElasticStatus, Exit, ExitCause, MembershipId, Order, ProcessEvent, Timestamp};

fn cause_of_exit(mut worker: Worker, code: i32) -> ExitCause {
    worker.exit(FIRST, code);
    worker.reported_exit(FIRST).unwrap().cause
}

#[test]
fn an_exit_is_reported_only_with_the_last_lines_and_the_last_messages() {
    let mut worker = Worker::training(POD, fixed_size(0, 2, 1));
    worker.handle(Event::Exited(FIRST, ExitStatus::Signal { number: 6, name: "SIGABRT".into() }));
    worker.handle(Event::OutputEnded(FIRST, "Aborted".into()));
    worker.say(FIRST, ProcessEvent::PeerLost);
    assert_eq!(worker.reported_exit(FIRST), None);
    worker.handle(Event::Disconnected(FIRST));
    let expected = Exit {
        code: 134,
        reason: Some("SIGABRT".into()),
        cause: ExitCause::PeerLost,
        at: Timestamp(0),
        last_lines: "Aborted".into(),
    };
    assert_eq!(worker.reported_exit(FIRST), Some(&expected));
}

#[test]
fn a_process_that_is_slow_to_exit_keeps_its_blame_and_the_time_of_its_shutdown() {
    let mut worker = Worker::training(POD, fixed_size(0, 2, 1));
    worker.wait(1);
    worker.handle(Event::Disconnected(FIRST));
    worker.order(Order::Wait);
    worker.wait(9);
    worker.exit(FIRST, 7);
    let exit = worker.reported_exit(FIRST).unwrap();
    assert_eq!((exit.code, exit.cause, exit.at), (7, ExitCause::Own, Timestamp(1000)));
}

#[test]
fn a_signalled_process_counts_as_stopped_and_one_that_was_asked_only_if_it_exits_0() {
    let stopping = |mut worker: Worker| {
        worker.order(Order::Wait);
        worker
    };
    let signalled = || stopping(Worker::training(POD, fixed_size(0, 2, 1)));
    let asked = || stopping(Worker::checkpointing(POD, fixed_size(0, 2, 1)));
    assert_eq!([0, 1].map(|code| cause_of_exit(signalled(), code)), [ExitCause::Stopped; 2]);
    assert_eq!([0, 1].map(|code| cause_of_exit(asked(), code)), [ExitCause::Stopped, ExitCause::Own]);
}

#[test]
fn a_lost_peer_excuses_a_failure_only_until_the_process_has_recovered() {
    let status = ElasticStatus { membership_id: MembershipId(2), activity: Activity::Training, synced: true };
    for (events, cause) in [
        (vec![], ExitCause::PeerLost),
        (vec![Event::Message(FIRST, ProcessEvent::ElasticStatus(status))], ExitCause::Own),
        (vec![Event::Disconnected(FIRST), Event::Connected(FIRST)], ExitCause::Own),
    ] {
        let mut worker = Worker::training(POD, elastic(0, 2, 1));
        worker.say(FIRST, ProcessEvent::PeerLost);
        for event in events {
            worker.handle(event);
        }
        assert_eq!(cause_of_exit(worker, 1), cause);
    }
}

#[test]
fn a_command_that_cannot_start_is_a_failure_with_a_shells_exit_code() {
    let mut worker = Worker::started(POD, fixed_size(0, 1, 1));
    worker.handle(Event::StartFailed(FIRST, "no such file".into()));
    let exit = worker.reported_exit(FIRST).unwrap();
    assert_eq!((exit.code, exit.cause, &*exit.last_lines), (127, ExitCause::Own, "no such file"));
}

#[test]
fn a_process_that_has_exited_is_given_no_rank() {
    let mut worker = Worker::started(POD, fixed_size(0, 1, 1));
    worker.handle(Event::Exited(FIRST, ExitStatus::Code(0)));
    assert_eq!(worker.handle(Event::Connected(FIRST)), []);
    worker.handle(Event::OutputEnded(FIRST, String::new()));
    assert!(worker.reported_exit(FIRST).is_some());
}
