//! Unary gRPC calls with messages that are already encoded, and OTLP's rules for which statuses are retried.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use http::{HeaderMap, Uri};
use prost::Message;
use tonic::client::Grpc;
use tonic::codec::{Codec, CompressionEncoding, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

use super::connector::Connector;
use super::{ClientOptions, Compression, MAX_REPLY_BYTES, RpcStatus, SetupError, USER_AGENT};
use crate::retry::{Failure, Retry, root_cause};

#[derive(Clone)]
pub struct Client {
    endpoint: Endpoint,
    connector: Connector,
    compression: Option<CompressionEncoding>,
    /// Kept only after a reply: a connection that has hung would otherwise be used again.
    connection: Option<Grpc<Channel>>,
    metadata: MetadataMap,
    timeout: Duration,
}

impl Client {
    pub fn new(
        options: &ClientOptions,
        uri: Uri,
        headers: HeaderMap,
        connector: Connector,
    ) -> Result<Self, SetupError> {
        let endpoint =
            Endpoint::from(uri).user_agent(USER_AGENT).or(Err(SetupError::Header("user-agent".into())))?;
        Ok(Self {
            endpoint: endpoint.connect_timeout(options.timeout),
            connector,
            compression: match options.compression {
                Compression::Gzip => Some(CompressionEncoding::Gzip),
                Compression::Zstd => Some(CompressionEncoding::Zstd),
                Compression::None => None,
            },
            connection: None,
            metadata: MetadataMap::from_headers(headers),
            timeout: options.timeout,
        })
    }

    fn connect(&self) -> Grpc<Channel> {
        let connector = self.connector.clone();
        let channel = self
            .endpoint
            .connect_with_connector_lazy(tower::service_fn(move |_: Uri| connector.clone().connect()));
        // The Collector compresses its reply as the request was compressed.
        let grpc = Grpc::new(channel).max_decoding_message_size(MAX_REPLY_BYTES);
        self.compression.into_iter().fold(grpc, |grpc, way| grpc.send_compressed(way).accept_compressed(way))
    }

    pub async fn call(&mut self, method: &str, body: Bytes) -> Result<Bytes, Failure> {
        let mut request = tonic::Request::from_parts(self.metadata.clone(), tonic::Extensions::new(), body);
        request.set_timeout(self.timeout);
        let method = method.parse().map_err(|_| Failure::lasting("no gRPC method"))?;
        let mut grpc = self.connection.take().unwrap_or_else(|| self.connect());
        grpc.ready().await.map_err(|error| Failure::passing(&error))?;
        let reply = grpc.unary(request, method, Encoded).await.map_err(|status| failure(&status))?;
        self.connection = Some(grpc);
        Ok(reply.into_inner())
    }
}

fn failure(status: &Status) -> Failure {
    let transport = std::error::Error::source(status);
    let cause = transport.map_or_else(|| status.message().into(), root_cause);
    let asked = retry_delay(status.details());
    let may_retry = match status.code() {
        // tonic uses this code for a reply that is too large, which OTLP says must not be retried.
        Code::OutOfRange => !cause.contains("decoded message length too large"),
        Code::Cancelled | Code::DeadlineExceeded | Code::Aborted | Code::Unavailable | Code::DataLoss => true,
        Code::ResourceExhausted => asked.is_some(),
        _ => false,
    };
    let retry = match asked {
        _ if !may_retry && transport.is_none() => Retry::Never,
        Some(delay) => Retry::After(delay),
        None => Retry::WithBackOff,
    };
    Failure { message: format!("{:?}: {cause}", status.code()), retry }
}

#[derive(Message)]
struct RetryInfo {
    #[prost(message, optional, tag = "1")]
    retry_delay: Option<ProtoDuration>,
}

#[derive(Message)]
struct ProtoDuration {
    #[prost(int64, tag = "1")]
    seconds: i64,
    #[prost(int32, tag = "2")]
    nanos: i32,
}

fn retry_delay(details: &[u8]) -> Option<Duration> {
    let details = RpcStatus::decode(details).ok()?.details;
    let info = details.iter().find(|detail| detail.type_url.ends_with("/google.rpc.RetryInfo"))?;
    let delay = RetryInfo::decode(&*info.value).ok()?.retry_delay.unwrap_or_default();
    Some(Duration::new(delay.seconds.max(0) as u64, delay.nanos.max(0) as u32))
}

/// The codec for messages that are already encoded.
struct Encoded;

impl Codec for Encoded {
    type Encode = Bytes;
    type Decode = Bytes;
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
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, bytes: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(bytes.copy_to_bytes(bytes.remaining())))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::transport::Detail;

    fn with_retry_info(code: Code, seconds: i64, nanos: i32) -> Status {
        let value = RetryInfo { retry_delay: Some(ProtoDuration { seconds, nanos }) }.encode_to_vec();
        let details = vec![Detail { type_url: "type.googleapis.com/google.rpc.RetryInfo".into(), value }];
        Status::with_details(code, "", RpcStatus { message: String::new(), details }.encode_to_vec().into())
    }

    #[test]
    fn exactly_the_codes_of_the_specification_are_retried() {
        let codes = || (1..=16).map(Code::from_i32);
        let retried = codes().filter(|&code| failure(&Status::new(code, "")).retry != Retry::Never);
        assert_eq!(retried.map(i32::from).collect::<Vec<_>>(), [1, 4, 10, 11, 14, 15]);
        let asked = Retry::After(Duration::from_millis(7500));
        let delayed = codes().filter(|&code| failure(&with_retry_info(code, 7, 500_000_000)).retry == asked);
        assert_eq!(delayed.map(i32::from).collect::<Vec<_>>(), [1, 4, 8, 10, 11, 14, 15]);
    }

    proptest! {
        #![proptest_config(stacktap_formats::testing::seeded())]

        #[test]
        fn any_delay_is_read(seconds: i64, nanos: i32) {
            let delay = retry_delay(with_retry_info(Code::Unavailable, seconds, nanos).details());
            prop_assert!(delay.is_some_and(|delay| delay.as_secs() >= seconds.max(0) as u64));
        }
    }
}
