//! The script and the files beside it, on their way through a ConfigMap into the workers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use roundel_api::JOB_LABEL;
use serde_json::{Value, json};

use crate::error::{Error, Result, refuse};

/// Where the workers find the files, and run.
pub const FOLDER: &str = "/code";
/// What the API server allows in a ConfigMap.
const MAX_BYTES: usize = 1 << 20;
/// Each is listed in every pod, and may be a mount.
const MAX_FILES: usize = 200;
/// Ends the walk through folders that link to each other.
const MAX_FOLDERS: usize = 1000;

#[derive(Default)]
pub struct Code {
    /// The script's file name.
    pub script: String,
    /// By their paths under `FOLDER`.
    files: BTreeMap<String, Vec<u8>>,
    sources: BTreeMap<String, PathBuf>,
    folders: usize,
}

impl Code {
    /// What is under the script's folder keeps its place, so that imports work. The rest goes beside it.
    pub fn read(script: &Path, includes: &[PathBuf]) -> Result<Self> {
        if script.is_dir() {
            refuse!("{} is a folder. Name the script, and add folders with --include.", script.display());
        }
        let (mut code, located) = (Self::default(), locate(script)?);
        let home = located.parent().unwrap_or(&located);
        for path in [script].into_iter().chain(includes.iter().map(PathBuf::as_path)) {
            let located = locate(path)?;
            let beside = Path::new(located.file_name().unwrap_or_default());
            code.add(path, located.strip_prefix(home).unwrap_or(beside))?;
        }
        code.script = located.file_name().unwrap_or_default().to_string_lossy().into();
        // A shell, and the kernel's reading of `#!`, stumble over what Windows editors add.
        if let Some(bytes) = code.files.get_mut(&code.script)
            && let Ok(text) = str::from_utf8(bytes)
        {
            *bytes = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").into();
        }
        Ok(code)
    }

    fn add(&mut self, path: &Path, place: &Path) -> Result<()> {
        let kind = fs::metadata(path).map_err(unreadable(path))?;
        if kind.is_dir() {
            return self.add_folder(path, place);
        }
        let parts: Option<Vec<_>> = place.iter().map(|part| part.to_str()).collect();
        let Some(place) = parts.map(|parts| parts.join("/")).filter(|place| !place.starts_with("..")) else {
            refuse!("the name of {} is not UTF-8, or starts with two dots", path.display());
        };
        if !kind.is_file() {
            refuse!("{} is not a regular file", path.display());
        }
        let source = path.canonicalize().map_err(unreadable(path))?;
        match self.sources.insert(place.clone(), source.clone()) {
            Some(other) if other == source => return Ok(()),
            Some(other) => {
                refuse!("{} and {} would both be {FOLDER}/{place}", other.display(), source.display())
            }
            None => {}
        }
        let room = MAX_BYTES - self.files.values().map(Vec::len).sum::<usize>();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(room as u64 + 1).read_to_end(&mut bytes))
            .map_err(unreadable(path))?;
        if bytes.len() > room || self.files.len() == MAX_FILES {
            refuse!(
                "{} is over the limit of 1 MiB and {MAX_FILES} files in all. Put the rest in the image, or on a --volume.",
                path.display()
            );
        }
        self.files.insert(place, bytes);
        Ok(())
    }

    fn add_folder(&mut self, path: &Path, place: &Path) -> Result<()> {
        self.folders += 1;
        if self.folders > MAX_FOLDERS {
            refuse!("{} is over the limit of {MAX_FOLDERS} folders in all", path.display());
        }
        for entry in fs::read_dir(path).map_err(unreadable(path))? {
            let name = entry.map_err(unreadable(path))?.file_name();
            // Hidden files are often large, like .git, or secret, like .env.
            if !name.as_encoded_bytes().starts_with(b".") && name != "__pycache__" {
                self.add(&path.join(&name), &place.join(&name))?;
            }
        }
        Ok(())
    }

    /// `None` if the script's own first line names one.
    pub fn interpreter(&self) -> Result<Option<&'static str>> {
        let has_shebang = self.files.get(&self.script).is_some_and(|bytes| bytes.starts_with(b"#!"));
        match self.script.rsplit_once('.') {
            Some((_, "py")) => Ok(Some("python")),
            _ if has_shebang => Ok(None),
            Some((_, "sh")) => Ok(Some("sh")),
            _ => refuse!(
                "{} is not a .py or .sh file, and has no #! line. Give an --interpreter.",
                self.script
            ),
        }
    }

    /// Each file's key, path and content. A key holds few kinds of characters, and no slash.
    fn entries(&self) -> impl Iterator<Item = (String, &String, &Vec<u8>)> {
        self.files.iter().enumerate().map(|(number, (place, bytes))| {
            let plain = place
                .chars()
                .map(|each| if each.is_ascii_alphanumeric() || each == '.' { each } else { '-' });
            (format!("{number}-{}", plain.take(200).collect::<String>()), place, bytes)
        })
    }

    pub fn config_map(&self, job: &str, name: String) -> ConfigMap {
        let mut map = ConfigMap::default();
        (map.metadata.name, map.metadata.labels) =
            (Some(name), Some([(JOB_LABEL.into(), job.into())].into()));
        for (key, _, bytes) in self.entries() {
            // JSON spells a control character in six bytes, which could make the request too large.
            let is_plain =
                |text: &&str| !text.contains(|each: char| each.is_control() && !each.is_ascii_whitespace());
            match str::from_utf8(bytes).ok().filter(is_plain) {
                Some(text) => _ = map.data.get_or_insert_default().insert(key, text.into()),
                None => _ = map.binary_data.get_or_insert_default().insert(key, ByteString(bytes.clone())),
            }
        }
        map
    }

    /// The volumes and their mounts. A ConfigMap is read-only, and scripts write to their working
    /// folder, so the files are mounted one by one into an empty one.
    pub fn volumes(&self, map_name: &str) -> (Vec<Value>, Vec<Value>) {
        let items: Value = self.entries().map(|(key, place, _)| json!({"key": key, "path": place})).collect();
        let volumes = vec![
            json!({"name": "work", "emptyDir": {}}),
            json!({"name": "code", "configMap": {"name": map_name, "items": items, "defaultMode": 0o755}}),
        ];
        let tops: BTreeSet<_> = self.files.keys().filter_map(|place| place.split('/').next()).collect();
        let mounts = tops
            .into_iter()
            .map(|top| json!({"name": "code", "mountPath": format!("{FOLDER}/{top}"), "subPath": top}));
        (volumes, [json!({"name": "work", "mountPath": FOLDER})].into_iter().chain(mounts).collect())
    }
}

/// The absolute path. A link keeps its own name.
fn locate(path: &Path) -> Result<PathBuf> {
    let resolved = match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => {
            Path::new(".").join(parent).canonicalize().map(|parent| parent.join(name))
        }
        _ => path.canonicalize(),
    };
    resolved.map_err(unreadable(path))
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::Refused(format!("cannot read {}: {error}", path.display()))
}
