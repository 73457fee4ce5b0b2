//! A job whose GPU tensors go through host memory says so.

use super::*;

fn diagnose(world: &mut World, fallback: Option<&str>) {
    let diagnosis = json!({"epoch": world.membership().membership_id(), "gpu_fallback": fallback});
    world.report(&world.name(0)).processes[0].diagnosis = serde_json::from_value(diagnosis).unwrap();
    world.settle();
}

fn condition(world: &World) -> Option<String> {
    let found = world.status().conditions.iter().find(|condition| condition.type_ == "GpuCollectives")?;
    Some(format!("{} {}: {}", found.status, found.reason, found.message))
}

#[test]
fn a_fallback_is_a_condition_for_as_long_as_it_lasts_and_one_warning() {
    let mut world = World::running(2, 0);
    diagnose(&mut world, None);
    assert_eq!(condition(&world), None);
    for _ in 0..2 {
        diagnose(&mut world, Some("NCCL is missing."));
        let shown = condition(&world).unwrap();
        assert!(
            shown.starts_with("False HostMemoryFallback") && shown.ends_with("NCCL is missing."),
            "{shown}"
        );
        assert_eq!(world.status().conditions[0].status, "True");

        // A new leader has yet to hear from rank 0.
        let last_report = std::mem::take(&mut world.observed.last_report);
        world.observed.listening_since = world.observed.now;
        assert_eq!(world.plan().change, Change::None);
        world.observed.last_report = last_report;

        diagnose(&mut world, None);
        assert_eq!(condition(&world), None);
    }
    assert_eq!(world.events.iter().filter(|event| event.starts_with("HostMemoryFallback")).count(), 1);
}
