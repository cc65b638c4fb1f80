//! The Collector's `tls` keys, as a rustls configuration.

use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::OFlags;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::SetupError;

const MAX_PEM_BYTES: u64 = 4 << 20;

#[derive(Clone, Default)]
pub struct TlsOptions {
    /// No TLS, for an endpoint without a scheme.
    pub insecure: bool,
    pub insecure_skip_verify: bool,
    /// Trusted in place of the system's authorities.
    pub ca: Option<Pem>,
    pub include_system_ca_certs_pool: bool,
    pub cert: Option<Pem>,
    pub key: Option<Pem>,
    pub server_name_override: Option<String>,
    pub min_version: Option<TlsVersion>,
    pub max_version: Option<TlsVersion>,
}

#[derive(Clone)]
pub enum Pem {
    File(PathBuf),
    Text(String),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TlsVersion {
    V1_2,
    V1_3,
}

impl Pem {
    /// The parser's own error would quote a line, perhaps of a key.
    fn parse<T: PemObject>(&self, what: &str) -> Result<Vec<T>, SetupError> {
        let mut bytes = Vec::new();
        let origin = match self {
            Self::File(path) => {
                // The file is opened without blocking, so that a pipe at its path cannot hang a running
                // agent.
                std::fs::File::options()
                    .read(true)
                    .custom_flags(OFlags::NONBLOCK.bits() as i32)
                    .open(path)
                    .and_then(|file| file.take(MAX_PEM_BYTES).read_to_end(&mut bytes))
                    .map_err(|source| SetupError::File { path: path.clone(), source })?;
                path.display().to_string()
            }
            Self::Text(text) => {
                bytes.extend(text.as_bytes());
                "the configuration".into()
            }
        };
        let items = T::pem_slice_iter(&bytes).collect::<Result<Vec<_>, _>>().ok();
        items
            .filter(|items| !items.is_empty())
            .ok_or_else(|| SetupError::Tls(format!("expected {what} as PEM in {origin}")))
    }
}

impl TlsOptions {
    pub(super) fn check(&self) -> Result<(), SetupError> {
        if self.cert.is_some() != self.key.is_some() {
            return Err(SetupError::HalfIdentity);
        }
        if self.min_version.zip(self.max_version).is_some_and(|(min, max)| min > max) {
            return Err(SetupError::Tls("`min_version` is above `max_version`".into()));
        }
        Ok(())
    }

    pub(super) fn client_config(&self, application_protocol: &[u8]) -> Result<ClientConfig, SetupError> {
        let failed = |error: rustls::Error| SetupError::Tls(error.to_string());
        #[allow(deprecated, reason = "ring is the one provider in this binary")]
        let provider = Arc::new(crypto::ring::default_provider());
        let algorithms = provider.signature_verification_algorithms;
        let allowed =
            self.min_version.unwrap_or(TlsVersion::V1_2)..=self.max_version.unwrap_or(TlsVersion::V1_3);
        let versions =
            [(TlsVersion::V1_3, &rustls::version::TLS13), (TlsVersion::V1_2, &rustls::version::TLS12)];
        let versions: Vec<_> = versions
            .into_iter()
            .filter(|(name, _)| allowed.contains(name))
            .map(|(_, version)| version)
            .collect();
        let builder = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)
            .map_err(failed)?;
        let builder = if self.insecure_skip_verify {
            builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyCertificate(algorithms)))
        } else {
            builder.with_root_certificates(self.roots()?)
        };
        let mut config = match self.cert.as_ref().zip(self.key.as_ref()) {
            Some((cert, key)) => {
                let key = key.parse::<PrivateKeyDer<'_>>("a private key")?.remove(0);
                builder.with_client_auth_cert(cert.parse("a certificate")?, key).map_err(failed)?
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![application_protocol.to_vec()];
        Ok(config)
    }

    fn roots(&self) -> Result<RootCertStore, SetupError> {
        let mut roots = RootCertStore::empty();
        if self.ca.is_none() || self.include_system_ca_certs_pool {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        }
        if let Some(ca) = &self.ca {
            roots.add_parsable_certificates(ca.parse("a certificate")?);
        }
        if roots.is_empty() {
            return Err(SetupError::Tls("found no certificate authority; set `tls.ca_file`".into()));
        }
        Ok(roots)
    }
}

/// `insecure_skip_verify`: the server need only hold the key of whichever certificate it shows.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

type Signed = Result<HandshakeSignatureValid, rustls::Error>;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        text: &[u8],
        by: &CertificateDer<'_>,
        is: &DigitallySignedStruct,
    ) -> Signed {
        crypto::verify_tls12_signature(text, by, is, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        text: &[u8],
        by: &CertificateDer<'_>,
        is: &DigitallySignedStruct,
    ) -> Signed {
        crypto::verify_tls13_signature(text, by, is, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
