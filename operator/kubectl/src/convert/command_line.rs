//! Reads a launcher's command line, or the shell script that holds it, into a [`Launch`].

use std::collections::HashSet;

use super::environment::Environment;
use super::expansion::{self, DEFERRED};
use super::flags::Launcher;
use super::launch::Launch;
use super::report::Report;
use super::shell::{self, Word, assignment, base_name};
use super::{options, script};
use crate::error::{Error, Result, refuse};

/// The variables in which `mpirun` tells each process its place.
const RANK_PREFIXES: [&str; 5] = ["OMPI_COMM_WORLD_", "PMI_RANK", "PMI_SIZE", "PMIX_RANK", "MPI_LOCAL"];

impl Launch {
    /// `has_hydra` says that `mpirun` is not Open MPI's, which alone keeps its environment from the ranks.
    pub fn parse(
        argv: &[String],
        has_hydra: bool,
        environment: &Environment,
        report: &mut Report,
    ) -> Result<Self> {
        let mut launch = Self { forwards_all: has_hydra, ..Self::default() };
        let launcher = argv.iter().enumerate().find_map(|(at, word)| Some((at, Launcher::named(word)?)));
        let script = script::position(argv).filter(|script| launcher.is_none_or(|(at, _)| *script <= at));
        match (script, launcher) {
            (Some(at), _) => launch.read_script(argv, at, environment, report)?,
            (None, Some((at, launcher))) => {
                let words: Vec<_> = argv.iter().map(|word| Word::literal(word)).collect();
                launch.read_prefix(&words[..at], report);
                let program = launch.read_launch(launcher, &words[at..], report)?;
                launch.command = program.iter().map(|word| word.text.clone()).collect();
            }
            (None, None) => return Err(no_launcher(&argv.join(" "))),
        }
        launch.check_references(report);
        for name in environment.names().filter(|name| name.contains("_MCA_") && options::is_decisive(name)) {
            report
                .obstacle(format!("{name} has no counterpart in a HorovodJob. Write its settings as flags."));
        }
        Ok(launch)
    }

    /// The words before the launcher, which go with it.
    fn read_prefix(&mut self, words: &[Word], report: &mut Report) {
        let mut lost = Vec::new();
        for word in words.iter().filter(|word| !script::is_wrapper(&word.text)) {
            match assignment(&word.text) {
                Some((name, value)) => self.variables.push((name.into(), value.into())),
                None => lost.push(word.clone()),
            }
        }
        if !lost.is_empty() {
            report.obstacle(format!(
                "`{}` starts the launcher, and may set up what the ranks need. Remove it, or put it directly \
                 before the program, where every rank runs it.",
                shell::line(&lost)
            ));
        }
    }

    /// Cuts the launcher and its flags out of `argv[at]`, and keeps the shell only if it has work left.
    fn read_script(
        &mut self,
        argv: &[String],
        at: usize,
        environment: &Environment,
        report: &mut Report,
    ) -> Result<()> {
        let text = &argv[at];
        let commands = shell::commands(text)?;
        let (launches, others): (Vec<_>, Vec<_>) =
            commands.iter().partition(|words| Launcher::named(script::program(words)).is_some());
        if launches.len() > 1 {
            refuse!("the launcher's script launches more than once. Make a job of each launch.");
        }
        let Some((whole, launcher)) =
            launches.first().and_then(|words| Some((words, Launcher::named(script::program(words))?)))
        else {
            return Err(no_launcher(text));
        };
        let (before, words) = script::split_at_program(whole);
        let assigned = before.iter().filter_map(|word| assignment(&word.text));
        self.variables.extend(assigned.map(|(name, value)| (name.into(), value.into())));
        let assigned_count = self.variables.len();
        let program = self.read_launch(launcher, words, report)?;
        // A login shell may be what puts the program on the PATH.
        let is_bare = argv[..at].iter().all(|word| script::is_shell(word) || script::is_option(word, "cex"));
        let expands =
            before.iter().chain(program).any(|word| word.expands) || !self.shell_assignments.is_empty();
        if others.is_empty() && is_bare && !expands {
            self.command = program.iter().map(|word| word.text.clone()).collect();
            return Ok(());
        }

        // The shell stays, and still makes the assignments before the launcher itself.
        self.variables.drain(..assigned_count);
        let (head, tail) = (&text[..words[0].span.start], &text[program[0].span.start..]);
        self.assign_in_shell(&format!("{head} {tail} {}", self.shell_assignments.join(" ")));
        let assignments = self.shell_assignments.join(" ");
        let preamble = if assignments.is_empty() { String::new() } else { format!("env {assignments} ") };
        self.command = argv.into();
        self.command[at] = format!("{head}{preamble}{tail}");
        self.script_position = Some(at);

        for words in [before, program, &shell::commands(&assignments)?.concat()] {
            script::check_values(words, environment, report);
        }
        for words in &others {
            script::check_repeatable(words, environment, report);
        }
        let runs = |names: [&str; 2]| others.iter().any(|words| names.contains(&script::program(words)));
        self.sources_files = runs(["source", "."]);
        if let Some(folder) = self.folder.as_ref().filter(|_| runs(["cd", "pushd"])) {
            report.obstacle(format!(
                "The script changes its folder, and so does -wdir {folder}. Keep only one."
            ));
        }
        if !others.is_empty() {
            report.note("The rest of the launcher's script now sets up each rank.");
        }
        Ok(())
    }

