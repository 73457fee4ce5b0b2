//! Single schedules, written by hand.

use super::*;

#[test]
fn a_bug_that_ends_the_ranks_one_after_another_is_one_failure() {
    let mut simulation = Simulation::new(0, Kind::Elastic);
    simulation.settle();
    for id in simulation.agents.keys().cloned().collect::<Vec<_>>() {
        simulation.agents.get_mut(&id).unwrap().exit(1, ExitCause::Own);
        simulation.exchange(&id);
        simulation.reconcile();
    }
    simulation.settle();
    let status = simulation.job.status.unwrap();
    assert_eq!((status.failures, status.restarts, status.incidents.len()), (1, 1, 1));
}

#[test]
fn the_fewest_workers_that_explain_the_silence_are_dropped() {
    for (reports, survivors) in [
        (&[(0, 1), (2, 1)][..], [0, 2]),
        (&[(2, 0)], [1, 2]),
        (&[(2, 0), (0, 2)], [0, 1]),
        (&[(0, 1), (0, 2), (1, 0), (2, 0)], [1, 2]),
    ] {
        let mut simulation = Simulation::new(0, Kind::Elastic);
        simulation.settle();
        let members = simulation.announced.members().to_vec();
        for &(accuser, accused) in reports {
            let last_report = simulation.observed.last_report.get_mut(&members[accuser].worker).unwrap();
            Arc::make_mut(&mut last_report.report)
                .silent
                .push(Silence { peer: members[accused].host.heartbeat_address(), overdue: true });
        }
        simulation.reconcile();
        assert_eq!(simulation.announced.members(), survivors.map(|position| members[position].clone()));
    }
}

#[test]
fn a_node_that_goes_before_its_notice_is_used_ends_the_old_membership_at_once() {
    let mut simulation = Simulation::new(0, Kind::Elastic);
    simulation.settle();
    let leaver = simulation.announced.members()[1].worker.clone();
    simulation.delete(&leaver.0);
    for (cut_off, min_valid_id) in [(false, 0), (true, 2)] {
        simulation.agents.get_mut(&leaver).unwrap().cut_off = cut_off;
        simulation.exchange(&leaver);
        simulation.reconcile();
        assert_eq!(
            (simulation.announced.membership_id().0, simulation.announced.min_valid_id().0),
            (2, min_valid_id)
        );
    }
}
