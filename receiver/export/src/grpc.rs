//! Sends encoded requests to an OTLP endpoint over gRPC.

use std::path::PathBuf;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use http::uri::PathAndQuery;
use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceResponse as Response;
use prost::Message;
use tonic::client::Grpc;
use tonic::codec::{Codec, CompressionEncoding, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::metadata::MetadataMap;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Code, Status};

const EXPORT_PATH: &str = "/opentelemetry.proto.collector.profiles.v1development.ProfilesService/Export";

#[derive(Clone)]
pub struct GrpcOptions {
    /// `host:port`, or a URL whose scheme decides on TLS.
    pub endpoint: String,
    pub tls: TlsOptions,
    pub headers: Vec<(String, String)>,
    pub compression: Compression,
    pub timeout: Duration,
}

#[derive(Clone, Default)]
pub struct TlsOptions {
    /// No TLS, for an endpoint without a scheme.
    pub insecure: bool,
    /// Trusted in place of the system's authorities.
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub server_name_override: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    #[default]
    Gzip,
    None,
}

/// Never repeats a header's value or an endpoint's password.
#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error("expected an endpoint such as `localhost:4317` or `https://collector:4317`")]
    Endpoint,
    #[error(
        "the header `{0}` needs a name of letters, digits and dashes, and a value of printable characters"
    )]
    Header(String),
    #[error("cannot read {path}: {source}")]
    File { path: PathBuf, source: std::io::Error },
    #[error("a client certificate and its key must be given together")]
    HalfIdentity,
    #[error("cannot set up TLS: {0}")]
    Tls(String),
}

pub(crate) struct Client {
    grpc: Grpc<Channel>,
    metadata: MetadataMap,
    timeout: Duration,
}

pub(crate) struct Failure {
    pub message: String,
    pub may_retry: bool,
}

impl GrpcOptions {
    /// Finds what is wrong without reading a file or opening a connection.
    pub fn check(&self) -> Result<(), SetupError> {
        if self.tls.cert_file.is_some() != self.tls.key_file.is_some() {
            return Err(SetupError::HalfIdentity);
        }
        self.uri().and(self.metadata()).map(drop)
    }

    fn uri(&self) -> Result<http::Uri, SetupError> {
        let has_scheme = self.endpoint.contains("://");
        let scheme = if has_scheme {
            ""
        } else if self.tls.insecure {
            "http://"
        } else {
            "https://"
        };
        let uri: http::Uri = format!("{scheme}{}", self.endpoint).parse().or(Err(SetupError::Endpoint))?;
        let is_plain = |authority: &http::uri::Authority| {
            let is_only_host = has_scheme && authority.as_str() == authority.host();
            !authority.host().is_empty()
                && !authority.as_str().contains('@')
                && (is_only_host || authority.port_u16().is_some_and(|port| port > 0))
        };
        let is_usable =
            matches!(uri.scheme_str(), Some("http" | "https")) && uri.authority().is_some_and(is_plain);
        is_usable.then_some(uri).ok_or(SetupError::Endpoint)
    }

    fn metadata(&self) -> Result<MetadataMap, SetupError> {
        let mut headers = http::HeaderMap::new();
        for (name, value) in &self.headers {
            let parsed = http::HeaderName::try_from(name).ok().zip(http::HeaderValue::try_from(value).ok());
            let (name, mut value) =
                parsed.ok_or_else(|| SetupError::Header(name.escape_debug().to_string()))?;
            value.set_sensitive(true);
            headers.append(name, value);
        }
        Ok(MetadataMap::from_headers(headers))
    }

    fn tls_config(&self) -> Result<ClientTlsConfig, SetupError> {
        let read = |path: &PathBuf| {
            std::fs::read(path).map_err(|source| SetupError::File { path: path.clone(), source })
        };
        let mut config = match &self.tls.ca_file {
            Some(path) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(path)?)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let (Some(certificate), Some(key)) = (&self.tls.cert_file, &self.tls.key_file) {
            config = config.identity(Identity::from_pem(read(certificate)?, read(key)?));
        }
        Ok(self.tls.server_name_override.iter().fold(config, ClientTlsConfig::domain_name))
    }
}

