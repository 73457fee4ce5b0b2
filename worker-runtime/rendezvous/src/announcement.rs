//! What a job's agents are told. Each of n agents is sent all n addresses, so those are encoded once.

use roundel_membership::machine::MembershipState;
use roundel_membership::{MembershipKey, WorkerId};

const HOSTS: &str = r#""hosts":["#;

pub(crate) struct Announcement {
    pub(crate) ledger: MembershipState,
    key: MembershipKey,
    /// The members' hosts, as the items of a JSON list.
    members: String,
}

impl Announcement {
    pub(crate) fn new(ledger: MembershipState, key: MembershipKey) -> Self {
        let hosts = ledger.members.iter().map(|member| serde_json::json!(member.host).to_string());
        Self { members: hosts.collect::<Vec<_>>().join(","), ledger, key }
    }

    /// The line of `worker`'s directive: what comes before the shared part, that part, and the rest.
    pub(crate) fn line(&self, worker: &WorkerId) -> serde_json::Result<(String, &str, String)> {
        let mut head =
            serde_json::to_string(&self.ledger.directive_after(Vec::new(), worker, &self.key))? + "\n";
        let Some(start) = head.find(HOSTS) else { return Ok((head, "", String::new())) };
        let mut tail = head.split_off(start + HOSTS.len());
        if !(tail.starts_with(']') || self.members.is_empty()) {
            tail.insert(0, ',');
        }
        Ok((head, &self.members, tail))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use roundel_membership::machine::{Member, Stage};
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
            let mut ledger = MembershipState {
                stage: Stage::Running,
                members: (0..size).map(member).collect(),
                ..MembershipState::default()
            };
            ledger.elastic.joiners.push(member(3));
            let announcement = Announcement::new(ledger, MembershipKey(vec![7]));
            for worker in (0..5).map(|n| member(n).worker) {
                let (head, shared, tail) = announcement.line(&worker).unwrap();
                let sent: Directive = serde_json::from_str(&(head + shared + &tail)).unwrap();
                assert_eq!(sent, announcement.ledger.directive(&worker, &announcement.key));
            }
        }
    }
}
