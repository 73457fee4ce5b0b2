//! What a job's agents are told. Each of n agents is sent all n addresses, so those are encoded once.

use roundel_membership::machine::MembershipState;
use roundel_membership::{MembershipKey, WorkerId};
use serde_json::{Value, json};

/// The keys that lead from an encoded directive to its list of hosts.
const PATH_TO_HOSTS: [&str; 4] = ["order", "Run", "roster", "hosts"];

pub(crate) struct Announcement {
    pub(crate) state: MembershipState,
    key: MembershipKey,
    /// The members' hosts, as the items of a JSON list.
    members: String,
}

impl Announcement {
    pub(crate) fn new(state: MembershipState, key: MembershipKey) -> Self {
        let hosts = state.members().iter().map(|member| json!(member.host).to_string());
        Self { members: hosts.collect::<Vec<_>>().join(","), state, key }
    }

    /// The line of `worker`'s directive: what comes before the shared part, that part, and the rest.
    /// The shared part is borrowed, because a copy for each connection would take n² bytes.
    pub(crate) fn line(&self, worker: &WorkerId) -> serde_json::Result<(String, &str, String)> {
        let directive = serde_json::to_value(self.state.directive_after(Vec::new(), worker, &self.key))?;
        let Some((head, own_hosts)) = open_up_to_hosts(&directive) else {
            return Ok((format!("{directive}\n"), "", String::new()));
        };
        let mut tail = String::new();
        for host in own_hosts {
            if !(self.members.is_empty() && tail.is_empty()) {
                tail.push(',');
            }
            tail += &host.to_string();
        }
        Ok((head, &self.members, format!("{tail}]{}\n", "}".repeat(PATH_TO_HOSTS.len()))))
    }
}

/// Encodes `directive` with its hosts last, as far as the bracket that opens them. Returns that text
/// and the hosts, or `None` for an order that has no hosts.
fn open_up_to_hosts(directive: &Value) -> Option<(String, &[Value])> {
    let mut text = String::new();
    let mut value = directive;
    for last in PATH_TO_HOSTS {
        text.push('{');
        for (key, field) in value.as_object()?.iter().filter(|(key, _)| *key != last) {
            text += &format!("{}:{field},", json!(key));
        }
        text += &format!("{}:", json!(last));
        value = value.get(last)?;
    }
    Some((text + "[", value.as_array()?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use roundel_membership::machine::Member;
    use roundel_membership::{Directive, Host};

    #[test]
    fn the_parts_make_the_directive_of_a_member_a_joiner_and_anyone_else() {
        let member = |n: u8| Member {
            worker: WorkerId(n.to_string()),
            host: Host { address: [192, 0, 2, n].into(), ports: vec![1, 2] },
            incarnation: 0,
            finished: false,
        };
        for size in 0..3 {
            let members: Vec<_> = (0..size).map(member).collect();
            let elasticity = json!({"Entered": {"joiners": [member(3)]}});
            let state = json!({"stage": "Running", "members": members, "elasticity": elasticity});
            let announcement =
                Announcement::new(serde_json::from_value(state).unwrap(), MembershipKey(vec![7]));
            for worker in (0..5).map(|n| member(n).worker) {
                let (head, shared, tail) = announcement.line(&worker).unwrap();
                let sent: Directive = serde_json::from_str(&(head + shared + &tail)).unwrap();
                assert_eq!(sent, announcement.state.directive(&worker, &announcement.key));
            }
        }
    }
}
