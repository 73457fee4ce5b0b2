//! The state as `status.internal` holds it: JSON, which is compressed once it is large.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use miniz_oxide::{deflate, inflate};
use roundel_api::{HorovodJob, InternalState};

use super::migration;
use super::types::{Observations, State};

const VERSION: u32 = 1;
/// A state up to this size stays plain, so that whoever debugs a job can read it.
const MAX_PLAIN_BYTES: usize = 64 << 10;
/// Several times the state of the largest job.
const MAX_INFLATED_BYTES: usize = 32 << 20;
/// Deflate's usual level. A lower one would not fit the largest job into etcd.
const COMPRESSION_LEVEL: u8 = 6;

/// Why a job's stored state cannot be used. The operator then leaves the job as it is.
#[derive(Debug, thiserror::Error)]
pub enum UnreadableState {
    /// A later release has stored it.
    #[error(
        "status.internal has version {0}, and this operator knows only up to {VERSION}. Upgrade the operator"
    )]
    NewerVersion(u32),
    /// It cannot be decompressed.
    #[error("status.internal is damaged: it cannot be decompressed")]
    Compression,
    /// It cannot be parsed.
    #[error("status.internal is damaged: {0}")]
    Json(#[from] serde_json::Error),
}

/// How a new state differs from the stored one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// There is nothing to store.
    None,
    /// Only observations differ, so the actions need not wait for the write.
    Observations,
    /// Nothing may take effect until the new state is stored.
    Decisions,
}

fn internal(job: &HorovodJob) -> Option<&InternalState> {
    job.status.as_ref()?.internal.as_ref()
}

impl State {
    /// The state that `job` has stored, in whichever release. A new job has an empty one.
    pub fn load(job: &HorovodJob) -> Result<Self, UnreadableState> {
        internal(job).map_or_else(|| Ok(Self::default()), Self::decode)
    }

    pub(crate) fn decode(
        InternalState { version, compressed, data }: &InternalState,
    ) -> Result<Self, UnreadableState> {
        match (*version, compressed) {
            (InternalState::WHOLE_STATUS, _) => Ok(migration::from_whole_status(data)?),
            (VERSION, false) => Ok(serde_json::from_str(data)?),
            (VERSION, true) => {
                Ok(serde_json::from_slice(&decompress(data).ok_or(UnreadableState::Compression)?)?)
            }
            (newer, _) => Err(UnreadableState::NewerVersion(newer)),
        }
    }

    /// How this state differs from `stored`, which was loaded from `job`. A migration counts as a decision.
    pub fn change_from(&self, stored: &Self, job: &HorovodJob) -> Change {
        let decisions = |state: &Self| Self { observations: Observations::default(), ..state.clone() };
        if internal(job).is_none_or(|internal| internal.version != VERSION) {
            Change::Decisions
        } else if self == stored {
            Change::None
        } else if decisions(self) == decisions(stored) {
            Change::Observations
        } else {
            Change::Decisions
        }
    }

    pub(crate) fn encode(&self) -> InternalState {
        let json = serde_json::to_string(self).expect("every map in the state has text for keys");
        let compressed = json.len() > MAX_PLAIN_BYTES;
        let data = if compressed {
            BASE64.encode(deflate::compress_to_vec(json.as_bytes(), COMPRESSION_LEVEL))
        } else {
            json
        };
        InternalState { version: VERSION, compressed, data }
    }
}

fn decompress(data: &str) -> Option<Vec<u8>> {
    inflate::decompress_to_vec_with_limit(&BASE64.decode(data).ok()?, MAX_INFLATED_BYTES).ok()
}
