//! How two ranks prove to each other that they hold the mesh's key.
//!
//! The higher rank dials and sends a greeting: its rank, a nonce, and a tag over both and the
//! rank that it wants. The answer is a tag over the greeting.

use std::io;

use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};
use socket2::SockAddr;

use crate::Rank;

const CLAIM_BYTES: usize = 8 + 16;
pub(super) const ANSWER_BYTES: usize = 32;
pub(super) const GREETING_BYTES: usize = CLAIM_BYTES + 32;

pub(super) type Greeting = [u8; GREETING_BYTES];

#[derive(Clone)]
pub(super) struct Key(hmac::Key);

impl Key {
    pub(super) fn new(secret: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret))
    }

    pub(super) fn greet(&self, from: Rank, to: Rank) -> io::Result<Greeting> {
        let mut greeting = [0; GREETING_BYTES];
        let (claim, tag) = greeting.split_at_mut(CLAIM_BYTES);
        claim[..8].copy_from_slice(&(from.0 as u64).to_le_bytes());
        SystemRandom::new().fill(&mut claim[8..]).map_err(|_| io::Error::other("no random numbers"))?;
        tag.copy_from_slice(hmac::sign(&self.0, &signed("greeting", to, claim)).as_ref());
        Ok(greeting)
    }

    /// The rank that sent `greeting`, if it holds this key and meant to reach `me`.
    pub(super) fn greeter(&self, greeting: &Greeting, me: Rank) -> Option<Rank> {
        let (claim, tag) = greeting.split_at(CLAIM_BYTES);
        hmac::verify(&self.0, &signed("greeting", me, claim), tag).ok()?;
        Some(Rank(u64::from_le_bytes(*claim.first_chunk()?) as usize))
    }

    pub(super) fn answer(&self, greeting: &Greeting, me: Rank) -> hmac::Tag {
        hmac::sign(&self.0, &signed("answer", me, greeting))
    }

    pub(super) fn is_answer(&self, answer: &[u8], greeting: &Greeting, peer: Rank) -> bool {
        hmac::verify(&self.0, &signed("answer", peer, greeting), answer).is_ok()
    }

    /// Where `rank` listens for ranks on its own host. Nobody without the key can take it first.
    pub(super) fn local_address(&self, rank: Rank) -> io::Result<SockAddr> {
        let name = hex::encode(&hmac::sign(&self.0, &signed("address", rank, &[])).as_ref()[..12]);
        let place = if cfg!(target_os = "linux") { "\0" } else { "/tmp/" };
        SockAddr::unix(format!("{place}roundel-link-{name}"))
    }
}

fn signed(purpose: &str, rank: Rank, bytes: &[u8]) -> Vec<u8> {
    [b"roundel link 1 ", purpose.as_bytes(), &(rank.0 as u64).to_le_bytes(), bytes].concat()
}
