//! Lines of JSON over TLS.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::{SinkExt, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tokio_util::codec::{Framed, LinesCodec};

/// The name in the server's certificate. Agents trust one private CA, so it need not resolve.
pub const SERVER_NAME: &str = "rendezvous.roundel.dev";

/// For connecting, the TLS handshake and admission together.
pub(crate) const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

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
    let config = ServerConfig::builder_with_provider(cryptography())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate], PrivateKeyDer::from_pem_slice(key_pem.as_bytes())?)?;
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

pub(crate) struct Wire<Stream>(Framed<Stream, LinesCodec>);

impl<Stream: AsyncRead + AsyncWrite + Unpin> Wire<Stream> {
    pub(crate) fn new(stream: Stream, longest_line: usize) -> Self {
        Self(Framed::with_capacity(stream, LinesCodec::new_with_max_length(longest_line), 1024))
    }

    pub(crate) fn allow(&mut self, longest_line: usize) {
        *self.0.codec_mut() = LinesCodec::new_with_max_length(longest_line);
    }

    pub(crate) async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.0.send(serde_json::to_string(message)?).await.map_err(io::Error::other)
    }

    /// Safe to cancel.
    pub(crate) async fn receive<Message: DeserializeOwned>(&mut self) -> io::Result<Message> {
        let line = self.0.next().await.ok_or_else(|| io::Error::other("the connection was closed"))?;
        Ok(serde_json::from_str(&line.map_err(io::Error::other)?)?)
    }
}
