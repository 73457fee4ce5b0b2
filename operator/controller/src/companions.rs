//! Keeps a job's pod group and NetworkPolicy as planned. They are not watched, since their kinds may
//! be installed at any time, so they are applied whenever they should change.

use std::time::{Duration, Instant};

use kube::api::{DeleteParams, DynamicObject, Patch, PatchParams};
use kube::core::Request;
use kube::{Api, Client};

use crate::creation::{self, FIELD_MANAGER, RETRY_AFTER};
use roundel_planner::objects::Companion;
use roundel_planner::{JobKey, Problem};

/// While pods wait for a node, their group is applied this often, in case somebody has deleted it.
pub const RENEW_AFTER: Duration = Duration::from_secs(30);

/// The last attempt to apply one companion.
#[derive(Default)]
pub struct Applied {
    last: Option<(Companion, Instant)>,
    pub problem: Option<Problem>,
}

impl Applied {
    /// Returns whether it sent a request.
    pub async fn ensure(
        &mut self,
        client: &Client,
        job: &JobKey,
        wanted: Option<&Companion>,
        renew: bool,
    ) -> bool {
        let Some(wanted) = wanted else {
            *self = Self::default();
            return false;
        };
        let is_due = self.last.as_ref().is_none_or(|(last, at)| {
            last != wanted
                || (self.problem.is_some() && at.elapsed() >= RETRY_AFTER)
                || (renew && at.elapsed() >= RENEW_AFTER)
        });
        if is_due {
            self.problem = apply(client, job, wanted).await.err().map(|error| match error {
                kube::Error::Api(status) if status.code == 404 => {
                    Problem::NotInstalled(format!("{}.{}", wanted.kind.plural, wanted.kind.group))
                }
                error => Problem::Rejected(creation::describe(&error)),
            });
            self.last = Some((wanted.clone(), Instant::now()));
        }
        is_due
    }
}

async fn apply(client: &Client, job: &JobKey, companion: &Companion) -> kube::Result<()> {
    let Some(object) = &companion.object else {
        let request = Request::new("/apis").get(companion.kind.group, &Default::default());
        return client.request_text(request.map_err(kube::Error::BuildRequest)?).await.map(drop);
    };
    let parameters = PatchParams::apply(FIELD_MANAGER).force();
    api(client, job, companion).patch(&companion.name, &parameters, &Patch::Apply(object)).await.map(drop)
}

pub async fn delete(client: &Client, job: &JobKey, companion: &Companion) -> kube::Result<()> {
    match api(client, job, companion).delete(&companion.name, &DeleteParams::default()).await {
        // What the operator may not delete, it could not make either.
        Err(kube::Error::Api(status)) if [403, 404].contains(&status.code) => Ok(()),
        outcome => outcome.map(drop),
    }
}

fn api(client: &Client, job: &JobKey, companion: &Companion) -> Api<DynamicObject> {
    Api::namespaced_with(client.clone(), &job.namespace, &companion.kind.resource())
}