    /// A variable that the script reads or sets too must get the flag's value only after the script has run.
    fn assign_in_shell(&mut self, script: &str) {
        let mentioned: HashSet<_> = shell::identifiers(script).collect();
        let moved = self.variables.extract_if(.., |(name, _)| mentioned.contains(name.as_str()));
        self.shell_assignments
            .extend(moved.map(|(name, value)| format!("{name}='{}'", value.replace('\'', r"'\''"))));
    }

    /// `words` start with the launcher. Returns the program and its arguments.
    fn read_launch<'a>(
        &mut self,
        launcher: Launcher,
        words: &'a [Word],
        report: &mut Report,
    ) -> Result<&'a [Word]> {
        let (name, words) = (base_name(&words[0].text), &words[1..]);
        self.is_horovodrun = launcher == Launcher::Horovodrun;
        self.forwards_all |= launcher != Launcher::Mpirun;
        let program = &words[self.read_flags(launcher, name, words, report)?..];
        let Some(first) = program.first() else { refuse!("{name} is given no program") };
        if !first.is_known() && first.text.starts_with(['$', '`', DEFERRED]) && !first.text.contains('/') {
            let subject = format!("{} may hold flags of {name}, so where the program starts", first.raw);
            report.obstacle(options::unknown(&subject, &program[..1]));
        }
        if launcher != Launcher::Horovodrun && program.iter().any(|word| word.text == ":") {
            refuse!(
                "{name} starts several programs, divided by \":\". Every rank of a HorovodJob runs the same one."
            );
        }
        script::check_files(program, report);
        let names = program.iter().flat_map(|word| shell::identifiers(&word.text));
        for variable in names.filter(|name| RANK_PREFIXES.iter().any(|prefix| name.starts_with(prefix))) {
            report.obstacle(format!(
                "The command reads {variable}, which only mpirun sets. Use HOROVOD_RANK, HOROVOD_SIZE, \
                 HOROVOD_LOCAL_RANK or HOROVOD_LOCAL_SIZE."
            ));
        }
        Ok(program)
    }

    /// A flag's variable joins the container's, where it would replace the one that a reference means.
    fn check_references(&self, report: &mut Report) {
        let mut set = HashSet::new();
        let values = self.variables.iter().map(|(name, value)| (Some(name.as_str()), value));
        for (name, text) in values.chain(self.command.iter().map(|word| (None, word))) {
            for reference in expansion::references(text).filter(|reference| set.contains(reference)) {
                report.obstacle(format!(
                    "The command refers to $({reference}), and also gives the ranks another value for it. \
                     Rename one of the two."
                ));
            }
            set.extend(name);
        }
    }
}

fn no_launcher(command: &str) -> Error {
    let advice = match expansion::references(command).next() {
        Some(name) => format!("If {name} or a file in the image holds one"),
        None => "If a file in the image does".into(),
    };
    Error::Refused(format!(
        "the launcher's command runs no mpirun, mpiexec or horovodrun: {:?}. {advice}, put its line in the command.",
        expansion::show(command.trim())
    ))
}
