//! Which hosts a job may use: those of `-H`, or those that a discovery script prints.

use std::ffi::OsStr;
use std::net::IpAddr;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::AsyncReadExt;

use super::MOST_PROCESSES;

const SCRIPT_WITHIN: Duration = Duration::from_secs(60);
const LONGEST_OUTPUT: u64 = 1 << 20;

/// A host and its slots. Two names for this machine are two hosts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Offer {
    pub(super) host: String,
    pub(super) slots: u16,
}

/// Reads `host:slots` or `host` from each entry. Repeats collapse, and `#` begins a comment.
pub(super) fn parse<'a>(
    entries: impl Iterator<Item = &'a str>,
    default_slots: u16,
) -> Result<Vec<Offer>, String> {
    let mut offers: Vec<Offer> = Vec::new();
    for entry in entries {
        let entry = entry.trim_start_matches('\u{feff}').split('#').next().unwrap_or_default().trim();
        let (host, slots) = match entry.split_once(':') {
            None if entry.is_empty() => continue,
            None => (entry, Some(default_slots)),
            Some((host, slots)) => {
                (host.trim(), slots.trim().parse().ok().filter(|slots| *slots <= MOST_PROCESSES))
            }
        };
        let is_name =
            !host.is_empty() && host.chars().all(|each| each.is_alphanumeric() || "._-".contains(each));
        let slots = slots
            .filter(|_| is_name)
            .ok_or_else(|| format!("{entry:?} is not host:slots, with up to {MOST_PROCESSES} slots"))?;
        let offer = Offer { host: host.to_lowercase(), slots };
        if !is_this_machine(&offer.host) {
            return Err(format!("{host} is not this machine, and this release starts no process on another"));
        }
        match offers.iter().find(|known| known.host == offer.host) {
            None => offers.push(offer),
            Some(known) if known.slots == slots => {}
            Some(known) => return Err(format!("{host} is given both {} and {slots} slots", known.slots)),
        }
    }
    Ok(offers)
}

fn is_this_machine(host: &str) -> bool {
    host == "localhost"
        || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
        || host.eq_ignore_ascii_case(&rustix::system::uname().nodename().to_string_lossy())
}

pub(super) async fn discover(script: &OsStr, default_slots: u16) -> Result<Vec<Offer>, String> {
    let output = tokio::time::timeout(SCRIPT_WITHIN, output_of(script)).await;
    let output = output.map_err(|_| format!("it did not end within {} s", SCRIPT_WITHIN.as_secs()));
    output
        .and_then(|output| {
            parse(output.map_err(|error| error.to_string())?.split(['\n', '\r']), default_slots)
        })
        .map_err(|problem| format!("the host discovery script failed: {problem}"))
}

async fn output_of(script: &OsStr) -> std::io::Result<String> {
    let mut command = tokio::process::Command::new("sh");
    let mut child = command
        .arg("-c")
        .arg(script)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    let mut output = String::new();
    if let Some(stdout) = child.stdout.take()
        && stdout.take(LONGEST_OUTPUT).read_to_string(&mut output).await? as u64 == LONGEST_OUTPUT
    {
        return Err(std::io::Error::other("it printed 1 MiB or more"));
    }
    let status = child.wait().await?;
    if status.success() { Ok(output) } else { Err(std::io::Error::other(format!("it ended with {status}"))) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_reads_the_same_however_it_was_saved() {
        let offers =
            [("localhost", 2), ("127.0.0.1", 4)].map(|(host, slots)| Offer { host: host.into(), slots });
        for text in
            ["localhost:2\n127.0.0.1", "\u{feff}LocalHost : 2\r\n\r\n\t127.0.0.1:4 # spot\r\nlocalhost:2\n"]
        {
            assert_eq!(parse(text.lines(), 4).unwrap(), offers);
        }
    }

    #[test]
    fn a_bad_entry_is_named() {
        for (text, words) in [
            ("localhost:two", "\"localhost:two\" is not host:slots"),
            ("localhost slots=2", "is not host:slots"),
            ("localhost:257", "up to 256"),
            ("localhost:1\nlocalhost:2", "both 1 and 2"),
            ("gpu7.invalid:1", "gpu7.invalid is not this machine"),
        ] {
            assert!(parse(text.lines(), 1).unwrap_err().contains(words), "{text}");
        }
    }
}
