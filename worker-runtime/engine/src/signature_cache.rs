//! The form of a round's messages. A signature that has been heard before is sent as a number.

use std::sync::Arc;

use roundel_collectives::Rank;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::request::Signature;

/// Past this the cache starts afresh, so ever new names or shapes cannot grow it without end.
const MAX_CACHE_BYTES: usize = 8 << 20;
/// Roughly what an entry costs besides its encoded form.
const ENTRY_OVERHEAD: usize = 256;

#[derive(Serialize, Deserialize)]
struct Header<'a> {
    #[serde(borrow)]
    signature: Reference<'a>,
    /// The length of the tensor's data, if that follows.
    payload: Option<usize>,
}

#[derive(Serialize, Deserialize)]
enum Reference<'a> {
    Known(usize),
    New(&'a [u8]),
}

/// A request as all ranks hear of it.
pub(crate) struct Submission {
    pub(crate) signature: Arc<Signature>,
    /// A small tensor's data, which saves its collective a step.
    pub(crate) payload: Option<Vec<u8>>,
}

/// Every rank reads the same messages in the same order, so all caches number their signatures alike.
#[derive(Default)]
pub(crate) struct SignatureCache {
    numbers: FxHashMap<Vec<u8>, usize>,
    signatures: Vec<Arc<Signature>>,
    bytes: usize,
}

impl SignatureCache {
    pub(crate) fn contains(&self, signature: &[u8]) -> bool {
        self.numbers.contains_key(signature)
    }

    /// Appends a submission to `message`.
    pub(crate) fn write(
        &self,
        message: &mut Vec<u8>,
        signature: &[u8],
        payload: Option<&[u8]>,
    ) -> Result<()> {
        let signature =
            self.numbers.get(signature).map_or(Reference::New(signature), |number| Reference::Known(*number));
        postcard::to_io(&Header { signature, payload: payload.map(<[u8]>::len) }, &mut *message)
            .map_err(|error| Error::Codec(error.to_string()))?;
        message.extend(payload.unwrap_or_default());
        Ok(())
    }

    /// Takes the first submission off `message`.
    pub(crate) fn read(&mut self, from: Rank, message: &mut &[u8]) -> Result<Submission> {
        self.try_read(message).ok_or_else(|| {
            Error::Codec(format!("rank {from} cannot be understood; it may run another version of Roundel"))
        })
    }

    fn try_read(&mut self, message: &mut &[u8]) -> Option<Submission> {
        let (header, rest) = postcard::take_from_bytes::<Header<'_>>(message).ok()?;
        let (payload, rest) = rest.split_at_checked(header.payload.unwrap_or(0))?;
        *message = rest;
        let number = match header.signature {
            Reference::Known(number) => number,
            Reference::New(encoded) => self.insert(encoded)?,
        };
        Some(Submission {
            signature: self.signatures.get(number)?.clone(),
            payload: header.payload.map(|_| payload.to_vec()),
        })
    }

    fn insert(&mut self, encoded: &[u8]) -> Option<usize> {
        if !self.numbers.contains_key(encoded) {
            self.signatures.push(Arc::new(postcard::from_bytes(encoded).ok()?));
            self.numbers.insert(encoded.to_vec(), self.signatures.len() - 1);
            self.bytes += encoded.len() + ENTRY_OVERHEAD;
        }
        self.numbers.get(encoded).copied()
    }

    /// Call between rounds, when no message that uses the old numbers is unread.
    pub(crate) fn trim(&mut self) {
        if self.bytes > MAX_CACHE_BYTES {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use roundel_collectives::{DataType, ReduceOp};

    use super::*;
    use crate::caller::Caller;
    use crate::{Layout, Operation, SetId};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

        #[test]
        fn a_fuzzed_message_is_read_or_refused(edits: Vec<(prop::sample::Index, u8)>, kept in 0..4_usize) {
            let signature: Signature = Signature {
                set: SetId::GLOBAL,
                name: Some("weight".into()),
                operation: Operation::Allreduce(ReduceOp::Sum.into()),
                layouts: vec![Layout { dtype: DataType::Uint8, shape: vec![3] }],
                on_device: false,
                is_captured: false,
                caller: Caller::Any,
            };
            let mut cache = SignatureCache::default();
            let mut message = Vec::new();
            cache.write(&mut message, &postcard::to_stdvec(&signature).unwrap(), Some(&[1, 2, 3])).unwrap();
            let length = message.len();
            for (at, byte) in edits.iter().take(kept) {
                message[at.index(length)] = *byte;
            }
            let mut rest = &message[..];
            match cache.read(Rank(1), &mut rest) {
                Ok(read) if kept == 0 => prop_assert_eq!((&*read.signature, rest.len()), (&signature, 0)),
                Ok(read) => prop_assert!(read.payload.map_or(0, |payload| payload.len()) + rest.len() < length),
                Err(error) => prop_assert!(kept > 0 && error.to_string().contains("rank 1")),
            }
        }
    }
}
