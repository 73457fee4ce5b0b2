//! `convert`: Kubeflow MPIJobs into HorovodJobs, with no cluster.

mod command_line;
mod environment;
mod expansion;
mod fields;
mod flags;
mod job;
mod launch;
mod options;
mod report;
mod scheduling;
mod script;
mod shell;
mod size;
mod template;

use std::collections::{BTreeSet, HashSet};
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::Value;

use self::expansion::Budget;
use self::report::Report;
use crate::error::{Result, refuse};
use crate::{input, schema, terminal, yaml};

const MAX_INPUT_BYTES: usize = 2 << 20;

#[derive(Args)]
pub struct Convert {
    /// YAML or JSON with MPIJobs. Other objects in it pass through [default: standard input]
    file: Option<PathBuf>,
    /// The same, as kubectl spells it
    #[arg(short, long, value_name = "FILE", conflicts_with = "file")]
    filename: Option<PathBuf>,
}

impl Convert {
    pub fn execute(&self) -> Result<()> {
        let path = self.file.as_deref().or(self.filename.as_deref());
        let mut objects: Vec<_> = yaml::read(&read(path)?)?.into_iter().flat_map(items).collect();
        if !objects.iter().any(is_mpi_job) {
            let kinds: BTreeSet<_> = objects.iter().filter_map(|object| object["kind"].as_str()).collect();
            let others = if kinds.is_empty() {
                String::new()
            } else {
                format!(", only {}", Vec::from_iter(kinds).join(", "))
            };
            refuse!("the input holds no object of kind MPIJob{others}");
        }
        let (mut notes, mut failures) = (Vec::new(), Vec::new());
        let (mut budget, mut names) = (Budget::default(), HashSet::new());
        for object in objects.iter_mut().filter(|object| is_mpi_job(object) || is_horovod_job(object)) {
            let name = object["metadata"]["name"].as_str().or(object["metadata"]["generateName"].as_str());
            let kind = object["kind"].as_str().unwrap_or_default();
            let subject = format!("{kind} {}", name.unwrap_or("without a name"));
            let mut report = Report::default();
            if is_mpi_job(object) {
                match job::convert(object.take(), &mut budget, &mut report) {
                    Ok(job) => *object = job,
                    Err(error) => {
                        failures.push(format!("{subject}: {error}"));
                        continue;
                    }
                }
            }
            for violation in schema::violations(object) {
                report.obstacle(format!("The cluster would refuse the HorovodJob: {violation}"));
            }
            if let Some(name) = object["metadata"]["name"].as_str()
                && !names.insert((object["metadata"]["namespace"].to_string(), name.to_owned()))
            {
                report.obstacle(format!("An earlier job is named {name} too. Rename one of them."));
            }
            match report.finish() {
                Ok(list) if list.is_empty() => {}
                Ok(list) => notes.push(format!("{subject}:{list}")),
                Err(list) => failures.push(format!("{subject} cannot be converted:{list}")),
            }
        }
        if !failures.is_empty() {
            refuse!("{}", failures.join("\n"));
        }
        terminal::print(&yaml::write(&objects)?)?;
        for list in notes {
            terminal::say(&list);
        }
        Ok(())
    }
}

fn read(path: Option<&Path>) -> Result<String> {
    match path {
        None if io::stdin().is_terminal() => refuse!("name a file with an MPIJob, or pipe one in"),
        Some(path) if path != Path::new("-") => input::read_file(path, MAX_INPUT_BYTES),
        _ => input::read(io::stdin(), "standard input", MAX_INPUT_BYTES),
    }
}

/// The objects of a List, as `kubectl get` prints one, or else the document itself.
fn items(mut document: Value) -> Vec<Value> {
    let is_list = document["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
    match document.get_mut("items") {
        Some(Value::Array(objects)) if is_list => std::mem::take(objects),
        _ => vec![document],
    }
}

fn is_mpi_job(object: &Value) -> bool {
    object["kind"] == "MPIJob"
}

fn is_horovod_job(object: &Value) -> bool {
    object["kind"] == "HorovodJob" && object["apiVersion"] == job::API_VERSION
}
