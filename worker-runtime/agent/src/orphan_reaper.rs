//! A small process that outlives the agent, however that ends, and kills what the agent had started.
//! The kernel can do that for a child, but not for a child's children, such as data loaders.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::Pid;

/// Reads lines of process groups, and kills those of the last line once its input is closed.
const SCRIPT: &str =
    r#"trap '' HUP INT TERM; groups=; while read -r line; do groups=$line; done; kill -s KILL -- $groups"#;

pub(crate) struct OrphanReaper {
    shell: Child,
    last_line: String,
}

impl OrphanReaper {
    pub(crate) fn start() -> io::Result<Self> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", SCRIPT, "roundel-reaper"]).env_clear().process_group(0);
        let shell = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let shell = shell.map_err(|error| io::Error::other(format!("cannot start /bin/sh: {error}")))?;
        Ok(Self { shell, last_line: String::new() })
    }

    /// Names the process groups that run now. Call it when one ends too, since its id may be reused.
    pub(crate) fn watch(&mut self, groups: impl Iterator<Item = Pid>) {
        let line: String = groups.map(|group| format!("-{} ", group.as_raw_pid())).collect();
        if let Some(input) = &mut self.shell.stdin
            && line != self.last_line
        {
            let _ = input.write_all(format!("{line}\n").as_bytes());
            self.last_line = line;
        }
    }
}

impl Drop for OrphanReaper {
    fn drop(&mut self) {
        // `wait` closes the shell's input first, which makes it kill the groups and exit.
        let _ = self.shell.wait();
    }
}
