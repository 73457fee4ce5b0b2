//! What a launcher's command line starts: the program, its environment and its number of processes.

use std::collections::BTreeSet;

use super::{expansion, shell};

/// All text in it is [expanded](expansion).
#[derive(Default)]
pub struct Launch {
    /// What one rank runs.
    pub command: Vec<String>,
    pub variables: Vec<(String, String)>,
    /// The launcher's own variables that reach the ranks. A `*` at the end matches any rest.
    pub forwarded: Vec<String>,
    pub forwards_all: bool,
    pub folder: Option<String>,
    pub processes: Option<u32>,
    pub per_host: Option<u32>,
    /// How many hosts the command names, and the slots of each.
    pub hosts: Option<(u32, u32)>,
    /// A flag that places ranks by a file or by the hardware.
    pub unread_layout: Option<String>,
    /// Whether ranks go to each host in turn, rather than fill one after the other.
    pub spreads: bool,
    pub spares_launcher: bool,
    pub is_on_launcher_alone: bool,
    pub min_processes: Option<u32>,
    pub max_processes: Option<u32>,
    pub discovers_hosts: bool,
    /// Whether the script reads further commands from a file.
    pub sources_files: bool,
    /// `NAME=VALUE` in a shell's words, for the variables that only a shell can set.
    pub(super) shell_assignments: Vec<String>,
    /// It passes on all variables but the list of its own GPUs.
    pub(super) is_horovodrun: bool,
    /// Where in `command` the launcher's script is, if its shell stays.
    pub(super) script_position: Option<usize>,
}

impl Launch {
    pub fn forwards(&self, name: &str) -> bool {
        let matches = |pattern: &String| match pattern.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix),
            None => pattern == name,
        };
        let is_withheld = self.is_horovodrun && name.ends_with("CUDA_VISIBLE_DEVICES");
        (self.forwards_all && !is_withheld) || self.forwarded.iter().any(matches)
    }

    /// The launcher's variables that Kubernetes or the shell must still look up.
    pub fn used_variables(&self) -> BTreeSet<&str> {
        let texts = self.command.iter().chain(self.variables.iter().map(|(_, value)| value));
        let in_script = self.script_position.into_iter().flat_map(|at| shell::variables(&self.command[at]));
        texts.flat_map(|text| expansion::references(text)).chain(in_script).collect()
    }
}
