//! The manifest of format 2: JSON that describes a state, and says which files hold its tensors.
//!
//! Its first line has the checksum of all the others. That line and `format` keep their form in every
//! version, which tells a newer manifest from a damaged one. A checksum stops no forger, so a manifest is
//! checked like any input.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::checksum::Checksum;
use crate::file_name::FileName;
use crate::tensor::{MAX_DIMENSIONS, is_tiled};
use crate::{Dtype, Error, Header, Region, Result, Tensor};

const FORMAT: u32 = 2;
/// Room for about five million tensors or shards.
pub(crate) const MAX_MANIFEST_BYTES: u64 = 1 << 30;

/// A safetensors file.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct File {
    pub(crate) bytes: u64,
    /// How much comes before the first tensor.
    pub(crate) header_bytes: u64,
    pub(crate) header_checksum: Checksum,
}

impl File {
    pub(crate) fn tensor_bytes(&self) -> u64 {
        self.bytes.saturating_sub(self.header_bytes)
    }
}

/// A tensor, or one shard of it, in a file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Part {
    pub(crate) file: FileName,
    /// Where its bytes begin, from the start of the file.
    pub(crate) offset: u64,
    pub(crate) checksum: Checksum,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) shard: Option<Region>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct StoredTensor {
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<u64>,
    pub(crate) parts: Vec<Part>,
}

impl StoredTensor {
    pub(crate) fn region_of(&self, part: &Part) -> Region {
        Region::or_whole(part.shard.as_ref(), &self.shape)
    }

    pub(crate) fn bytes_of(&self, part: &Part) -> u64 {
        self.dtype.bytes_of(part.shard.as_ref().map_or(&self.shape, |shard| &shard.shape))
    }
}

/// Where tensors lie: those of one rank, or of a whole checkpoint.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Index {
    pub(crate) files: BTreeMap<FileName, File>,
    pub(crate) tensors: BTreeMap<String, StoredTensor>,
}

impl Index {
    /// A shard with no elements needs no part.
    pub(crate) fn add(&mut self, tensor: &Tensor, part: Option<Part>) {
        let (dtype, shape, parts) = (tensor.dtype, tensor.shape.clone(), part.into_iter().collect());
        self.tensors.insert(tensor.name.clone(), StoredTensor { dtype, shape, parts });
    }

    /// Takes in the shards of another rank.
    pub(crate) fn merge(&mut self, other: Self) -> Result<()> {
        self.files.extend(other.files);
        for (name, theirs) in other.tensors {
            let ours = self.tensors.entry(name.clone());
            let ours = ours.or_insert_with(|| StoredTensor { parts: Vec::new(), ..theirs.clone() });
            if (ours.dtype, &ours.shape) != (theirs.dtype, &theirs.shape) {
                return Err(Error::Incomplete(format!(
                    "the ranks disagree on the type or shape of \"{name}\""
                )));
            }
            ours.parts.extend(theirs.parts);
        }
        Ok(())
    }

    /// Says what is wrong, unless each tensor is whole and lies within the files. A reader then never
    /// allocates more than the files hold.
    pub(crate) fn validate(&self) -> std::result::Result<(), String> {
        let mut unused = BTreeMap::new();
        for (name, file) in &self.files {
            if !matches!(name, FileName::Tensors(..)) || file.header_bytes > file.bytes {
                return Err(format!("{name} is no file of tensors"));
            }
            unused.insert(name, file.tensor_bytes());
        }
        for (name, tensor) in &self.tensors {
            if tensor.shape.len() > MAX_DIMENSIONS {
                return Err(format!("\"{name}\" has more than {MAX_DIMENSIONS} dimensions"));
            }
            let regions: Vec<_> = tensor.parts.iter().map(|part| tensor.region_of(part)).collect();
            if !regions.iter().all(|region| region.lies_in(&tensor.shape))
                || !is_tiled(&tensor.shape, &regions)
            {
                return Err(format!("the shards of \"{name}\" do not make up the tensor"));
            }
            for part in &tensor.parts {
                let bytes = tensor.bytes_of(part);
                let is_within = |file: &File| {
                    part.offset >= file.header_bytes
                        && part.offset.checked_add(bytes).is_some_and(|end| end <= file.bytes)
                };
                match unused.get_mut(&part.file) {
                    Some(unused) if *unused >= bytes && is_within(&self.files[&part.file]) => {
                        *unused -= bytes
                    }
                    _ => return Err(format!("\"{name}\" does not lie in {}", part.file)),
                }
            }
        }
        Ok(())
    }
}

/// What a rank has done about its share of a checkpoint.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Receipt {
    Stored(Index),
    /// It has refused, because of the weight of this name.
    NotFinite(String),
}

pub(crate) struct Manifest {
    pub(crate) header: Header,
    /// The script's values, as JSON that refers to tensors by name. This crate never looks into it.
    pub(crate) state: Box<RawValue>,
    pub(crate) index: Index,
}

