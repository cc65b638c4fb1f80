//! HTTP/1.1 POST over a persistent connection, and OTLP's rules for which statuses are retried.

use std::io::{self, Read, Write};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Uri, header, response};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::client::conn::http1;
use prost::Message;
use tokio::task::JoinSet;

use super::connector::Connector;
use super::{ClientOptions, Compression, MAX_REPLY_BYTES, RpcStatus, USER_AGENT};
use crate::retry::{Failure, Retry};

pub struct Client {
    connector: Connector,
    /// What a request's target starts with.
    base: String,
    headers: HeaderMap,
    compression: Compression,
    pub on_status_500: Retry,
    /// Kept only after a whole reply.
    connection: Option<Connection>,
}

struct Connection {
    sender: http1::SendRequest<Full<Bytes>>,
    /// Dropping it closes the socket.
    _task: JoinSet<hyper::Result<()>>,
}

impl Clone for Client {
    fn clone(&self) -> Self {
        let (connector, base, headers) = (self.connector.clone(), self.base.clone(), self.headers.clone());
        Self { connector, base, headers, connection: None, ..*self }
    }
}

impl Client {
    pub fn new(options: &ClientOptions, uri: Uri, mut headers: HeaderMap, connector: Connector) -> Self {
        let encoding = match options.compression {
            Compression::Gzip => Some("gzip"),
            Compression::Zstd => Some("zstd"),
            Compression::None => None,
        };
        let defaults = [
            (header::HOST, uri.authority().and_then(|authority| authority.as_str().parse().ok())),
            (header::USER_AGENT, Some(HeaderValue::from_static(USER_AGENT))),
            (header::CONTENT_ENCODING, encoding.map(HeaderValue::from_static)),
            (header::PROXY_AUTHORIZATION, connector.forwarding().flatten().cloned()),
        ];
        for (name, value) in defaults.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            headers.entry(name).or_insert(value);
        }
        let base = if connector.forwarding().is_some() { uri.to_string() } else { uri.path().to_owned() };
        Self {
            connector,
            base,
            headers,
            compression: options.compression,
            on_status_500: Retry::Never,
            connection: None,
        }
    }

    async fn connection(&mut self) -> Result<Connection, Failure> {
        if let Some(mut kept) = self.connection.take()
            && kept.sender.ready().await.is_ok()
        {
            return Ok(kept);
        }
        let stream = self.connector.clone().connect().await.map_err(|error| Failure::passing(&*error))?;
        let (sender, connection) =
            http1::handshake(stream).await.map_err(|error| Failure::passing(&error))?;
        Ok(Connection { sender, _task: JoinSet::from_iter([connection]) })
    }

    pub async fn post(
        &mut self,
        route: &str,
        content_type: &'static str,
        body: Bytes,
    ) -> Result<Bytes, Failure> {
        let mut connection = self.connection().await?;
        let base = if route.is_empty() { &self.base } else { self.base.trim_end_matches('/') };
        let body = compress(self.compression, body).map_err(|error| Failure::passing(&error))?;
        let request = Request::post(format!("{base}{route}")).body(Full::new(body));
        let mut request = request.map_err(|error| Failure::lasting(error.to_string()))?;
        *request.headers_mut() = self.headers.clone();
        request.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));

        let reply =
            connection.sender.send_request(request).await.map_err(|error| Failure::passing(&error))?;
        let (head, body) = reply.into_parts();
        let body = match Limited::new(body, MAX_REPLY_BYTES).collect().await {
            Ok(body) => body.to_bytes(),
            Err(error) if error.is::<LengthLimitError>() => {
                return Err(Failure::lasting("the reply exceeds 4 MiB"));
            }
            // The status already says what became of the request. Sending it again could double its samples.
            Err(_) => return outcome(&head, Bytes::new(), self.on_status_500),
        };
        self.connection = Some(connection);
        outcome(&head, body, self.on_status_500)
    }
}

fn compress(compression: Compression, body: Bytes) -> io::Result<Bytes> {
    match compression {
        Compression::None => Ok(body),
        Compression::Zstd => zstd::bulk::compress(&body, 0).map(Bytes::from),
        Compression::Gzip => gzip(&body).map(Bytes::from),
    }
}

pub fn gzip(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    gzip.write_all(bytes)?;
    gzip.finish()
}

pub fn gunzip(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    flate2::read::GzDecoder::new(bytes).take(MAX_REPLY_BYTES as u64).read_to_end(&mut plain).map(|_| plain)
}

fn outcome(head: &response::Parts, body: Bytes, on_status_500: Retry) -> Result<Bytes, Failure> {
    let text_of = |name| head.headers.get(name).and_then(|value: &HeaderValue| value.to_str().ok());
    let is_packed = text_of(header::CONTENT_ENCODING) == Some("gzip");
    let body = if is_packed { gunzip(&body).unwrap_or_default().into() } else { body };
    if head.status.is_success() {
        return Ok(body);
    }
    let is_protobuf = text_of(header::CONTENT_TYPE) == Some("application/x-protobuf");
    let status = is_protobuf.then(|| RpcStatus::decode(&*body).ok()).flatten();
    let text = status.map_or_else(|| String::from_utf8_lossy(&body).into_owned(), |status| status.message);
    let asked = text_of(header::RETRY_AFTER).and_then(|text| retry_after(text, SystemTime::now()));
    let retry = match head.status.as_u16() {
        429 | 502..=504 => asked.map_or(Retry::WithBackOff, Retry::After),
        500 => on_status_500,
        _ => Retry::Never,
    };
    Err(Failure { message: format!("HTTP {}: {text}", head.status), retry })
}

fn retry_after(text: &str, now: SystemTime) -> Option<Duration> {
    let date = || Some(httpdate::parse_http_date(text).ok()?.duration_since(now).unwrap_or_default());
    text.parse().ok().map(Duration::from_secs).or_else(date)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_the_statuses_of_the_specification_are_retried() {
        let is_retried = |&status: &u16| {
            let head = http::Response::builder().status(status).body(()).unwrap().into_parts().0;
            outcome(&head, Bytes::new(), Retry::Never).is_err_and(|failure| failure.retry != Retry::Never)
        };
        assert_eq!((100..600).filter(is_retried).collect::<Vec<_>>(), [429, 502, 503, 504]);
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(60);
        let texts = ["7", "Thu, 01 Jan 1970 00:01:30 GMT", "Thu, 01 Jan 1970 00:00:01 GMT", "-1", "soon"];
        let seconds = texts.map(|text| retry_after(text, now).map(|delay| delay.as_secs()));
        assert_eq!(seconds, [Some(7), Some(30), Some(0), None, None]);
    }
}
