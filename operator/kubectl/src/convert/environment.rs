//! The launcher's variables: what they stand for, and which of them the ranks get.

use std::collections::{BTreeSet, HashMap, HashSet};

use k8s_openapi::api::core::v1::{EnvFromSource, EnvVar, EnvVarSource};
use serde_json::json;

use super::expansion::{self, Budget, DEFERRED, Lookup};
use super::fields::Fields;
use super::launch::Launch;
use super::report::Report;
use crate::error::{Result, refuse};

/// Each variable that may come from `envFrom` takes one for each source.
const MAX_KEY_REFERENCES: usize = 1024;
/// Variables that only MPI reads.
const MPI_PREFIXES: [&str; 5] = ["OMPI_", "PMIX_", "PRTE_", "I_MPI_", "HYDRA_"];

/// A container's `env` and `envFrom`, as a manifest has them.
#[derive(Clone)]
pub struct Declared {
    variables: Vec<EnvVar>,
    sources: Vec<EnvFromSource>,
}

impl Declared {
    pub fn take(container: &mut Fields) -> Result<Self> {
        let mut variables = Vec::new();
        for mut entry in container.children("env")? {
            let Some(name) = entry.take("name")? else { refuse!("{}name is missing", entry.path) };
            let value = entry.take_text("value")?;
            variables.push(EnvVar { name, value, value_from: entry.take_whole("valueFrom")? });
            if let Some(field) = entry.rest.keys().next() {
                refuse!("{}{field} is no field of a variable", entry.path);
            }
        }
        Ok(Self { variables, sources: container.take_whole("envFrom")?.unwrap_or_default() })
    }

    /// Adds what the launcher's flags set, and gives all of it to the container.
    pub fn put(mut self, launch: &Launch, container: &mut Fields) {
        self.variables.extend(launch.variables.iter().map(|(name, value)| plain(name, value)));
        container.put("env", json!(without_superseded(self.variables)));
        container.put("envFrom", json!(self.sources));
    }
}

/// The launcher's environment, worked out as far as that takes no cluster.
pub struct Environment {
    declared: Declared,
    /// For each declared variable, its expanded value, or `None` for `valueFrom`.
    values: Vec<Option<String>>,
    /// The index of each name's last definition.
    latest: HashMap<String, usize>,
}

impl Environment {
    /// A value can refer to `envFrom` and to earlier variables, and not to later ones.
    pub fn resolve(declared: &Declared, budget: &mut Budget) -> Result<Self> {
        let mut environment = Self { declared: declared.clone(), values: Vec::new(), latest: HashMap::new() };
        for (index, variable) in declared.variables.iter().enumerate() {
            let text = variable.value.as_deref().unwrap_or_default();
            let is_given = !text.is_empty() || variable.value_from.is_none();
            environment.values.push(is_given.then(|| environment.expand(text, budget)).transpose()?);
            environment.latest.insert(variable.name.clone(), index);
        }
        Ok(environment)
    }

    pub fn expand(&self, text: &str, budget: &mut Budget) -> Result<String> {
        let lookup = |name: &str| match self.latest.get(name).map(|index| &self.values[*index]) {
            Some(Some(value)) if !value.contains(DEFERRED) => Lookup::Known(value),
            Some(_) => Lookup::Deferred,
            None if may_describe_a_service(name) || self.key_references(name).next().is_some() => {
                Lookup::Deferred
            }
            None => Lookup::Undefined,
        };
        expansion::expand(text, lookup, budget)
    }

    pub fn declares(&self, name: &str) -> bool {
        self.latest.contains_key(name)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.declared.variables.iter().map(|variable| variable.name.as_str())
    }

    /// Appends to the workers' own variables those that reached the ranks, or that the command refers to.
    /// The others stay behind, since one such as CUDA_VISIBLE_DEVICES would do harm.
    pub fn pass_on(&self, launch: &Launch, launcher_trains: bool, own: &mut Declared, report: &mut Report) {
        let used = launch.used_variables();
        let forwarded = self.latest.keys().filter(|name| launch.forwards(name)).map(String::as_str);
        let named = launch.forwarded.iter().map(String::as_str);
        let mut wanted: BTreeSet<&str> = used.iter().copied().chain(forwarded).chain(named).collect();
        let own_by_name: HashMap<_, _> =
            own.variables.iter().map(|each| (each.name.as_str(), each)).collect();
        let mut inherited = Vec::new();
        for (index, (variable, value)) in self.declared.variables.iter().zip(&self.values).enumerate().rev() {
            let name = variable.name.as_str();
            let is_shared = own_by_name.get(name) == Some(&variable);
            if wanted.remove(name) {
                if describes_its_pod(variable) && (!is_shared || used.contains(name)) {
                    report.obstacle(format!(
                        "The launcher's variable {name} describes its own pod, so each worker would get \
                         another value. Give it a fixed value, or remove it."
                    ));
                }
                wanted.extend(value.iter().flat_map(|value| expansion::references(value)));
                inherited.push(value.as_ref().map_or_else(|| variable.clone(), |value| plain(name, value)));
            } else if is_shared || self.latest[name] != index {
                continue;
            } else if launcher_trains && !MPI_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
                report.obstacle(format!(
                    "The launcher trains too, and only it has the variable {name}. Give it to the workers as \
                     well, or remove it."
                ));
            } else {
                report.note(format!(
                    "Dropped the launcher's variable {name}, which it did not pass to the ranks."
                ));
            }
        }

