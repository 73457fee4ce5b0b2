//! A connection whose messages prove that their sender holds the meeting's secret.

use std::io;

use ring::hmac;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;

use crate::local;
use crate::wire::{self, Wire};

#[derive(Serialize, Deserialize)]
struct Envelope {
    nonce: String,
    body: String,
    #[serde(with = "hex")]
    tag: Vec<u8>,
}

/// Each tag covers the receiver's nonce, so only the first message on a connection can be replayed.
pub(super) struct Sealed {
    wire: Wire<TcpStream>,
    key: hmac::Key,
    own_nonce: String,
    their_nonce: String,
    is_first: bool,
}

fn signed(to: &str, from: &str, body: &str) -> String {
    format!("roundel meeting 1 {to:?} {from:?} {body}")
}

impl Sealed {
    pub(super) fn new(stream: TcpStream, secret: &str, longest_message: usize) -> io::Result<Self> {
        wire::keep_alive(&stream)?;
        Ok(Self {
            wire: Wire::new(stream, longest_message),
            key: hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()),
            own_nonce: local::secret()?,
            their_nonce: String::new(),
            is_first: true,
        })
    }

    pub(super) async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let (nonce, body) = (self.own_nonce.clone(), serde_json::to_string(message)?);
        let tag = hmac::sign(&self.key, signed(&self.their_nonce, &nonce, &body).as_bytes()).as_ref().into();
        self.is_first = false;
        self.wire.send(&Envelope { nonce, body, tag }).await
    }

    /// Safe to cancel.
    pub(super) async fn receive<Message: DeserializeOwned>(&mut self) -> io::Result<Message> {
        let Envelope { nonce, body, tag } = self.wire.receive().await?.message;
        let to = if self.is_first { "" } else { &self.own_nonce };
        hmac::verify(&self.key, signed(to, &nonce, &body).as_bytes(), &tag)
            .map_err(|_| io::Error::other("what answered does not hold this job's key"))?;
        (self.their_nonce, self.is_first) = (nonce, false);
        Ok(serde_json::from_str(&body)?)
    }
}
