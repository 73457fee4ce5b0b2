//! Manifests, read and written as kubectl understands them.

use serde_json::Value;

use crate::error::{Error, Result};

const MAX_DEPTH: usize = 64;
const MAX_DOCUMENTS: usize = 1024;
/// These two count what aliases repeat, in all documents together.
const MAX_NODES: usize = 250_000;
const MAX_TEXT_BYTES: usize = 8 << 20;

/// Every document that is not empty.
pub fn read(text: &str) -> Result<Vec<Value>> {
    let options = serde_saphyr::options! {
        // kubectl reads YAML 1.1, where `defaultMode: 0755` is octal.
        legacy_octal_numbers: true,
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_documents: MAX_DOCUMENTS,
            max_nodes: MAX_NODES,
            max_total_scalar_bytes: MAX_TEXT_BYTES,
        },
    };
    let documents: Vec<Value> = serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        Error::Refused(if is_over_limit(&error) {
            format!(
                "the YAML is over a limit: {MAX_DOCUMENTS} documents, {MAX_DEPTH} levels, and {MAX_NODES} values \
                 or {} MiB of text with its aliases written out",
                MAX_TEXT_BYTES >> 20
            )
        } else {
            format!("this is not valid YAML: {error}")
        })
    })?;
    Ok(documents.into_iter().filter(|document| !document.is_null()).collect())
}

fn is_over_limit(error: &serde_saphyr::Error) -> bool {
    match error.without_snippet() {
        serde_saphyr::Error::AliasError { error, .. } => is_over_limit(error),
        error => matches!(error, serde_saphyr::Error::Budget { .. }),
    }
}

pub fn write(documents: &[Value]) -> Result<String> {
    let texts: std::result::Result<Vec<_>, _> = documents.iter().map(serde_saphyr::to_string).collect();
    Ok(texts.map_err(|error| Error::Refused(format!("cannot write YAML: {error}")))?.join("---\n"))
}
