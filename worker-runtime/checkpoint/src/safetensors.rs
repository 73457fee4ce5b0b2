//! The beginning of a safetensors file: the length of a header, and that header as JSON.
//!
//! The `safetensors` crate writes only to a path or a vector, and a checkpoint is streamed.

use std::cmp::Reverse;

use serde_json::{Map, json};

use crate::{Error, Result, Tensor};

/// Readers refuse a longer one.
const MAX_HEADER_BYTES: usize = 100_000_000;
const ALIGNMENT: usize = 8;

/// How a file holds its tensors.
pub(crate) struct Layout {
    pub(crate) header: Vec<u8>,
    /// The index of each tensor, in the order in which their bytes follow the header.
    pub(crate) order: Vec<usize>,
    /// The length of the file.
    pub(crate) bytes: u64,
}

/// Lays out those of `tensors` whose indices are in `chosen`. A shard gets its tensor's name, and its own shape.
pub(crate) fn lay_out(tensors: &[Tensor], mut chosen: Vec<usize>) -> Result<Layout> {
    // Wide elements go first, so that each tensor is aligned for a reader that maps the file.
    chosen.sort_by_key(|index| Reverse(tensors[*index].dtype.bytes()));
    // Hugging Face's loaders ask for this entry.
    let mut entries = Map::from_iter([("__metadata__".into(), json!({"format": "pt"}))]);
    let mut end = 0;
    for tensor in chosen.iter().map(|index| &tensors[*index]) {
        let start = end;
        end += tensor.bytes();
        let entry =
            json!({"dtype": tensor.dtype, "shape": tensor.local_shape(), "data_offsets": [start, end]});
        if entries.insert(tensor.name.clone(), entry).is_some() {
            return Err(Error::Incomplete(format!("the name \"{}\" is taken twice", tensor.name)));
        }
    }
    let mut text = serde_json::to_vec(&entries).map_err(std::io::Error::from)?;
    text.resize(text.len().next_multiple_of(ALIGNMENT), b' ');
    if text.len() > MAX_HEADER_BYTES {
        return Err(Error::Incomplete(format!("{} tensors are too many for safetensors", chosen.len())));
    }
    let header = [&(text.len() as u64).to_le_bytes()[..], &text].concat();
    Ok(Layout { bytes: header.len() as u64 + end, header, order: chosen })
}