impl Manifest {
    /// Each file and each tensor gets a line, for people and for `grep`.
    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        let Header { step, training_milliseconds, ranks } = self.header;
        let body = format!(
            "\"format\": {FORMAT},\n\"step\": {step},\n\"trainingMilliseconds\": {training_milliseconds},\n\
             \"ranks\": {ranks},\n\"state\": {},\n\"files\": {{\n{}\n}},\n\"tensors\": {{\n{}\n}}\n}}\n",
            self.state,
            lines(&self.index.files)?,
            lines(&self.index.tensors)?,
        );
        let bytes = (first_line(body.as_bytes()) + &body).into_bytes();
        if bytes.len() as u64 > MAX_MANIFEST_BYTES {
            return Err(Error::Incomplete("the manifest would be longer than 1 GiB".into()));
        }
        Ok(bytes)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Fields {
            step: u64,
            training_milliseconds: u64,
            ranks: u64,
            state: Box<RawValue>,
            files: BTreeMap<FileName, File>,
            tensors: BTreeMap<String, StoredTensor>,
        }

        let halves = bytes.split_at_checked(BEFORE_CHECKSUM.len() + Checksum::DIGITS + AFTER_CHECKSUM.len());
        if halves.is_none_or(|(first, body)| first != first_line(body).as_bytes()) {
            return Err(Error::Damaged("the checksum of its manifest is wrong".into()));
        }
        let invalid =
            |cause: &dyn std::fmt::Display| Error::Damaged(format!("its manifest is invalid: {cause}"));
        let Version { format } = serde_json::from_slice(bytes).map_err(|error| invalid(&error))?;
        if format != FORMAT {
            return Err(Error::Newer(format));
        }
        let Fields { step, training_milliseconds, ranks, state, files, tensors } =
            serde_json::from_slice(bytes).map_err(|error| invalid(&error))?;
        let index = Index { files, tensors };
        index.validate().map_err(|cause| invalid(&cause))?;
        Ok(Self { header: Header { step, training_milliseconds, ranks }, state, index })
    }
}

const BEFORE_CHECKSUM: &str = "{\"checksum\": \"";
const AFTER_CHECKSUM: &str = "\",\n";

fn first_line(body: &[u8]) -> String {
    format!("{BEFORE_CHECKSUM}{}{AFTER_CHECKSUM}", Checksum::of(body))
}

fn lines(entries: &BTreeMap<impl Serialize, impl Serialize>) -> std::io::Result<String> {
    let line =
        |(key, value)| Ok(format!(" {}: {}", serde_json::to_string(key)?, serde_json::to_string(value)?));
    Ok(entries.iter().map(line).collect::<serde_json::Result<Vec<_>>>()?.join(",\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "step-000000000001.00000000.rank-0.safetensors";

    fn forged(old: &str, new: &str) -> Result<Manifest> {
        let body = format!(
            r#""format": 2, "step": 1, "trainingMilliseconds": 0, "ranks": 1, "state": {{}},
            "files": {{"{FILE}": {{"bytes": 24, "headerBytes": 8, "headerChecksum": "0"}}}},
            "tensors": {{"w": {{"dtype": "F32", "shape": [4],
            "parts": [{{"file": "{FILE}", "offset": 8, "checksum": "0"}}]}}}}}}"#
        )
        .replace(old, new);
        Manifest::decode((first_line(body.as_bytes()) + &body).as_bytes())
    }

    #[test]
    fn a_manifest_with_the_right_checksum_is_still_checked() {
        forged("[4]", "[2, 2]").unwrap();
        let twin = format!(
            r#""tensors": {{"v": {{"dtype": "U8", "shape": [16],
            "parts": [{{"file": "{FILE}", "offset": 8, "checksum": "0"}}]}}, "#
        );
        for (old, new, words) in [
            (FILE, &*format!("../other/{FILE}"), "not the name of a checkpoint's file"),
            (FILE, "step-000000000001.json", "no file of tensors"),
            ("[4]", "[4294967296, 4294967296, 4]", "does not lie in"),
            ("[4]", &format!("{:?}", [1; 66]), "more than 65 dimensions"),
            (r#""offset": 8"#, r#""offset": 18446744073709551615"#, "does not lie in"),
            (r#""offset": 8"#, r#""offset": 8, "shard": {"start": [1], "shape": [3]}"#, "do not make up"),
            (r#""offset": 8"#, r#""offset": 8, "shard": {"start": [], "shape": [4]}"#, "do not make up"),
            (r#""tensors": {"#, &twin, "does not lie in"),
        ] {
            let Err(Error::Damaged(cause)) = forged(old, new) else { panic!("{new} has passed") };
            assert!(cause.contains(words), "{cause}");
        }
    }

    #[test]
    fn a_later_format_is_not_taken_for_damage() {
        assert!(matches!(forged(r#""format": 2, "step": 1"#, r#""format": 3"#), Err(Error::Newer(3))));
    }
}
