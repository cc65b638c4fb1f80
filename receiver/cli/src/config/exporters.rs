//! The `exporters` block.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use serde::de::{self, MapAccess};
use serde_saphyr::{Location, Spanned};
use stacktap_export::{
    Backend, Budget, ClientOptions, Compression, ExporterOptions, FileFormat, FileOptions, Protocol,
    SetupError,
};

use super::MIB;
use super::client::{Headers, RetryOnFailure, SendingQueue, Tls};
use super::components::{Component, keys};
use super::file::Mistake;
use super::quantity::{Bytes, Consumers, Count, RequestBytes};
use super::value::{Mebibytes, Value, choice, or};
use super::viewer::Viewer;

#[derive(Clone)]
pub enum ExporterConfig {
    Queued(Box<ExporterOptions>),
    Direct(Direct),
}

/// An exporter that takes a profile at once, with no queue. A reload keeps it if it is equal.
#[derive(Clone, PartialEq)]
pub enum Direct {
    /// Logs each profile's hottest functions.
    Debug,
    Viewer(Box<stacktap_viewer::LiveOptions>),
}

pub enum Exporter {
    Server(Kind, Box<Server>),
    File(File),
    Direct(Direct),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    OtlpGrpc,
    OtlpHttp,
    Pyroscope,
    Coroot,
}

impl Component for Exporter {
    fn read<'de, A: MapAccess<'de>>(kind: &str, map: &mut A) -> Result<Self, A::Error> {
        const KINDS: &[&str] = &["otlp_grpc", "otlp_http", "pyroscope", "coroot", "file", "debug", "viewer"];
        Ok(match kind {
            // The Collector still takes the older names too.
            "otlp_grpc" | "otlp" => Self::Server(Kind::OtlpGrpc, keys(map)?),
            "otlp_http" | "otlphttp" => Self::Server(Kind::OtlpHttp, keys(map)?),
            "pyroscope" => Self::Server(Kind::Pyroscope, keys(map)?),
            "coroot" => Self::Server(Kind::Coroot, keys(map)?),
            "file" => Self::File(keys(map)?),
            "debug" => keys(map).map(|NoKeys {}| Self::Direct(Direct::Debug))?,
            "viewer" => Self::Direct(Direct::Viewer(Viewer::into_options(keys(map)?).into())),
            other => return Err(de::Error::unknown_field(other, KINDS)),
        })
    }
}

