//! Which rank printed a line. The agent announces a rank, and tags lines with it, only as it was when
//! the process started. When an elastic job moves a rank later, only the status tells.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::jiff::Timestamp;
use roundel_api::HorovodJobStatus;

use super::source::LogLine;
use crate::members;

/// For each pod, the rank of its first slot from each moment on.
#[derive(Default)]
pub struct RankMap(HashMap<String, BTreeMap<Timestamp, u32>>);

impl RankMap {
    pub fn observe(&mut self, status: &HorovodJobStatus) {
        let changed = status.membership.as_ref().and_then(|membership| membership.change_time.as_ref());
        let since = changed.map_or(Timestamp::MIN, |time| time.0);
        for member in members::of(status).iter() {
            self.0.entry(member.pod.clone()).or_default().insert(since, member.first_rank);
        }
    }

    pub fn knows(&self, pod: &str) -> bool {
        self.0.contains_key(pod)
    }

    pub fn has_held(&self, pod: &str, slots: u32, rank: u32) -> bool {
        self.0.get(pod).is_some_and(|history| history.values().any(|first| *first == rank - rank % slots))
    }

    /// The line's rank, and its text without the agent's tag. Lines about the pod go to its first slot.
    pub fn attribute<'a>(&mut self, pod: &str, slots: u32, line: &'a LogLine) -> (Option<u32>, &'a str) {
        if let Some(rank) = announced(&line.text) {
            self.0.entry(pod.into()).or_default().insert(line.time, rank - rank % slots);
            return (Some(rank), &line.text);
        }
        let first = self.0.get(pod).and_then(|history| {
            let (_, first) = history.range(..=line.time).next_back().or(history.first_key_value())?;
            Some(*first)
        });
        match tagged(&line.text).filter(|_| slots > 1) {
            Some((tag, text)) => (Some(first.map_or(tag, |first| first.saturating_add(tag % slots))), text),
            None => (first, &line.text),
        }
    }
}

fn announced(text: &str) -> Option<u32> {
    let (rank, rest) = text.strip_prefix("roundel: starting rank ")?.split_once(" of ")?;
    rank.parse().ok().filter(|_| rest.contains(", attempt "))
}

fn tagged(text: &str) -> Option<(u32, &str)> {
    if let Some(rest) = text.strip_prefix("roundel: rank ") {
        return Some((rest.split_once(' ')?.0.parse().ok()?, text));
    }
    let (rank, rest) = text.strip_prefix('[')?.split_once(']')?;
    Some((rank.parse().ok()?, rest.strip_prefix("<stdout>:").or(rest.strip_prefix("<stderr>:"))?))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// An elastic job whose members last changed at second 10.
    fn rank_map(pods: &[&str], slots: usize) -> RankMap {
        let member = |(index, pod)| json!({"pod": pod, "address": "192.0.2.1", "port": 1, "firstRank": index * slots, "slots": slots});
        let membership = json!({"number": 2, "ranks": pods.len() * slots, "changeTime": "1970-01-01T00:00:10.000000Z",
            "members": pods.iter().enumerate().map(member).collect::<Vec<_>>()});
        let mut rank_map = RankMap::default();
        rank_map.observe(&serde_json::from_value(json!({"membership": membership})).unwrap());
        rank_map
    }

    fn said(rank_map: &mut RankMap, pod: &str, slots: u32, second: i64, text: &str) -> String {
        let line = LogLine { time: Timestamp::from_second(second).unwrap(), text: text.into() };
        let (rank, text) = rank_map.attribute(pod, slots, &line);
        format!("{rank:?} {text}")
    }

    #[test]
    fn a_line_has_the_rank_that_its_process_held_at_the_time() {
        let mut rank_map = rank_map(&["b", "c"], 2);
        let mut said = |second, text| said(&mut rank_map, "b", 2, second, text);
        said(1, "roundel: starting rank 3 of 4, attempt 1");
        assert_eq!(said(2, "[3]<stdout>:before"), "Some(3) before");
        assert_eq!(said(11, "[3]<stderr>:[9]<stdout>:moved"), "Some(1) [9]<stdout>:moved");
        assert_eq!(said(12, "roundel: rank 1 has been frozen"), "Some(1) roundel: rank 1 has been frozen");
        said(20, "roundel: starting rank 4 of 6, attempt 2");
        assert_eq!(said(21, "[5]<stdout>:restarted"), "Some(5) restarted");
    }

    #[test]
    fn a_lone_process_cannot_be_mistaken_for_a_tag() {
        let mut rank_map = rank_map(&["a", "b"], 1);
        assert_eq!(said(&mut rank_map, "b", 1, 11, "[7]<stdout>:x"), "Some(1) [7]<stdout>:x");
    }

    #[test]
    fn a_pod_that_is_no_member_has_only_the_ranks_that_its_log_shows() {
        let mut rank_map = rank_map(&["a"], 2);
        assert_eq!(said(&mut rank_map, "old", 2, 1, "roundel: connected"), "None roundel: connected");
        assert_eq!(said(&mut rank_map, "old", 2, 2, "[3]<stdout>:x"), "Some(3) x");
        assert!(rank_map.has_held("a", 2, 1) && !rank_map.has_held("a", 2, 2));
    }
}
