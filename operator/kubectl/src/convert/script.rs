//! Judges the shell commands around a launch. The launcher ran its own once, and now every rank would.
//! The workers' own no longer run at all.

use super::environment::Environment;
use super::expansion::DEFERRED;
use super::report::Report;
use super::shell::{self, Word, assignment, base_name};
use crate::error::Result;

const SHELLS: [&str; 5] = ["sh", "bash", "dash", "ash", "zsh"];
/// Words after which a shell still expects a program.
const PREFIXES: [&str; 11] = ["exec", "env", "time", "nohup", "if", "then", "else", "do", "until", "!", "{"];
/// Programs that only start the one that follows them.
const WRAPPERS: [&str; 4] = ["env", "tini", "dumb-init", "--"];
/// Commands that set up the shell that runs them.
const SETTING_UP: &str = "cd pushd popd export unset set ulimit umask source . eval";
/// Commands that only print, test or wait.
const WITHOUT_EFFECT: &str =
    "echo printf printenv pwd which ls cat date hostname nvidia-smi sleep true : exit test [ [[ fi }";
/// Commands whose output is the same in every worker.
const REPEATABLE: &str = "pwd which dirname basename realpath readlink conda";
/// The shell's variables that differ between processes.
const VARYING: [&str; 2] = ["HOSTNAME", "RANDOM"];
/// Commands that keep a worker's pod alive.
const IDLING: &str = "sleep tail wait trap while done";
/// Where the MPI operator puts its list of hosts and its scripts.
const OPERATORS_FOLDER: &str = "/etc/mpi";

fn is_among(list: &str, word: &str) -> bool {
    list.split(' ').any(|each| each == word)
}

/// Where the script of `bash -c SCRIPT` or the like is.
pub fn position(argv: &[String]) -> Option<usize> {
    let shell = argv.iter().position(|word| is_shell(word))?;
    let flag = (shell..argv.len()).find(|at| is_option(&argv[*at], "ceilouvx") && argv[*at].contains('c'))?;
    (flag..argv.len()).find(|at| !argv[*at].starts_with('-') && argv[*at] != "pipefail")
}

pub fn is_shell(word: &str) -> bool {
    SHELLS.contains(&base_name(word))
}

pub fn is_wrapper(word: &str) -> bool {
    WRAPPERS.contains(&base_name(word))
}

/// Whether `word` is a dash and some of these letters.
pub fn is_option(word: &str, letters: &str) -> bool {
    word.strip_prefix('-').is_some_and(|rest| rest.chars().all(|letter| letters.contains(letter)))
}

/// What comes before a command's program, and the rest.
pub fn split_at_program(words: &[Word]) -> (&[Word], &[Word]) {
    let is_prefix = |word: &&Word| PREFIXES.contains(&word.text.as_str()) || assignment(&word.text).is_some();
    words.split_at(words.iter().take_while(is_prefix).count())
}

/// The program of a command, or nothing if it only assigns.
pub fn program(words: &[Word]) -> &str {
    split_at_program(words).1.first().map_or("", |word| base_name(&word.text))
}

/// Whether `text` names `path` or something in it.
pub fn mentions_path(text: &str, path: &str) -> bool {
    let is_in_name = |each: char| each.is_alphanumeric() || "._-".contains(each);
    !path.is_empty()
        && text.match_indices(path).any(|(at, _)| {
            !text[..at].ends_with(is_in_name) && !text[at + path.len()..].starts_with(is_in_name)
        })
}

