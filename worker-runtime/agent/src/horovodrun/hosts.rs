//! Reads lists of hosts: that of `-H`, a host file, and what a discovery script prints.

use std::collections::HashMap;

pub(super) const MAX_SLOTS: u16 = 256;
/// A job has no more processes than this, so it can use no more hosts.
const MAX_HOSTS: usize = u16::MAX as usize;
/// A wrong file may be one long line, which a message should not repeat.
const MAX_QUOTED_CHARACTERS: usize = 100;

/// A host and its slots. Two names for one machine are two hosts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct HostEntry {
    pub(super) host: String,
    pub(super) slots: u16,
}

/// Reads `host`, `host:slots` or `host slots=N`, where `#` begins a comment.
fn parse_entry(text: &str, default_slots: u16) -> Result<Option<HostEntry>, String> {
    let text = text.trim_start_matches('\u{feff}').split('#').next().unwrap_or_default().trim();
    let spaced = text.replace(':', " : ").replace('=', " = ").to_ascii_lowercase();
    let words: Vec<_> = spaced.split_whitespace().collect();
    let slots = match words[..] {
        [] => return Ok(None),
        [_] => Some(default_slots),
        [_, ":", slots]
        | [_, "slots", "=", slots]
        | [_, "slots", "=", slots, "max_slots" | "max-slots", "=", _] => {
            slots.parse().ok().filter(|slots| *slots <= MAX_SLOTS)
        }
        _ => None,
    };
    // ssh may match the name against its settings, so the case is kept.
    let host = text[..words[0].len()].to_owned();
    let is_name =
        !host.starts_with('-') && host.chars().all(|each| each.is_alphanumeric() || "._-@".contains(each));
    let slots = slots.filter(|_| is_name).ok_or_else(|| {
        let start: String = text.chars().take(MAX_QUOTED_CHARACTERS).collect();
        format!("{start:?} is not host:slots or host slots=N, with up to {MAX_SLOTS} slots")
    })?;
    Ok(Some(HostEntry { host, slots }))
}

/// Hosts in the order in which they first appear.
#[derive(Default)]
struct HostList {
    entries: Vec<HostEntry>,
    /// Each host's index in `entries`, by its name in lower case.
    positions: HashMap<String, usize>,
}

impl HostList {
    /// Adds a new host, or else returns the slots that it has so far.
    fn add(&mut self, new: &HostEntry) -> Result<Option<&mut u16>, String> {
        let position = *self.positions.entry(new.host.to_ascii_lowercase()).or_insert(self.entries.len());
        if position < self.entries.len() {
            return Ok(Some(&mut self.entries[position].slots));
        }
        if position == MAX_HOSTS {
            return Err(format!("{} is over the limit of {MAX_HOSTS} hosts", new.host));
        }
        self.entries.push(new.clone());
        Ok(None)
    }
}

/// Reads the items of `-H`, or a discovery script's lines. A host that is repeated counts once.
pub(super) fn parse_list<'a>(
    items: impl Iterator<Item = &'a str>,
    default_slots: u16,
) -> Result<Vec<HostEntry>, String> {
    let mut list = HostList::default();
    for item in items {
        if let Some(new) = parse_entry(item, default_slots)?
            && let Some(known) = list.add(&new)?
            && *known != new.slots
        {
            return Err(format!("{} is given both {known} and {} slots", new.host, new.slots));
        }
    }
    Ok(list.entries)
}

/// Reads a host file. The slots of a repeated host add up, because batch schedulers write a line for each slot.
pub(super) fn parse_file(text: &str, default_slots: u16) -> Result<Vec<HostEntry>, String> {
    let mut list = HostList::default();
    for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r'])) {
        let locate = |problem| format!("line {number}: {problem}");
        if let Some(new) = parse_entry(line, default_slots).map_err(locate)?
            && let Some(known) = list.add(&new).map_err(locate)?
        {
            *known += new.slots;
            if *known > MAX_SLOTS {
                return Err(locate(format!("{} has more than {MAX_SLOTS} slots", new.host)));
            }
        }
    }
    Ok(list.entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expected() -> [HostEntry; 2] {
        [("Gpu1", 2), ("127.0.0.1", 4)].map(|(host, slots)| HostEntry { host: host.into(), slots })
    }

    #[test]
    fn a_list_reads_the_same_however_it_was_saved() {
        for text in ["Gpu1:2\n127.0.0.1", "\u{feff}Gpu1 : 2\r\n\r\n\t127.0.0.1:4 # spot\r\ngpu1:2\n"] {
            assert_eq!(parse_list(text.lines(), 4).unwrap(), expected());
        }
    }

    #[test]
    fn a_file_may_be_in_the_form_of_either_mpi_or_of_a_scheduler() {
        for text in [
            "Gpu1 slots=2\n127.0.0.1 slots=4",
            "# rack 1\rGpu1\tSlots = 2 max_slots=8\r\r127.0.0.1:4\r",
            "Gpu1\nGpu1\n127.0.0.1:3\n127.0.0.1\n",
        ] {
            assert_eq!(parse_file(text, 1).unwrap(), expected());
        }
    }

    #[test]
    fn the_number_of_hosts_and_the_length_of_a_message_are_limited() {
        let longest: String = (0..MAX_HOSTS).map(|number| format!("h{number}\n")).collect();
        assert_eq!(parse_file(&longest, 1).unwrap().len(), 65_535);
        assert_eq!(
            parse_file(&(longest + "x"), 1).unwrap_err(),
            "line 65536: x is over the limit of 65535 hosts"
        );
        assert!(parse_file(&"/".repeat(10_000), 1).unwrap_err().len() < 200);
    }

    #[test]
    fn a_bad_entry_is_named() {
        for (text, words) in [
            ("localhost:two", "\"localhost:two\" is not host:slots"),
            ("localhost:257", "up to 256"),
            ("localhost:1\nlocalhost:2", "both 1 and 2"),
            ("-oProxyCommand:1", "is not host:slots"),
            ("a;b:1", "is not host:slots"),
            (":", "is not host:slots"),
        ] {
            assert!(parse_list(text.lines(), 1).unwrap_err().contains(words), "{text}");
        }
        assert!(parse_file("a\r\n\r\nb slot=2", 1).unwrap_err().starts_with("line 3: \"b slot=2\""));
    }
}
