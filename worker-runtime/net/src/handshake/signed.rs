//! Messages that nobody on the path can alter, repeat, reorder or reflect. They are not encrypted.

use std::io;

use ring::hmac;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::net::TcpStream;

use super::messages::{Authenticated, Key};
use crate::framing::MessageStream;
use crate::socket;

#[derive(Serialize, Deserialize)]
struct Envelope {
    body: Box<RawValue>,
    #[serde(with = "hex")]
    tag: Vec<u8>,
}

/// One direction of a stream.
struct Sequence {
    key: Key,
    count: u64,
}

impl Sequence {
    /// What the next message's tag covers: its number and its body.
    fn next_input(&mut self, body: &RawValue) -> Vec<u8> {
        self.count += 1;
        [&self.count.to_le_bytes(), body.get().as_bytes()].concat()
    }
}

/// A TCP connection on which each message has a tag, under keys that its handshake gave.
pub struct SignedStream {
    stream: MessageStream<TcpStream>,
    outgoing: Sequence,
    incoming: Sequence,
}

impl SignedStream {
    /// A stream that receives messages of up to `max_bytes`.
    pub fn new(connection: Authenticated, max_bytes: usize) -> io::Result<Self> {
        socket::keep_alive(&connection.socket)?;
        Ok(Self {
            stream: MessageStream::new(TcpStream::from_std(connection.socket.into())?, max_bytes),
            outgoing: Sequence { key: connection.send_key, count: 0 },
            incoming: Sequence { key: connection.receive_key, count: 0 },
        })
    }

    /// Sends one message.
    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let body = serde_json::value::to_raw_value(message)?;
        let input = self.outgoing.next_input(&body);
        let tag = hmac::sign(&self.outgoing.key.0, &input).as_ref().into();
        self.stream.send(&Envelope { body, tag }).await
    }

    /// Waits for a message. One with a wrong tag fails with [`io::ErrorKind::InvalidData`]. Safe to cancel.
    pub async fn receive<Message: DeserializeOwned>(&mut self) -> io::Result<Message> {
        let Envelope { body, tag } = self.stream.receive().await?.message;
        let input = self.incoming.next_input(&body);
        hmac::verify(&self.incoming.key.0, &input, &tag)
            .map_err(|_| io::Error::new(io::ErrorKind::InvalidData, "a message was altered on its way"))?;
        Ok(serde_json::from_str(body.get())?)
    }
}
