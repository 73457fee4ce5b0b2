use std::net::IpAddr;
use std::ops::Range;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The ranks that train together, or last did.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Membership {
    /// Rises whenever the ranks are assigned anew. It is 0 before the job's first start.
    pub number: u32,
    /// How many ranks there are.
    pub ranks: u32,
    /// Whether the members keep their state and wait, because there are fewer than minReplicas.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub below_min_replicas: bool,
    /// When a worker last came or went without a restart.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub change_time: Option<MicroTime>,
    /// The workers in the order of their ranks. A job with over 1024 lists only the first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<Member>,
    /// Up to 64 of the pods whose processes run, but which have no ranks yet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub joining: Vec<String>,
    /// Up to 64 of the pods that train on until the next commit, and then leave.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub leaving: Vec<String>,
}

/// A worker in a membership.
#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    /// The name of the worker's pod.
    pub pod: String,
    /// The pod's node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The pod's IP address.
    #[schemars(with = "String")]
    pub address: IpAddr,
    /// The port on which the worker's first process accepts its peers.
    pub port: u16,
    /// The rank of the worker's first process. The others follow it.
    pub first_rank: u32,
    /// How many processes the worker runs.
    pub slots: u32,
}

impl Member {
    /// The ranks of the worker's processes.
    pub fn ranks(&self) -> Range<u32> {
        self.first_rank..self.first_rank + self.slots
    }
}
