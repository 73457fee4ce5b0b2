//! The TLS settings of both ends of a connection to the rendezvous.

use std::sync::Arc;

use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// The name in the server's certificate. Agents trust one private CA, so it need not resolve.
pub const SERVER_NAME: &str = "rendezvous.roundel.dev";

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
