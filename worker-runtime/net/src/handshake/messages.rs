//! Makes and checks the handshake's messages. It does no I/O.

use std::io;

use ring::hmac;
use socket2::Socket;

use crate::random::random_bytes;

/// Tells a server with another key from another program. The last byte is the protocol's version.
pub(super) const MARKER: &[u8; 8] = b"roundel2";
const ID_BYTES: usize = 8;
const NONCE_BYTES: usize = 16;
pub(super) const TAG_BYTES: usize = 32;
pub(super) const CHALLENGE_BYTES: usize = MARKER.len() + NONCE_BYTES + TAG_BYTES;
pub(super) const RESPONSE_BYTES: usize = ID_BYTES + NONCE_BYTES + TAG_BYTES;

/// The key that both ends of a connection hold.
#[derive(Clone, Debug)]
pub struct Key(pub(super) hmac::Key);

impl Key {
    /// Keys for different purposes are unrelated, so one secret can serve several protocols.
    pub fn new(secret: &[u8], purpose: &str) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret)).derive(purpose, &[])
    }

    /// A name for the server `id` that only holders of the key can work out, so nobody else can take it first.
    pub fn socket_name(&self, id: u64) -> String {
        hex::encode(&self.sign("socket name", &id.to_le_bytes()).as_ref()[..12])
    }

    fn derive(&self, label: &str, bytes: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, self.sign(label, bytes).as_ref()))
    }

    fn sign(&self, label: &str, bytes: &[u8]) -> hmac::Tag {
        hmac::sign(&self.0, &labelled(label, bytes))
    }

    fn verify(&self, label: &str, bytes: &[u8], tag: &[u8]) -> Option<()> {
        hmac::verify(&self.0, &labelled(label, bytes), tag).ok()
    }
}

fn labelled(label: &str, bytes: &[u8]) -> Vec<u8> {
    [MARKER, label.as_bytes(), b"\0", bytes].concat()
}

/// A connection whose other end has proved that it holds the key.
#[derive(Debug)]
pub struct Authenticated {
    /// It does not block.
    pub socket: Socket,
    /// The id of the other end.
    pub peer: u64,
    /// Keys for this connection alone, one for each direction.
    pub(super) send_key: Key,
    pub(super) receive_key: Key,
}

/// All that the two ends have agreed on so far, which each tag covers.
pub(super) struct Transcript {
    key: Key,
    bytes: Vec<u8>,
}

impl Transcript {
    pub(super) fn new(key: &Key, server: u64) -> Self {
        Self { key: key.clone(), bytes: server.to_le_bytes().into() }
    }

    pub(super) fn challenge(&mut self) -> io::Result<Vec<u8>> {
        Ok(self.append("challenge", [&MARKER[..], &random_bytes::<NONCE_BYTES>()?].concat()))
    }

    pub(super) fn check_challenge(&mut self, challenge: &[u8]) -> Option<()> {
        self.check("challenge", challenge)
    }

    pub(super) fn response(&mut self, client: u64) -> io::Result<Vec<u8>> {
        Ok(self.append("response", [&client.to_le_bytes()[..], &random_bytes::<NONCE_BYTES>()?].concat()))
    }

    /// Gives the client's id.
    pub(super) fn check_response(&mut self, response: &[u8]) -> Option<u64> {
        self.check("response", response)?;
        response.first_chunk().copied().map(u64::from_le_bytes)
    }

    pub(super) fn confirmation(&mut self) -> Vec<u8> {
        self.append("confirmation", Vec::new())
    }

    pub(super) fn check_confirmation(&mut self, confirmation: &[u8]) -> Option<()> {
        self.check("confirmation", confirmation)
    }

    pub(super) fn finish_as_server(&self, socket: Socket, client: u64) -> Authenticated {
        let [send_key, receive_key] = self.direction_keys();
        Authenticated { socket, peer: client, send_key, receive_key }
    }

    pub(super) fn finish_as_client(&self, socket: Socket, server: u64) -> Authenticated {
        let [receive_key, send_key] = self.direction_keys();
        Authenticated { socket, peer: server, send_key, receive_key }
    }

    fn direction_keys(&self) -> [Key; 2] {
        ["server to client", "client to server"].map(|direction| self.key.derive(direction, &self.bytes))
    }

    /// Records `body`, and gives it back with its tag.
    fn append(&mut self, step: &str, mut body: Vec<u8>) -> Vec<u8> {
        self.bytes.extend(&body);
        body.extend(self.key.sign(step, &self.bytes).as_ref());
        body
    }

    /// Records the body of `message`, and checks its tag.
    fn check(&mut self, step: &str, message: &[u8]) -> Option<()> {
        let (body, tag) = message.split_last_chunk::<TAG_BYTES>()?;
        self.bytes.extend(body);
        self.key.verify(step, &self.bytes, tag)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn transcript() -> Transcript {
        Transcript::new(&Key::new(b"secret", "test"), 0)
    }

    /// A server that has sent its challenge, and a client that has checked it.
    fn challenged() -> (Transcript, Transcript, Vec<u8>) {
        let (mut server, mut client) = (transcript(), transcript());
        let challenge = server.challenge().unwrap();
        client.check_challenge(&challenge).unwrap();
        (server, client, challenge)
    }

    #[test]
    fn another_secret_purpose_or_server_does_not_pass() {
        for (secret, purpose, server) in [("other", "test", 0), ("secret", "other", 0), ("secret", "test", 1)]
        {
            let mut other = Transcript::new(&Key::new(secret.as_bytes(), purpose), server);
            let (mut server, _, challenge) = challenged();
            assert_eq!(other.check_challenge(&challenge), None);
            assert_eq!(server.check_response(&other.response(7).unwrap()), None);
        }
    }

    #[test]
    fn a_recorded_handshake_convinces_neither_end() {
        let (mut server, mut client, challenge) = challenged();
        let response = client.response(7).unwrap();
        assert_eq!(server.check_response(&response), Some(7));
        let confirmation = server.confirmation();
        assert_eq!(client.check_confirmation(&confirmation), Some(()));

        assert_eq!(challenged().0.check_response(&response), None);
        let mut client = transcript();
        client.check_challenge(&challenge).unwrap();
        client.response(7).unwrap();
        assert_eq!(client.check_confirmation(&confirmation), None);
    }

    #[test]
    fn a_reflected_message_is_refused() {
        let (mut server, mut client, challenge) = challenged();
        assert_eq!(server.check_response(&challenge), None);
        let response = client.response(7).unwrap();
        assert_eq!(client.check_confirmation(&response[RESPONSE_BYTES - TAG_BYTES..]), None);
    }

    #[test]
    fn every_byte_of_a_response_is_covered() {
        for index in 0..RESPONSE_BYTES {
            let (mut server, mut client, _) = challenged();
            let mut response = client.response(7).unwrap();
            response[index] ^= 1;
            assert_eq!(server.check_response(&response), None);
        }
    }
}
