//! The operator's certificate authority, and the secret behind its memberships' keys.
//! Running workers trust them, so they outlive the operator's pod.

use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use roundel_rendezvous::SERVER_NAME;

type BoxError = Box<dyn std::error::Error>;

const CERTIFICATE: &str = "ca.crt";
const KEY: &str = "ca.key";
/// Installed Secrets have this key, so its name is permanent.
const MEMBERSHIP_SECRET: &str = "epoch-secret";

pub struct CertificateAuthority {
    pub certificate_pem: String,
    /// Each membership's key is derived from this.
    pub membership_secret: String,
    key: KeyPair,
}

impl CertificateAuthority {
    pub async fn load_or_create(client: &Client, name: &str) -> Result<Self, BoxError> {
        let secrets = Api::<Secret>::default_namespaced(client.clone());
        let new = new_secret(name)?;
        let secret = match secrets.get_opt(name).await? {
            Some(secret) => secret,
            None => match secrets.create(&PostParams::default(), &new).await {
                // Another replica was first.
                Err(kube::Error::Api(status)) if status.is_already_exists() => secrets.get(name).await?,
                created => created?,
            },
        };
        let mut data = secret.data.unwrap_or_default();
        let mut field = |key: &str| -> Result<String, BoxError> {
            Ok(String::from_utf8(data.remove(key).ok_or_else(|| format!("it has no {key}"))?.0)?)
        };
        Ok(Self {
            certificate_pem: field(CERTIFICATE)?,
            membership_secret: field(MEMBERSHIP_SECRET)?,
            key: KeyPair::from_pem(&field(KEY)?)?,
        })
    }

    /// A certificate for the rendezvous and its key, as PEM.
    pub fn issue_server_certificate(&self) -> Result<(String, String), rcgen::Error> {
        let key = KeyPair::generate()?;
        let issuer = Issuer::new(ca_parameters(), &self.key);
        Ok((
            CertificateParams::new([SERVER_NAME.to_owned()])?.signed_by(&key, &issuer)?.pem(),
            key.serialize_pem(),
        ))
    }
}

/// Stored certificates carry this name, so it is permanent.
fn ca_parameters() -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, "Roundel rendezvous CA");
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters
}

fn new_secret(name: &str) -> Result<Secret, BoxError> {
    let key = KeyPair::generate()?;
    let certificate = ca_parameters().self_signed(&key)?.pem();
    let data = [
        (CERTIFICATE, certificate),
        (KEY, key.serialize_pem()),
        (MEMBERSHIP_SECRET, roundel_net::random_secret()?),
    ];
    Ok(Secret {
        metadata: ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() },
        string_data: Some(data.map(|(key, value)| (key.to_owned(), value)).into()),
        ..Secret::default()
    })
}
