//! The job that `run`'s flags describe.

use roundel_api::HorovodJob;
use serde_json::{Value, json};

use super::code::{Code, FOLDER};
use super::flags::{Run, SCHEDULERS};
use crate::error::{Error, Result, refuse};
use crate::names;

impl Run {
    pub(super) fn job_name(&self) -> Result<String> {
        match &self.name {
            None => Ok(names::for_job(&self.script.file_stem().unwrap_or_default().to_string_lossy())),
            Some(name) if *name == names::for_job(name) => Ok(name.clone()),
            Some(name) => refuse!("--name {name:?}: {} Try {}.", names::RULE, names::for_job(name)),
        }
    }

    pub(super) fn job(&self, name: &str, code: &Code, map_name: &str) -> Result<HorovodJob> {
        let replicas = self.replicas.or(self.min_replicas).unwrap_or(1);
        let (min, max) = (self.min_replicas.unwrap_or(1), self.max_replicas.unwrap_or(u32::MAX));
        if min > max {
            refuse!("--min-replicas {min} is greater than --max-replicas {max}");
        } else if !(min..=max).contains(&replicas) {
            refuse!("--replicas {replicas} is not between --min-replicas and --max-replicas");
        } else if self.image.trim().is_empty() {
            refuse!("--image is empty");
        }
        let (mut volumes, mut mounts) = code.volumes(map_name);
        for (number, (claim, path)) in self.volume.iter().enumerate() {
            let name = format!("claim-{number}");
            volumes.push(json!({"name": name, "persistentVolumeClaim": {"claimName": claim}}));
            mounts.push(json!({"name": name, "mountPath": path}));
        }
        let env = self.env.iter().map(|(name, value)| json!({"name": name, "value": literal(value)}));
        let trainer = json!({
            "name": "train",
            "image": self.image,
            "command": self.command(code)?,
            "workingDir": FOLDER,
            "env": env.collect::<Value>(),
            "resources": {
                "requests": {"cpu": self.cpu, "memory": self.memory},
                "limits": {"memory": self.memory, "nvidia.com/gpu": self.gpus.filter(|gpus| *gpus > 0)},
            },
            "volumeMounts": mounts,
        });
        let scheduler = self
            .scheduler
            .iter()
            .flat_map(|given| SCHEDULERS.iter().find(|known| known.eq_ignore_ascii_case(given)))
            .next();
        let spec = json!({
            "replicas": replicas,
            "minReplicas": self.min_replicas,
            "maxReplicas": self.max_replicas,
            "slotsPerWorker": self.slots_per_worker,
            "backoffLimit": self.backoff_limit,
            "scheduling": {"scheduler": scheduler, "queue": self.queue},
            "template": {"spec": {"containers": [without_blanks(trainer)], "volumes": volumes}},
        });
        let spec = serde_json::from_value(without_blanks(spec))
            .map_err(|error| Error::Refused(error.to_string()))?;
        Ok(HorovodJob::new(name, spec))
    }

    fn command(&self, code: &Code) -> Result<Vec<String>> {
        let interpreter = match &self.interpreter {
            None => code.interpreter()?.into_iter().map(String::from).collect(),
            Some(line) => match shlex::split(line) {
                Some(words) if !words.is_empty() => words,
                _ => refuse!("--interpreter {line:?} is empty, or has an open quote"),
            },
        };
        let script = format!("{FOLDER}/{}", code.script);
        Ok(interpreter.iter().chain([&script]).chain(&self.arguments).map(|word| literal(word)).collect())
    }
}

/// Kubernetes would expand `$(NAME)`, and halve `$$`.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

/// Drops the fields of flags that were not given.
fn without_blanks(value: Value) -> Value {
    let Value::Object(fields) = value else { return value };
    let fields = fields.into_iter().map(|(name, value)| (name, without_blanks(value)));
    fields.filter(|(_, value)| ![json!(null), json!({}), json!([])].contains(value)).collect()
}
