//! Reads a launcher's flags into a [`Launch`].

use std::collections::BTreeMap;

use super::expansion::{self, DEFERRED};
use super::flags::{Launcher, Meaning, USE_FLAGS, USE_LOGS};
use super::launch::Launch;
use super::report::Report;
use super::shell::{self, Word};
use crate::error::{Result, refuse};

/// The list of all workers, which the MPI operator writes.
const OPERATORS_HOST_FILE: &str = "/etc/mpi/hostfile";
/// Open MPI's parameters that export variables, place ranks or name a file of further parameters.
const DECISIVE_PARAMETERS: [&str; 5] =
    ["mca_base_env_list", "mca_base_envar_file", "mca_base_param_file", "mapping_policy", "rmaps_ppr"];

enum Outcome {
    Carried,
    Dropped,
    /// Its value decides the job's form, and only a running pod knows it.
    Unknown,
    Invalid(&'static str),
    /// With what to do.
    Unsupported(&'static str),
}

pub fn is_decisive(parameter: &str) -> bool {
    DECISIVE_PARAMETERS.iter().any(|part| parameter.contains(part))
}

impl Launch {
    /// `words` follow the launcher's `name`. Returns how many of them are flags and their values.
    pub(super) fn read_flags(
        &mut self,
        launcher: Launcher,
        name: &str,
        words: &[Word],
        report: &mut Report,
    ) -> Result<usize> {
        let (mut at, mut dropped) = (0, Vec::new());
        while let Some(word) = words.get(at).filter(|word| word.text.starts_with('-')) {
            at += 1;
            if word.text == "--" {
                break;
            }
            let (flag, inline) = split_flag(word);
            let Some(meaning) = launcher.meaning(flag) else {
                let flag = expansion::show(flag);
                refuse!("{name}'s flag {flag} is unknown, and may change how the job runs. Remove it.");
            };
            let next = inline.as_ref().or(words.get(at)).map_or("", |word| &word.text);
            let count = meaning.values(next).saturating_sub(inline.iter().len());
            let Some(following) = words.get(at..at + count) else {
                refuse!("{name}'s flag {flag} lacks a value")
            };
            let values: Vec<_> = inline.into_iter().chain(following.iter().cloned()).collect();
            let whole = shell::line(&words[at - 1..at + count]);
            at += count;
            match self.apply(meaning, &values, &whole, report)? {
                Outcome::Carried => {}
                Outcome::Dropped => dropped.push(whole),
                Outcome::Unknown => report.obstacle(unknown(&format!("{name}'s {whole}"), &values)),
                Outcome::Invalid(expected) => report.obstacle(format!("{name}'s {whole} needs {expected}.")),
                Outcome::Unsupported(advice) => {
                    report.obstacle(format!("{name}'s {whole} has no counterpart in a HorovodJob. {advice}"));
                }
            }
        }
        if !dropped.is_empty() {
            report.note(format!("Dropped from {name}: {}", dropped.join(", ")));
        }
        Ok(at)
    }

    fn apply(
        &mut self,
        meaning: Meaning,
        values: &[Word],
        whole: &str,
        report: &mut Report,
    ) -> Result<Outcome> {
        let first = values.first().cloned().unwrap_or_default();
        let value = first.text.as_str();
        match meaning {
            // These need not know their values.
            Meaning::Harmless(_) => return Ok(Outcome::Dropped),
            Meaning::Unsupported(_, advice) => return Ok(Outcome::Unsupported(advice)),
            Meaning::Discovery => self.discovers_hosts = true,
            Meaning::Export | Meaning::Set => return Ok(self.export(values)),
            Meaning::Variable(name) => return Ok(self.export(&[Word::literal(name), first])),
            Meaning::HostFile if value == OPERATORS_HOST_FILE => return Ok(Outcome::Dropped),
            Meaning::Hosts if first.is_known() => return Ok(self.read_hosts(value, whole)),
            Meaning::Hosts | Meaning::HostFile | Meaning::PerSocket => {
                self.unread_layout = Some(whole.into());
                return Ok(Outcome::Dropped);
            }

            _ if !first.is_known() => return Ok(Outcome::Unknown),
            Meaning::Processes => return Ok(count(&mut self.processes, value)),
            Meaning::PerHost => return Ok(count(&mut self.per_host, value)),
            Meaning::MinProcesses => return Ok(count(&mut self.min_processes, value)),
            Meaning::MaxProcesses => return Ok(count(&mut self.max_processes, value)),
            Meaning::OnePerHost => self.per_host = Some(1),
            Meaning::Spread => self.spreads = true,
            Meaning::MapBy => return Ok(self.read_mapping(value, whole)),
            Meaning::NotOnLauncher => self.spares_launcher = true,
            Meaning::ExportList => self.forwarded.extend(value.split(',').map(String::from)),
            Meaning::ExportAll(all) => self.forwards_all = all,
            Meaning::Folder => self.folder = Some(value.into()),
            Meaning::Switch(name, on) => self.variables.push((name.into(), u8::from(on).to_string())),
            Meaning::FusionMegabytes => {
                let Some(megabytes) =
                    value.parse().ok().filter(|size: &f64| size.is_finite() && *size >= 0.0)
                else {
                    return Ok(Outcome::Invalid("a number that is not negative"));
                };
                let bytes = (megabytes * f64::from(1 << 20)).round() as u64;
                self.variables.push(("HOROVOD_FUSION_THRESHOLD".into(), bytes.to_string()));
            }
            Meaning::Parameter if is_decisive(value) => return Ok(Outcome::Unsupported(USE_FLAGS)),
            Meaning::Output if value.contains('=') => return Ok(Outcome::Unsupported(USE_LOGS)),
            Meaning::Parameter | Meaning::Output => return Ok(Outcome::Dropped),
            Meaning::MpiArguments => {
                let words = shell::commands(value)?.concat();
                if self.read_flags(Launcher::Mpirun, "--mpi-args", &words, report)? < words.len() {
                    return Ok(Outcome::Invalid("nothing but flags of mpirun"));
                }
            }
        }
        Ok(Outcome::Carried)
    }

    /// `values` are `NAME`, `NAME=VALUE`, or `NAME` and `VALUE`.
    fn export(&mut self, values: &[Word]) -> Outcome {
        let joined = |part: fn(&Word) -> &str| values.iter().map(part).collect::<Vec<_>>().join("=");
        let text = joined(|word| &word.text);
        let (name, value) = text.split_once('=').map_or((&*text, None), |(name, value)| (name, Some(value)));
        match value {
            _ if name.contains(['$', '`', DEFERRED]) => return Outcome::Unknown,
            None => self.forwarded.push(name.into()),
            Some(value) if value == expansion::reference(name) => self.forwarded.push(name.into()),
            Some(_) if values.iter().any(|word| word.expands) => {
                self.shell_assignments.push(joined(|word| &word.raw));
            }
            Some(value) => self.variables.push((name.into(), value.into())),
        }
        Outcome::Carried
    }

    /// `host:slots,host:slots`, where the slots of a host that is named again add up.
    fn read_hosts(&mut self, list: &str, whole: &str) -> Outcome {
        let entries = list.split(',').map(|entry| entry.split_once(':').unwrap_or((entry, "")));
        self.is_on_launcher_alone =
            entries.clone().all(|(host, _)| ["localhost", "127.0.0.1"].contains(&host));
        let mut hosts = BTreeMap::<_, u32>::new();
        for (host, slots) in entries {
            let Ok(slots) = slots.parse() else {
                self.unread_layout = Some(whole.into());
                return Outcome::Dropped;
            };
            hosts.entry(host).and_modify(|sum| *sum = sum.saturating_add(slots)).or_insert(slots);
        }
        let slots = hosts.values().copied().max().unwrap_or_default();
        if hosts.values().any(|each| *each != slots) {
            return Outcome::Unsupported("Give every host equally many slots.");
        }
        self.hosts = Some((hosts.len() as u32, slots));
        Outcome::Carried
    }

    /// What follows the unit, such as `PE=4`, only binds ranks to cores.
    fn read_mapping(&mut self, policy: &str, whole: &str) -> Outcome {
        let policy = policy.to_ascii_lowercase();
        self.spares_launcher |= policy.contains("nolocal");
        match policy.split(':').collect::<Vec<_>>()[..] {
            ["ppr", processes, "node", ref binding @ ..] => match count(&mut self.per_host, processes) {
                Outcome::Carried if !binding.is_empty() => {}
                outcome => return outcome,
            },
            ["ppr", ..] => self.unread_layout = Some(whole.into()),
            ["node", ..] => self.spreads = true,
            ["seq" | "rankfile", ..] => return Outcome::Unsupported("Map by slot or by node."),
            _ => {}
        }
        Outcome::Dropped
    }
}

/// Takes `--flag=value` apart.
fn split_flag(word: &Word) -> (&str, Option<Word>) {
    let Some((flag, text)) = word.text.split_once('=') else { return (&word.text, None) };
    // A quote may open before the flag, and must then open before the value.
    let raw = word.raw.replacen(&format!("{flag}="), "", 1);
    (flag, Some(Word { raw, text: text.into(), ..word.clone() }))
}

fn count(field: &mut Option<u32>, text: &str) -> Outcome {
    *field = text.parse().ok().filter(|count| *count > 0);
    if field.is_some() { Outcome::Carried } else { Outcome::Invalid("a whole number above 0") }
}

/// Says whose value `subject` waits for.
pub fn unknown(subject: &str, words: &[Word]) -> String {
    match words.iter().flat_map(|word| expansion::references(&word.text)).next() {
        Some(name) => format!(
            "{subject} depends on {name}, whose value only a running pod gets, as from valueFrom or envFrom. \
             Write the value out."
        ),
        None => format!(
            "{subject} depends on what a shell works out. Write the value out, or as $(NAME) for a variable \
             that has a value in env."
        ),
    }
}
