//! The scheduler and the queue, from wherever an MPIJob names them.

use super::fields::Fields;
use super::report::Report;
use super::template::Role;
use crate::error::Result;

const KUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";
const KAI_LABEL: &str = "kai.scheduler/queue";
const VOLCANO_ANNOTATION: &str = "scheduling.volcano.sh/queue-name";

pub fn convert(
    mut policy: Fields,
    metadata: &mut Fields,
    role: &mut Role,
    spec: &mut Fields,
    report: &mut Report,
) -> Result<()> {
    let mut queue_in = |map, key| -> Result<_> {
        let (outer, inner) = (take_entry(metadata, map, key)?, take_entry(&mut role.metadata, map, key)?);
        Ok(only("queue", outer, inner, report))
    };
    let (kueue, kai) = (queue_in("labels", KUEUE_LABEL)?, queue_in("labels", KAI_LABEL)?);
    let annotated = queue_in("annotations", VOLCANO_ANNOTATION)?;
    let volcano = only("queue", policy.take("queue")?, annotated, report);
    let (scheduler, queue) = match role.pod.get("schedulerName").as_str() {
        _ if kueue.is_some() => (Some("Kueue"), kueue.as_ref()),
        _ if kai.is_some() => (Some("KAI"), kai.as_ref()),
        Some("kai-scheduler") if volcano.is_some() => (Some("KAI"), volcano.as_ref()),
        Some("scheduler-plugins-scheduler") => (Some("Coscheduling"), None),
        named if volcano.is_some() || named == Some("volcano") => (Some("Volcano"), volcano.as_ref()),
        None | Some("" | "default-scheduler") => (None, None),
        Some(other) => {
            report.note(format!(
                "{other} gets no pod group until spec.scheduling names a scheduler and its queue. Until then \
                 Roundel keeps the gang together."
            ));
            (None, None)
        }
    };
    for other in [&kai, &volcano].into_iter().flatten().filter(|other| Some(*other) != queue) {
        report.obstacle(format!(
            "The queue {other} is a second scheduler's, and a HorovodJob has one. Remove it, or the other scheduler."
        ));
    }

    let mut scheduling = Fields::default();
    scheduling.put("scheduler", scheduler);
    scheduling.put("queue", queue.cloned());
    if scheduler.is_none() {
        let timeout = policy.take::<u32>("scheduleTimeoutSeconds")?;
        scheduling.put("placementTimeoutSeconds", timeout.filter(|seconds| *seconds > 0));
    }
    spec.put("scheduling", scheduling);
    let class =
        only("priority class", policy.take("priorityClass")?, role.pod.take("priorityClassName")?, report);
    role.pod.put("priorityClassName", class);
    // The gang's size and resources follow from the workers that the job needs.
    policy.finish(&["minAvailable", "minResources", "scheduleTimeoutSeconds"], report);
    Ok(())
}

/// The value of a setting that an MPIJob can have in two places.
fn only(setting: &str, first: Option<String>, second: Option<String>, report: &mut Report) -> Option<String> {
    let [first, second] = [first, second].map(|value| value.filter(|value| !value.is_empty()));
    if let (Some(first), Some(second)) = (&first, &second)
        && first != second
    {
        report.obstacle(format!(
            "The {setting} is both {first} and {second}, and a HorovodJob has one. Remove the other."
        ));
    }
    first.or(second)
}

/// Takes one label or annotation.
fn take_entry(metadata: &mut Fields, map: &str, key: &str) -> Result<Option<String>> {
    let mut entries = metadata.child(map)?;
    let value = entries.take::<String>(key)?.filter(|value| !value.is_empty());
    metadata.put(map, entries);
    Ok(value)
}