impl Exporter {
    /// `interval` is the time between profiles.
    pub fn into_config(self, location: Location, interval: Duration) -> Result<ExporterConfig, Mistake> {
        let options = match self {
            Self::Server(kind, server) => {
                let budget = server.max_bytes_per_interval.as_ref().map(|Value(Bytes(bytes))| Budget {
                    bytes: *bytes as usize,
                    interval,
                    users: 1,
                });
                ExporterOptions { spread: interval, budget, ..server.into_options(kind, location)? }
            }
            Self::File(file) => ExporterOptions::new(Backend::File(file.into_options(location)?)),
            Self::Direct(direct) => return Ok(ExporterConfig::Direct(direct)),
        };
        Ok(ExporterConfig::Queued(Box::new(options)))
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct NoKeys {}

struct Encoding;

choice!(Encoding, "`proto`, the only encoding", "proto" => Self);
choice!(FileFormat, "`otlp`, `pprof` or `folded`", "otlp" | "proto" => Self::Otlp, "pprof" => Self::Pprof, "folded" => Self::Folded);

type Located<T> = Option<Spanned<Value<T>>>;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Server {
    endpoint: Located<String>,
    tls: Option<Tls>,
    headers: Option<Spanned<Headers>>,
    basic_auth: Option<BasicAuth>,
    timeout: Option<Value<Duration>>,
    proxy_url: Located<String>,
    retry_on_failure: Option<RetryOnFailure>,
    sending_queue: Option<SendingQueue>,
    max_request_bytes: Option<Value<RequestBytes>>,
    max_bytes_per_interval: Option<Value<Bytes>>,
    compression: Located<Compression>,
    profiles_endpoint: Located<String>,
    encoding: Located<Encoding>,
    tenant_id: Located<String>,
    api_key: Located<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BasicAuth {
    username: Value<String>,
    password: Value<String>,
}

impl Server {
    fn check_keys_belong_to(&self, kind: Kind) -> Result<(), Mistake> {
        fn place<T>(key: &Located<T>) -> Option<Location> {
            key.as_ref().map(|key| key.referenced)
        }
        let is_otlp = matches!(kind, Kind::OtlpGrpc | Kind::OtlpHttp);
        let special = [
            ("compression", place(&self.compression), is_otlp, "`otlp_grpc` and `otlp_http`"),
            ("profiles_endpoint", place(&self.profiles_endpoint), kind == Kind::OtlpHttp, "`otlp_http`"),
            ("encoding", place(&self.encoding), kind == Kind::OtlpHttp, "`otlp_http`"),
            ("tenant_id", place(&self.tenant_id), kind == Kind::Pyroscope, "`pyroscope`"),
            ("api_key", place(&self.api_key), kind == Kind::Coroot, "`coroot`"),
        ];
        special.into_iter().try_for_each(|(key, place, belongs, owners)| match place {
            Some(place) if !belongs => Err(Mistake::at(place, format!("expected `{key}` only in {owners}"))),
            _ => Ok(()),
        })
    }

    fn into_options(self, kind: Kind, location: Location) -> Result<ExporterOptions, Mistake> {
        self.check_keys_belong_to(kind)?;
        let (protocol, compression, example) = match kind {
            Kind::OtlpGrpc => (Protocol::Grpc, Compression::Gzip, "localhost:4317"),
            Kind::OtlpHttp => (Protocol::Http, Compression::Gzip, "http://localhost:4318"),
            // A pprof is gzipped already.
            Kind::Pyroscope => (Protocol::Http, Compression::None, "http://pyroscope:4040"),
            Kind::Coroot => (Protocol::Http, Compression::None, "http://coroot:8080"),
        };
        let is_whole_url = self.profiles_endpoint.is_some();
        let endpoint = self.profiles_endpoint.or(self.endpoint);
        let endpoint = endpoint
            .ok_or_else(|| Mistake::at(location, format!("expected an `endpoint`, such as `{example}`")))?;
        let headers_location = self.headers.as_ref().map_or(location, |headers| headers.referenced);
        let proxy_location = self.proxy_url.as_ref().map_or(location, |url| url.referenced);
        let text = |key: Located<String>| key.map(|key| key.value.0).filter(|text| !text.is_empty());

        let mut client = ClientOptions::new(protocol, endpoint.value.0);
        client.tls = self.tls.unwrap_or_default().into_options(location)?;
        client.headers = self.headers.map(|headers| headers.value.0).unwrap_or_default();
        client.headers.extend(text(self.tenant_id).map(|id| ("x-scope-orgid".into(), id)));
        client.headers.extend(text(self.api_key).map(|key| ("x-api-key".into(), key)));
        client.basic_auth = self.basic_auth.map(|given| (given.username.0, given.password.0));
        client.compression = self.compression.map_or(compression, |given| given.value.0);
        client.timeout = or(self.timeout, client.timeout);
        client.proxy_url = text(self.proxy_url);
        client.check().map_err(|error| match error {
            SetupError::Endpoint(_) => Mistake::at(endpoint.referenced, error),
            SetupError::Header(_) => Mistake::at(headers_location, error),
            SetupError::Proxy => Mistake::at(proxy_location, error),
            _ => Mistake::at(location, error),
        })?;

        let mut options = ExporterOptions::new(match kind {
            Kind::OtlpGrpc | Kind::OtlpHttp => Backend::Otlp { client, is_whole_url },
            Kind::Pyroscope => Backend::Pyroscope(client),
            Kind::Coroot => Backend::Coroot(client),
        });
        options.retry = self.retry_on_failure.unwrap_or_default().into_options();
        let mut queue = self.sending_queue.unwrap_or_default();
        options.consumers = or(queue.num_consumers.take(), Consumers(options.consumers)).0;
        options.queue = queue.into_options()?;
        // A request must leave the queue room for another, or a large batch would be dropped whole.
        let limit = or(self.max_request_bytes, RequestBytes(options.max_request_bytes)).0;
        options.max_request_bytes = limit.min(options.queue.memory_bytes as usize / 2);
        Ok(options)
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    path: Option<Value<PathBuf>>,
    format: Option<Value<FileFormat>>,
    rotation: Option<Rotation>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rotation {
    max_megabytes: Option<Value<Mebibytes>>,
    max_age: Option<Value<Duration>>,
    max_backups: Option<Value<Count>>,
    max_days: Option<Value<Count>>,
}

impl File {
    fn into_options(self, location: Location) -> Result<FileOptions, Mistake> {
        let path = self.path.ok_or_else(|| Mistake::at(location, "expected a `path`"))?.0;
        let endings =
            [(".otlp", FileFormat::Otlp), (".pb.gz", FileFormat::Pprof), (".folded", FileFormat::Folded)];
        let by_ending = endings.into_iter().find(|(ending, _)| path.to_string_lossy().ends_with(ending));
        let format = self.format.map(|format| format.0).or(by_ending.map(|(_, format)| format));
        let format = format.ok_or_else(|| {
            Mistake::at(location, "expected a `format`, or a path that ends in .otlp, .pb.gz or .folded")
        })?;
        let rotation = self.rotation.unwrap_or_default();
        Ok(FileOptions {
            path,
            format,
            max_bytes: or(rotation.max_megabytes, Mebibytes(10 * MIB)).0,
            max_age: rotation.max_age.map(|age| age.0),
            max_backups: or(rotation.max_backups, Count(100)).0 as usize,
            max_backup_age: rotation.max_days.map(|Value(Count(days))| Duration::from_secs(86_400) * days),
        })
    }
}