impl Client {
    /// Connects on first use, and again whenever the connection is lost.
    pub fn new(options: &GrpcOptions) -> Result<Self, SetupError> {
        options.check()?;
        let tls_error = |error: tonic::transport::Error| SetupError::Tls(root_cause(&error));
        let mut endpoint = Endpoint::from(options.uri()?).connect_timeout(options.timeout);
        // Without pings, a connection to a host that has vanished would be used for a long time.
        endpoint =
            endpoint.http2_keep_alive_interval(Duration::from_secs(300)).keep_alive_timeout(options.timeout);
        endpoint = endpoint.user_agent(concat!("stacktap/", env!("CARGO_PKG_VERSION"))).map_err(tls_error)?;
        if endpoint.uri().scheme_str() == Some("https") {
            endpoint = endpoint.tls_config(options.tls_config()?).map_err(tls_error)?;
        }
        // The Collector compresses its reply as the request was compressed.
        let mut grpc = Grpc::new(endpoint.connect_lazy()).accept_compressed(CompressionEncoding::Gzip);
        if options.compression == Compression::Gzip {
            grpc = grpc.send_compressed(CompressionEncoding::Gzip);
        }
        Ok(Self { grpc, metadata: options.metadata()?, timeout: options.timeout })
    }

    pub async fn export(&mut self, body: Bytes) -> Result<Response, Failure> {
        let mut request = tonic::Request::from_parts(self.metadata.clone(), tonic::Extensions::new(), body);
        request.set_timeout(self.timeout);
        let call = async {
            self.grpc.ready().await.map_err(|error| Status::unavailable(root_cause(&error)))?;
            self.grpc.unary(request, PathAndQuery::from_static(EXPORT_PATH), Encoded).await
        };
        let result = tokio::time::timeout(self.timeout, call)
            .await
            .unwrap_or_else(|_| Err(Status::deadline_exceeded("no reply in time")));
        result.map(tonic::Response::into_inner).map_err(|status| Failure::from(&status))
    }
}

impl From<&Status> for Failure {
    fn from(status: &Status) -> Self {
        let transport = std::error::Error::source(status);
        let cause = stacktap_model::clean_text(
            transport.map_or_else(|| status.message().into(), root_cause).as_bytes(),
        );
        let hint = match status.code() {
            Code::Unimplemented => {
                " (has the Collector a profiles pipeline, and --feature-gates=+service.profilesSupport?)"
            }
            Code::Internal if cause.contains("unmarshal") => " (the Collector must be v0.148 or later)",
            _ if cause.contains("corrupt message") => {
                " (for a server without TLS, set `tls: { insecure: true }` or use http://)"
            }
            _ => "",
        };
        let retried = [
            Code::Cancelled,
            Code::DeadlineExceeded,
            Code::Aborted,
            Code::OutOfRange,
            Code::Unavailable,
            Code::DataLoss,
        ];
        Self {
            message: format!("{:?}: {cause:.500}{hint}", status.code()),
            may_retry: retried.contains(&status.code()) || transport.is_some(),
        }
    }
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

/// The codec for a request that is already encoded.
struct Encoded;

impl Codec for Encoded {
    type Encode = Bytes;
    type Decode = Response;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, body: Bytes, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        out.put_slice(&body);
        Ok(())
    }
}

impl Decoder for Encoded {
    type Item = Response;
    type Error = Status;

    fn decode(&mut self, bytes: &mut DecodeBuf<'_>) -> Result<Option<Response>, Status> {
        Response::decode(bytes).map(Some).map_err(|error| Status::internal(error.to_string()))
    }
}