/// A command beside the launch must leave nothing behind but the state of its shell.
pub fn check_repeatable(words: &[Word], environment: &Environment, report: &mut Report) {
    let texts: Vec<_> = split_at_program(words).1.iter().map(|word| word.text.as_str()).collect();
    let name = program(words);
    let is_repeatable = match texts[..] {
        [] | ["mkdir", "-p", ..] | ["conda", "activate", ..] | ["module", "load", ..] => true,
        ["eval", ..] => texts[1..].iter().all(|text| text.contains("(conda ")),
        _ => is_among(SETTING_UP, name) || is_among(WITHOUT_EFFECT, name),
    };
    if !is_repeatable {
        report.obstacle(format!(
            "The launcher runs `{}` once, and a HorovodJob would run it in every rank. Remove it, and do its \
             work in the image, in an init container of the workers, or in rank 0 of the program.",
            shell::line(words)
        ));
        return;
    }
    check_files(words, report);
    if !is_among(WITHOUT_EFFECT, name) {
        check_values(words, environment, report);
    }
}

/// No rank may read the operator's files, or write over another's output.
pub fn check_files(words: &[Word], report: &mut Report) {
    for (at, word) in words.iter().enumerate() {
        if mentions_path(&word.text, OPERATORS_FOLDER) {
            report.obstacle(format!(
                "The command uses {}, and workers have no {OPERATORS_FOLDER}. Remove it.",
                word.raw
            ));
        }
        let target = match word.text.rsplit_once('>').filter(|_| word.redirects) {
            Some((_, "")) => words.get(at + 1).map_or("", |next| &next.text),
            Some((_, target)) => target,
            None => continue,
        };
        if !target.starts_with('&') && !target.starts_with("/dev/") {
            report.obstacle(format!(
                "The launcher's script writes to {target}, and now every rank would. Remove that, and read the \
                 ranks' output with `kubectl horovod logs`."
            ));
        }
    }
}

/// The launcher's shell worked a value such as `$(date)` out once, and all ranks got the same.
pub fn check_values(words: &[Word], environment: &Environment, report: &mut Report) {
    for word in words.iter().filter(|word| word.expands) {
        let substituted = word.raw.split("$(").skip(1).chain(word.raw.split('`').skip(1).step_by(2));
        // With envFrom, `$(date)` might be a variable, but far more likely is the command.
        let ambiguous =
            word.raw.split(DEFERRED).skip(1).filter_map(|rest| rest.strip_prefix('(')).filter(|rest| {
                let name = rest.split(')').next().unwrap_or_default();
                name.contains(char::is_lowercase) && !environment.declares(name)
            });
        // Arithmetic opens with a second bracket, and so has no program.
        let mut programs = substituted.chain(ambiguous).filter_map(|rest| rest.split([' ', '(', ')']).next());
        if programs.any(|program| !program.is_empty() && !is_among(REPEATABLE, program))
            || shell::variables(&word.raw).any(|name| VARYING.contains(&name))
            || word.raw.contains("$$")
        {
            report.obstacle(format!(
                "The launcher's shell works {} out once, and each rank's shell could get another value. \
                 Write the value out.",
                word.raw
            ));
        }
    }
}

/// The workers' own command gives way to the program, so it must do no more than wait for the launcher.
pub fn check_idling(argv: &[String], report: &mut Report) -> Result<()> {
    let commands = match position(argv) {
        _ if argv.is_empty() => return Ok(()),
        Some(at) => shell::commands(&argv[at])?,
        None => vec![argv.iter().map(|word| Word::literal(word)).collect()],
    };
    let is_idle = |words: &&Vec<Word>| match program(words) {
        "" => false,
        // Arguments alone go to the image's entrypoint, which is sshd.
        name if name.starts_with('-') || name == "set" => true,
        name if words.iter().any(|word| word.text.contains("ssh")) => !is_among(SETTING_UP, name),
        name => {
            (is_among(IDLING, name) || is_among(WITHOUT_EFFECT, name))
                && words.iter().all(|word| !word.redirects)
        }
    };
    for words in commands.iter().filter(|words| !is_idle(words)) {
        report.obstacle(format!(
            "The workers run `{}`, and in a HorovodJob they run only the program. Remove it, and do its work in \
             the image or in an init container.",
            shell::line(words)
        ));
    }
    report.note(format!("Dropped the workers' own command: {}", argv.join(" ").trim()));
    Ok(())
}
