//! Takes a request's bytes to a server, over gRPC or HTTP.

mod connector;
mod grpc;
mod http;
mod tls;

use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::time::Duration;

pub(crate) use self::http::{gunzip, gzip};
use ::http::uri::Parts;
use ::http::{HeaderMap, HeaderName, HeaderValue, Uri};
use base64::Engine;
use bytes::Bytes;
use futures_util::FutureExt;
pub use tls::{Pem, TlsOptions, TlsVersion};

use crate::retry::{Failure, Retry};

const USER_AGENT: &str = concat!("stacktap/", env!("CARGO_PKG_VERSION"));
const MAX_REPLY_BYTES: usize = 4 << 20;
/// The most of a server's message that goes into the log.
const MAX_MESSAGE_BYTES: usize = 500;
/// Shorter header values, such as `1` or `prod`, occur in any text by chance.
const MIN_SECRET_BYTES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Grpc,
    Http,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    #[default]
    Gzip,
    Zstd,
    None,
}

/// Holds secrets, and so has no `Debug`.
#[derive(Clone)]
pub struct ClientOptions {
    pub protocol: Protocol,
    /// A URL. gRPC also takes `host:port` and `unix:PATH`.
    pub endpoint: String,
    pub tls: TlsOptions,
    pub headers: Vec<(String, String)>,
    /// A user and a password.
    pub basic_auth: Option<(String, String)>,
    pub compression: Compression,
    pub timeout: Duration,
    /// In place of the proxy variables.
    pub proxy_url: Option<String>,
}

/// Never repeats a header's value or an endpoint's password.
#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error("expected an endpoint such as {}", match .0 {
        Protocol::Grpc => "`localhost:4317`, `https://collector:4317` or `unix:///run/otel.sock`",
        Protocol::Http => "`http://host:port` or `https://host/path`, with no user or query",
    })]
    Endpoint(Protocol),
    #[error(
        "the header `{0}` needs a name of letters, digits and dashes, and a value of printable characters"
    )]
    Header(String),
    #[error("expected a proxy such as `http://proxy:3128`")]
    Proxy,
    #[error("cannot use {path}: {source}")]
    File { path: PathBuf, source: std::io::Error },
    #[error("a client certificate and its key must be given together")]
    HalfIdentity,
    #[error("cannot set up TLS: {0}")]
    Tls(String),
    #[error("cannot set up the export of metrics: {0}")]
    Metrics(String),
}

impl ClientOptions {
    pub fn new(protocol: Protocol, endpoint: impl Into<String>) -> Self {
        Self {
            protocol,
            endpoint: endpoint.into(),
            tls: TlsOptions::default(),
            headers: Vec::new(),
            basic_auth: None,
            compression: Compression::default(),
            timeout: Duration::from_secs(if protocol == Protocol::Grpc { 5 } else { 30 }),
            proxy_url: None,
        }
    }

    /// Finds what is wrong without reading a file or opening a connection.
    pub fn check(&self) -> Result<(), SetupError> {
        self.tls.check()?;
        self.proxy_url.as_deref().map(connector::named_proxy).transpose()?;
        self.uri().and(self.header_map()).map(drop)
    }

    /// The endpoint without a URL's path, which may hold a token. Empty if the endpoint is not valid.
    pub(crate) fn origin(&self) -> String {
        match self.uri().unwrap_or_default().into_parts() {
            _ if self.socket_path().is_some() => self.endpoint.clone(),
            Parts { scheme: Some(scheme), authority: Some(host), .. } if self.endpoint.contains("://") => {
                format!("{scheme}://{host}")
            }
            parts => parts.authority.map(|host| host.to_string()).unwrap_or_default(),
        }
    }

    fn socket_path(&self) -> Option<&str> {
        let path = self.endpoint.strip_prefix("unix:").filter(|_| self.protocol == Protocol::Grpc)?;
        Some(path.strip_prefix("//").unwrap_or(path)).filter(|path| !path.is_empty())
    }

    /// Its scheme says whether to use TLS.
    fn uri(&self) -> Result<Uri, SetupError> {
        let endpoint = if self.socket_path().is_some() { "localhost:4317" } else { &self.endpoint };
        let has_scheme = endpoint.contains("://");
        let scheme = match (has_scheme || self.protocol == Protocol::Http, self.tls.insecure) {
            (true, _) => "",
            (false, true) => "http://",
            (false, false) => "https://",
        };
        let is_plain = |authority: &::http::uri::Authority| {
            let is_only_host = has_scheme && authority.as_str() == authority.host();
            !authority.host().is_empty()
                && !authority.as_str().contains('@')
                && (is_only_host || authority.port_u16().is_some_and(|port| port > 0))
        };
        let is_usable = |uri: &Uri| {
            matches!(uri.scheme_str(), Some("http" | "https"))
                && uri.authority().is_some_and(is_plain)
                && uri.query().is_none()
        };
        format!("{scheme}{endpoint}")
            .parse()
            .ok()
            .filter(is_usable)
            .ok_or(SetupError::Endpoint(self.protocol))
    }

