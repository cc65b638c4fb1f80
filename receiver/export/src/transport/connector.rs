//! Opens a connection: TCP or a Unix socket, perhaps through a proxy, perhaps with TLS.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Uri};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tokio_rustls::TlsConnector;
use tower::{BoxError, ServiceExt};

use super::{ClientOptions, Protocol, SetupError};

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[derive(Clone)]
pub struct Connector {
    path: Path,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    timeout: Duration,
}

#[derive(Clone)]
enum Path {
    Socket(PathBuf),
    Direct(Uri),
    /// With `CONNECT`.
    Tunnel(Intercept, Uri),
    /// Plain HTTP is handed to the proxy itself, since few allow `CONNECT` to any port.
    Forward(Intercept),
}

pub fn named_proxy(url: &str) -> Result<Intercept, SetupError> {
    let proxy = Matcher::builder().all(url.to_owned()).build().intercept(&Uri::from_static("http://any"));
    proxy.ok_or(SetupError::Proxy).and_then(supported)
}

fn supported(proxy: Intercept) -> Result<Intercept, SetupError> {
    (proxy.uri().scheme_str() == Some("http")).then_some(proxy).ok_or(SetupError::Proxy)
}

/// As Go reads the variables: loopback is never proxied, and gRPC goes by `HTTPS_PROXY` even without TLS.
fn proxy_from_variables(protocol: Protocol, uri: &Uri, host: &str) -> Option<Intercept> {
    if host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback()) {
        return None;
    }
    let mut parts = uri.clone().into_parts();
    parts.scheme = if protocol == Protocol::Grpc { Some(http::uri::Scheme::HTTPS) } else { parts.scheme };
    Matcher::from_env().intercept(&Uri::from_parts(parts).ok()?)
}

impl Connector {
    pub fn new(options: &ClientOptions, uri: Uri) -> Result<Self, SetupError> {
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_secure = uri.scheme_str() == Some("https");
        let tls = is_secure.then(|| {
            let protocol: &[u8] = if options.protocol == Protocol::Grpc { b"h2" } else { b"http/1.1" };
            let name = options.tls.server_name_override.as_deref().unwrap_or(host).to_owned();
            let name = ServerName::try_from(name).map_err(|error| SetupError::Tls(error.to_string()))?;
            Ok((TlsConnector::from(Arc::new(options.tls.client_config(protocol)?)), name))
        });
        let proxy = match &options.proxy_url {
            Some(url) => Some(named_proxy(url)?),
            None => proxy_from_variables(options.protocol, &uri, host).map(supported).transpose()?,
        };
        let path = match (options.socket_path(), proxy) {
            (Some(socket), _) => Path::Socket(socket.into()),
            (None, None) => Path::Direct(uri),
            (None, Some(proxy)) if options.protocol == Protocol::Http && !is_secure => Path::Forward(proxy),
            (None, Some(proxy)) => Path::Tunnel(proxy, uri),
        };
        Ok(Self { path, tls: tls.transpose()?, timeout: options.timeout })
    }

    /// Whether requests go to a proxy, which needs their whole URL, and with which credentials.
    pub fn forwarding(&self) -> Option<Option<&HeaderValue>> {
        let Path::Forward(proxy) = &self.path else { return None };
        Some(proxy.basic_auth())
    }

    pub async fn connect(self) -> Result<TokioIo<Box<dyn Stream>>, BoxError> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // The timeout is divided among a host's addresses, so that a dead one does not use all of it.
        tcp.set_connect_timeout(Some(self.timeout));
        let stream: Box<dyn Stream> = match self.path {
            Path::Socket(path) => Box::new(UnixStream::connect(path).await?),
            Path::Direct(uri) => Box::new(tcp.oneshot(uri).await?.into_inner()),
            Path::Forward(proxy) => Box::new(tcp.oneshot(proxy.uri().clone()).await?.into_inner()),
            Path::Tunnel(proxy, uri) => {
                let tunnel = Tunnel::new(proxy.uri().clone(), tcp);
                let tunnel = proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
                Box::new(tunnel.oneshot(uri).await?.into_inner())
            }
        };
        Ok(TokioIo::new(match self.tls {
            Some((tls, name)) => Box::new(tls.connect(name, stream).await?),
            None => stream,
        }))
    }
}
