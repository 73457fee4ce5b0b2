//! Steps that a missed notice undoes, when the successor joins right after the rollback.

use roundel_membership::Rollback;

use super::*;

/// When the operator reads rank 0's report from the membership between the loss and the join.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Read {
    BeforeTheJoin,
    AfterTheJoin,
    Never,
}

#[test]
fn a_missed_notice_is_counted_and_announced_however_short_the_next_membership_is() {
    for read in [Read::BeforeTheJoin, Read::AfterTheJoin, Read::Never] {
        let mut world = World::elastic(2, 1, 0);
        report_throughput(&mut world, 5, 10, 5);
        let (survivor, leaver) = (world.name(0), world.name(1));
        world.edit_pod(1, |pod| pod["metadata"]["deletionTimestamp"] = json!("1970-01-01T00:20:00Z"));
        world.report(&leaver).leaving = true;
        world.turn();
        world.remove_pod(&leaver);
        world.turn();
        world.progress(&survivor, Activity::Training, true);
        world.turn();

        let short = world.membership().membership_id();
        let report = |world: &mut World, throughput| {
            world.report(&survivor).processes[0].throughput = Some(throughput);
            world.turn();
        };
        let first = Throughput { membership_id: short, step: 21, rolled_back: 36, ..Throughput::default() };
        if read == Read::BeforeTheJoin {
            report(&mut world, first);
        }
        let successor = world.name(1);
        world.progress(&successor, Activity::Waiting, false);
        world.turn();
        world.turn();
        let membership_id = world.membership().membership_id();
        assert!(membership_id > short && world.membership().members().len() == 2);
        if read == Read::AfterTheJoin {
            report(&mut world, first);
        }
        let earlier_rollback = Some(Rollback { membership_id: short, steps: 36 });
        report(&mut world, Throughput { membership_id, step: 22, earlier_rollback, ..Throughput::default() });

        assert_eq!(world.status().progress.as_ref().unwrap().steps_lost, 36, "{read:?}");
        let missed: Vec<_> = world.events.iter().filter(|event| event.starts_with("NoticeMissed")).collect();
        assert!(matches!(missed[..], [event] if event.contains("lost 36 steps")), "{read:?}: {missed:?}");
    }
}
