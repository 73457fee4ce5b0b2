//! The objects that a job is made of. They are built as JSON, so a template keeps fields that are
//! newer than this operator.

mod agent;
mod checkpoint;
mod devices;
mod edit;
mod names;
mod owned;
mod placement;
mod pod_template;
mod quantities;
mod service;

pub use agent::TOKEN_AUDIENCE;
pub use checkpoint::{checkpoint_folder, run_id};
#[cfg(test)]
pub use names::TEMPLATE_HASH_ANNOTATION;
pub use names::{
    CA_ANNOTATION, CHECKPOINT_ANNOTATION, TRAINER_ANNOTATION, ca_hash, pod_generation, pod_index, pod_name,
    unique_name,
};
pub use owned::{OwnedResource, ResourceKind};
pub use placement::{GANG_GATE, NodeAffinity, asks_to_stay, declines_drains, excludes_nodes};
pub use pod_template::PodTemplate;
pub use quantities::total_requests;
pub use service::service;