    fn header_map(&self) -> Result<HeaderMap, SetupError> {
        let authorization = self.basic_auth.as_ref().map(|(user, password)| {
            let encoded = base64::prelude::BASE64_STANDARD.encode(format!("{user}:{password}"));
            ("authorization".to_owned(), format!("Basic {encoded}"))
        });
        let mut headers = HeaderMap::new();
        for (name, value) in self.headers.iter().chain(&authorization) {
            // If a separator is misplaced, the rest of the name is the secret value, so it is not shown.
            let shown = name.split([':', '=']).next().unwrap_or_default();
            let mistake = || SetupError::Header(shown.escape_debug().to_string());
            let parsed = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
            let (name, mut value) = parsed.ok_or_else(mistake)?;
            value.set_sensitive(true);
            headers.try_append(name, value).map_err(|_| mistake())?;
        }
        Ok(headers)
    }
}

#[derive(Clone)]
pub(crate) struct Client {
    wire: Wire,
    timeout: Duration,
    /// Longest first.
    secrets: Vec<String>,
}

#[derive(Clone)]
enum Wire {
    Grpc(Box<grpc::Client>),
    Http(Box<http::Client>),
}

impl Client {
    /// Connects on first use, and again whenever the connection is lost. Needs a tokio runtime.
    pub fn new(options: &ClientOptions) -> Result<Self, SetupError> {
        options.check()?;
        let (uri, headers) = (options.uri()?, options.header_map()?);
        let values = headers.values().map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned());
        let mut secrets: Vec<_> = values
            .chain(options.basic_auth.iter().map(|(_, password)| password.clone()))
            // A server may quote a token without its `Bearer`.
            .flat_map(|value| [value.rsplit(' ').next().unwrap_or_default().to_owned(), value])
            .filter(|secret| secret.len() >= MIN_SECRET_BYTES)
            .collect();
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));

        let connector = connector::Connector::new(options, uri.clone())?;
        let wire = match options.protocol {
            Protocol::Grpc => Wire::Grpc(grpc::Client::new(options, uri, headers, connector)?.into()),
            Protocol::Http => Wire::Http(http::Client::new(options, uri, headers, connector).into()),
        };
        Ok(Self { wire, timeout: options.timeout, secrets })
    }

    /// OTLP forbids retrying status 500, so this is for other protocols only.
    pub fn retrying_status_500(mut self) -> Self {
        if let Wire::Http(client) = &mut self.wire {
            client.on_status_500 = Retry::AFewTimes;
        }
        self
    }

    /// `route` is a gRPC method, or what follows the endpoint's own path. Returns the reply.
    pub async fn post(
        &mut self,
        route: &str,
        content_type: &'static str,
        body: Bytes,
    ) -> Result<Bytes, Failure> {
        let call = async {
            match &mut self.wire {
                Wire::Grpc(client) => client.call(route, body).await,
                Wire::Http(client) => client.post(route, content_type, body).await,
            }
        };
        // tonic panics on a status whose details are not base64.
        let malformed = || Failure { message: "the reply is malformed".into(), retry: Retry::WithBackOff };
        let call =
            AssertUnwindSafe(call).catch_unwind().map(|result| result.unwrap_or_else(|_| Err(malformed())));
        let late =
            || Failure { message: format!("no reply in {:?}", self.timeout), retry: Retry::WithBackOff };
        let result = tokio::time::timeout(self.timeout, call).await.unwrap_or_else(|_| Err(late()));
        result.map_err(|Failure { message, retry }| {
            let hint = if message.contains("corrupt message") {
                " (for a server without TLS, set `tls: { insecure: true }` or use http://)"
            } else {
                ""
            };
            Failure { message: self.fit_for_log(&message) + hint, retry }
        })
    }

    /// Makes a server's message safe to log. It may be long, hold terminal escapes, or quote a secret that it
    /// was sent.
    pub fn fit_for_log(&self, text: &str) -> String {
        let text = self.secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret, "***"));
        let mut text = text.trim().to_owned();
        if text.len() > MAX_MESSAGE_BYTES {
            // Pyroscope gives its reason after all of a profile's labels.
            let [start, end] = [MAX_MESSAGE_BYTES / 2, text.len() - MAX_MESSAGE_BYTES / 2];
            text.replace_range(text.floor_char_boundary(start)..text.ceil_char_boundary(end), " … ");
        }
        stacktap_model::clean_text(text.as_bytes())
    }
}

/// `google.rpc.Status`, which both protocols use for errors.
#[derive(prost::Message)]
struct RpcStatus {
    #[prost(string, tag = "2")]
    message: String,
    #[prost(message, repeated, tag = "3")]
    details: Vec<Detail>,
}

#[derive(prost::Message)]
struct Detail {
    #[prost(string, tag = "1")]
    type_url: String,
    #[prost(bytes = "vec", tag = "2")]
    value: Vec<u8>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_has_no_part_that_could_hold_a_secret() {
        for (protocol, endpoint, origin) in [
            (Protocol::Grpc, "collector:4317", "collector:4317"),
            (Protocol::Grpc, "unix:///run/otel.sock", "unix:///run/otel.sock"),
            (Protocol::Http, "https://[::1]:4318/secret/v1#secret", "https://[::1]:4318"),
            (Protocol::Http, "http://collector#secret", "http://collector"),
            (Protocol::Http, "http://user:secret@collector", ""),
        ] {
            assert_eq!(ClientOptions::new(protocol, endpoint).origin(), origin);
        }
    }
}