        let mut foreign = self.declared.sources.clone();
        foreign.retain(|source| !own.sources.contains(source));
        let takes_sources = launch.forwards_all || foreign.is_empty();
        // What is still wanted can come only from `envFrom`, which the workers' own `env` would hide.
        let outside = wanted.iter().filter(|name| !takes_sources || own_by_name.contains_key(*name));
        let keys: Vec<_> =
            outside.flat_map(|name| self.key_references(name)).take(MAX_KEY_REFERENCES + 1).collect();
        if keys.len() > MAX_KEY_REFERENCES {
            report.obstacle(format!(
                "The launcher's envFrom is over the limit of {MAX_KEY_REFERENCES} look-ups. Give it to the workers as well."
            ));
        }
        own.variables.extend(keys.into_iter().chain(inherited.into_iter().rev()));
        if takes_sources {
            own.sources.extend(foreign);
        } else if launcher_trains || launch.forwarded.iter().any(|name| name.ends_with('*')) {
            report.obstacle(
                "Some ranks may have used any variable of the launcher's envFrom. Give it to the workers as well.",
            );
        } else {
            report.note(
                "The workers get from the launcher's envFrom only the variables that reached the ranks.",
            );
        }
    }

    /// Definitions that give `name` what `envFrom` would, and leave it alone if no source has it.
    fn key_references(&self, name: &str) -> impl Iterator<Item = EnvVar> {
        self.declared.sources.iter().filter_map(move |source| {
            let key =
                name.strip_prefix(source.prefix.as_deref().unwrap_or_default()).filter(|key| is_key(key))?;
            let (kind, object) = match (&source.config_map_ref, &source.secret_ref) {
                (Some(map), _) => ("configMapKeyRef", &map.name),
                (None, secret) => ("secretKeyRef", &secret.as_ref()?.name),
            };
            let from = json!({kind: {"name": object, "key": key, "optional": true}});
            Some(EnvVar { name: name.into(), value: None, value_from: serde_json::from_value(from).ok() })
        })
    }
}

fn plain(name: &str, expanded: &str) -> EnvVar {
    EnvVar { name: name.into(), value: Some(expansion::escape(expanded)), value_from: None }
}

/// Whether a ConfigMap or a Secret can have this key.
fn is_key(key: &str) -> bool {
    !key.is_empty() && key.chars().all(|each| each.is_ascii_alphanumeric() || "-._".contains(each))
}

/// The kubelet sets such variables for each Service of the namespace.
fn may_describe_a_service(name: &str) -> bool {
    is_key(name) && (name.ends_with("_SERVICE_HOST") || name.contains("_PORT"))
}

fn describes_its_pod(variable: &EnvVar) -> bool {
    variable.value_from.as_ref().is_some_and(|from| {
        from.resource_field_ref.is_some()
            || from.field_ref.as_ref().is_some_and(|field| field.field_path != "metadata.namespace")
    })
}

fn is_optional(from: &EnvVarSource) -> bool {
    from.config_map_key_ref.as_ref().is_some_and(|key| key.optional == Some(true))
        || from.secret_key_ref.as_ref().is_some_and(|key| key.optional == Some(true))
}

/// Drops each definition that a later one replaces before anything refers to it.
fn without_superseded(variables: Vec<EnvVar>) -> Vec<EnvVar> {
    let (mut kept, mut superseded) = (Vec::new(), HashSet::new());
    for variable in variables.into_iter().rev() {
        if superseded.contains(&variable.name) {
            continue;
        }
        if !variable.value_from.as_ref().is_some_and(is_optional) {
            superseded.insert(variable.name.clone());
        }
        let openings = variable.value.iter().flat_map(|value| value.split("$(").skip(1));
        for (name, _) in openings.filter_map(|rest| rest.split_once(')')) {
            superseded.remove(name);
        }
        kept.push(variable);
    }
    kept.reverse();
    kept
}
