//! Publishes Events on jobs. Each is logged too.

use kube::runtime::events::{self, EventType, Recorder};
use kube::{Client, Resource};
use roundel_planner::{Event, EventReason, JobKey};

use crate::api_error;
use crate::requests::FIELD_MANAGER;

#[derive(Clone)]
pub struct Events {
    client: Client,
    /// A recorder folds the Events of one reason into the first.
    recurring: Recorder,
}

impl Events {
    pub fn new(client: &Client) -> Self {
        Self { client: client.clone(), recurring: recorder(client) }
    }

    /// For an Event that has a note of its own, and so must not be folded into an earlier one.
    pub async fn publish(&self, job: &(impl Resource<DynamicType = ()> + Sync), event: &Event) {
        record(&recorder(&self.client), job, event).await;
    }

    /// For an Event that recurs unchanged on every pass.
    pub async fn publish_recurring(
        &self,
        job: &(impl Resource<DynamicType = ()> + Sync),
        reason: EventReason,
        note: &str,
    ) {
        record(&self.recurring, job, &Event::new(reason, note)).await;
    }
}

fn recorder(client: &Client) -> Recorder {
    Recorder::new(client.clone(), FIELD_MANAGER.into())
}

async fn record(recorder: &Recorder, job: &(impl Resource<DynamicType = ()> + Sync), event: &Event) {
    let JobKey { namespace, name, .. } = JobKey::of(job);
    let event = events::Event {
        type_: if event.reason.is_warning() { EventType::Warning } else { EventType::Normal },
        reason: event.reason.to_string(),
        note: Some(event.note.clone()),
        action: "Reconcile".into(),
        secondary: None,
    };
    tracing::info!(namespace, job = name, reason = event.reason, note = event.note);
    if let Err(error) = recorder.publish(&event, &job.object_ref(&())).await {
        tracing::warn!(namespace, job = name, error = api_error::describe(&error), "cannot record an Event");
    }
}
