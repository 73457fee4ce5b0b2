//! Lines of JSON over TLS.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// The name in the server's certificate. Agents trust one private CA, so it need not resolve.
pub const SERVER_NAME: &str = "rendezvous.roundel.dev";

/// For connecting, the TLS handshake and admission together.
pub(crate) const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

const READ_BYTES: usize = 512;

/// A certificate or key that cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    /// It is not PEM.
    #[error("bad PEM: {0}")]
    Pem(#[from] rustls::pki_types::pem::Error),
    /// Its content is wrong.
    #[error(transparent)]
    Content(#[from] rustls::Error),
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds wherever pip does")]
fn cryptography() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

pub(crate) fn acceptor(certificate_pem: &str, key_pem: &str) -> Result<TlsAcceptor, TlsError> {
    let certificate = CertificateDer::from_pem_slice(certificate_pem.as_bytes())?;
    let mut config = ServerConfig::builder_with_provider(cryptography())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate], PrivateKeyDer::from_pem_slice(key_pem.as_bytes())?)?;
    // An agent keeps its one connection, so it has no session to resume.
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config).into())
}

pub(crate) fn connector(authority_pem: &str) -> Result<TlsConnector, TlsError> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(authority_pem.as_bytes())?)?;
    let config = ClientConfig::builder_with_provider(cryptography())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}

/// Makes the connection fail within about 15 s of its other end vanishing.
pub(crate) fn keep_alive(stream: &TcpStream) -> io::Result<()> {
    let probes = TcpKeepalive::new().with_time(Duration::from_secs(6)).with_interval(Duration::from_secs(3));
    let socket = SockRef::from(stream);
    socket.set_tcp_keepalive(&probes.with_retries(3))?;
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(Duration::from_secs(15)))?;
    stream.set_nodelay(true)
}

/// Memory that several connections share, for lines that are longer than each may hold by itself.
pub(crate) struct Reserve {
    pub(crate) bytes: Arc<Semaphore>,
    pub(crate) longest_line: usize,
}

/// A message, with its length and the part of a [`Reserve`] that it takes up.
pub(crate) struct Received<Message> {
    pub(crate) message: Message,
    pub(crate) length: usize,
    pub(crate) borrowed: Option<OwnedSemaphorePermit>,
}

pub(crate) struct Wire<Stream> {
    stream: Stream,
    unread: Vec<u8>,
    /// So many bytes of `unread` are known to hold no newline.
    searched: usize,
    own_bytes: usize,
    reserve: Option<Reserve>,
    borrowed: Option<OwnedSemaphorePermit>,
}

impl<Stream: AsyncRead + AsyncWrite + Unpin> Wire<Stream> {
    pub(crate) fn new(stream: Stream, own_bytes: usize) -> Self {
        Self { stream, unread: Vec::new(), searched: 0, own_bytes, reserve: None, borrowed: None }
    }

    pub(crate) fn draw_on(&mut self, reserve: Reserve) {
        self.reserve = Some(reserve);
    }

    pub(crate) async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.send_parts(&[&(serde_json::to_string(message)? + "\n")]).await
    }

    pub(crate) async fn send_parts(&mut self, parts: &[&str]) -> io::Result<()> {
        let mut slices: Vec<_> = parts.iter().map(|part| io::IoSlice::new(part.as_bytes())).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            match self.stream.write_vectored(rest).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => io::IoSlice::advance_slices(&mut rest, written),
            }
        }
        self.stream.flush().await
    }

    /// Safe to cancel.
    pub(crate) async fn receive<Message: DeserializeOwned>(&mut self) -> io::Result<Received<Message>> {
        loop {
            let newline = self.unread[self.searched..].iter().position(|byte| *byte == b'\n');
            self.searched = newline.map_or(self.unread.len(), |offset| self.searched + offset);
            self.make_room(self.searched)?;
            if newline.is_some() {
                let length = std::mem::take(&mut self.searched);
                let rest = self.unread.split_off(length + 1);
                let message = serde_json::from_slice(&std::mem::replace(&mut self.unread, rest))?;
                return Ok(Received { message, length, borrowed: self.borrowed.take() });
            }
            self.unread.reserve(READ_BYTES);
            if self.stream.read_buf(&mut self.unread).await? == 0 {
                return Err(io::Error::other("the connection was closed"));
            }
        }
    }

    fn make_room(&mut self, length: usize) -> io::Result<()> {
        let held = self.borrowed.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        let lacking = length.saturating_sub(self.own_bytes + held);
        if lacking == 0 {
            return Ok(());
        }
        let reserve = self.reserve.as_ref().filter(|reserve| length <= reserve.longest_line);
        let more =
            reserve.and_then(|reserve| reserve.bytes.clone().try_acquire_many_owned(lacking as u32).ok());
        let more =
            more.ok_or_else(|| io::Error::new(io::ErrorKind::QuotaExceeded, "a message is too long"))?;
        match &mut self.borrowed {
            Some(borrowed) => borrowed.merge(more),
            none => *none = Some(more),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::Hello;
    use crate::hello::Reply;
    use roundel_membership::{Directive, Report};

    const SAMPLES: [&str; 4] = [
        r#"{"version":1,"job":"a","token":"b"}"#,
        r#"{"Redirect":{"address":"a:1"}}"#,
        r#"{"host":{"address":"::1","ports":[7]},"attempt":1,"processes":[{"rank":0,"trouble":{"Absent":"y"}}],"leaving":true,"silent":[{"peer":"[::1]:8","overdue":false}]}"#,
        r#"{"revision":2,"order":{"Run":{"attempt":1,"roster":{"epoch":3,"key":"00","hosts":[],"position":0},"finishing":false}}}"#,
    ];

    /// Each line's message as JSON, up to the first that is refused. The bytes arrive `piece` at a time.
    fn decode<Message: DeserializeOwned + Serialize>(bytes: &[u8], piece: usize) -> Vec<String> {
        let (mut sender, receiver) = tokio::io::duplex(piece);
        let send = async move { _ = sender.write_all(bytes).await };
        let receive = async move {
            let (mut wire, mut messages) = (Wire::new(receiver, 200), Vec::new());
            while let Ok(received) = wire.receive::<Message>().await {
                assert!(received.length <= 200);
                messages.push(serde_json::to_string(&received.message).unwrap());
            }
            messages
        };
        tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap()
            .block_on(async { tokio::join!(send, receive).1 })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

        #[test]
        fn fuzzed_lines_decode_alike_however_they_are_cut(
            kind in 0..SAMPLES.len(),
            edits in prop::collection::vec((any::<prop::sample::Index>(), 0..4_usize, r#"[\[\]{}",:0-9e\-\n\\\x00\u{80}]{0,4}|9{30}|\[{250}"#), 0..4),
            piece in 1..64_usize,
        ) {
            let mut bytes = format!("{}\n", SAMPLES[kind]).repeat(3).into_bytes();
            for (at, removed, inserted) in &edits {
                let at = at.index(bytes.len());
                bytes.splice(at..bytes.len().min(at + removed), inserted.bytes());
            }
            let decode = [decode::<Hello>, decode::<Reply>, decode::<Report>, decode::<Directive>][kind];
            let whole = decode(&bytes, bytes.len());
            prop_assert!(whole.len() == 3 || !edits.is_empty());
            prop_assert_eq!(decode(&bytes, piece), whole);
        }
    }
}
