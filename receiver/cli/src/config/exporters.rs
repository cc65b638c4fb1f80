//! The `exporters` block.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use stacktap_export::{
    Backend, Budget, ClientOptions, Compression, ExporterOptions, FileFormat, FileOptions, Protocol,
    SetupError,
};

use super::MIB;
use super::client::{Headers, RetryOnFailure, SendingQueue, Tls};
use super::components::Component;
use super::environment;
use super::extensions::Extensions;
use super::mistake::{Location, Mistake, Notes};
use super::quantity::{Bytes, Count, CountOrZero, Limit, RequestBytes};
use super::reader::{Located, Reader};
use super::substitution::Variables;
use super::value::{Mebibytes, Value, choice, or};
use super::viewer::Viewer;

#[derive(Clone)]
pub enum ExporterConfig {
    Queued(Box<ExporterOptions>),
    Direct(Direct),
}

/// An exporter that takes a profile at once, with no queue. A reload keeps it if its settings are unchanged.
#[derive(Clone, PartialEq)]
pub enum Direct {
    /// Logs a summary of each profile.
    Debug(Verbosity),
    Viewer(Box<stacktap_viewer::LiveOptions>),
}

pub enum Exporter {
    Server(Kind, Box<Server>),
    /// OTLP, to where the standard variables say.
    FromVariables(Box<Server>),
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

/// What an exporter takes from outside its own block.
pub struct Surroundings<'a> {
    /// The time between profiles.
    pub interval: Duration,
    pub extensions: &'a Extensions<'a>,
    pub variables: Variables<'a>,
    pub notes: &'a Notes,
}

impl Component for Exporter {
    const NOUN: &str = "exporter";
    const TYPES: &[&str] =
        &["otlp_grpc", "otlp_http", "otlp_env", "pyroscope", "coroot", "file", "debug", "viewer"];
    const OTHERWISE: &str = "for any other, send OTLP to a Collector that has it";

    fn read(kind: &str, _: Location, keys: Reader<'_>) -> Result<Option<Self>, Mistake> {
        Ok(Some(match kind {
            // The Collector still takes the older names too.
            "otlp_grpc" | "otlp" => Self::Server(Kind::OtlpGrpc, keys.read()?),
            "otlp_http" | "otlphttp" => Self::Server(Kind::OtlpHttp, keys.read()?),
            "otlp_env" => {
                keys.own_entries(kind, &DELIVERY_KEYS)?;
                Self::FromVariables(keys.read()?)
            }
            "pyroscope" => Self::Server(Kind::Pyroscope, keys.read()?),
            "coroot" => Self::Server(Kind::Coroot, keys.read()?),
            "file" => Self::File(keys.read()?),
            "debug" => Self::Direct(Direct::Debug(or(keys.read::<Debug>()?.verbosity, Verbosity::Normal))),
            "viewer" => Self::Direct(Direct::Viewer(Viewer::into_options(keys.read()?).into())),
            _ => return Ok(None),
        }))
    }
}

impl Exporter {
    pub fn into_config(
        self,
        location: Location,
        around: &Surroundings<'_>,
    ) -> Result<ExporterConfig, Mistake> {
        let options = match self {
            Self::Server(kind, mut server) => {
                let backend = server.take_backend(kind, location)?;
                server.into_options(backend, around)?
            }
            Self::FromVariables(server) => {
                let backend = environment::named_backend(around.variables);
                server.into_options(backend.map_err(|error| Mistake::at(location, error))?, around)?
            }
            Self::File(file) => ExporterOptions::new(Backend::File(file.into_options(location)?)),
            Self::Direct(direct) => return Ok(ExporterConfig::Direct(direct)),
        };
        Ok(ExporterConfig::Queued(Box::new(options)))
    }
}

#[derive(Deserialize)]
struct Debug {
    verbosity: Option<Value<Verbosity>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verbosity {
    /// A line for each event.
    Basic,
    /// Also the hottest functions.
    Normal,
    /// Also each resource's attributes.
    Detailed,
}

choice!(
    Verbosity,
    in any case,
    "`basic`, `normal` or `detailed`",
    "basic" => Self::Basic,
    "normal" => Self::Normal,
    "detailed" => Self::Detailed
);

struct Encoding;

choice!(Encoding, "`proto`, the only encoding", "proto" => Self);
choice!(FileFormat, "`otlp`, `pprof` or `folded`", "otlp" | "proto" => Self::Otlp, "pprof" => Self::Pprof, "folded" => Self::Folded);

type Placed<T> = Option<Located<Value<T>>>;

/// The keys of [`Server`] that no standard variable covers.
const DELIVERY_KEYS: [&str; 4] =
    ["retry_on_failure", "sending_queue", "max_request_bytes", "max_bytes_per_interval"];

#[derive(Deserialize)]
pub struct Server {
    endpoint: Placed<String>,
    tls: Option<Tls>,
    headers: Option<Located<Headers>>,
    basic_auth: Option<BasicAuth>,
    timeout: Option<Value<Limit>>,
    proxy_url: Placed<String>,
    retry_on_failure: Option<RetryOnFailure>,
    sending_queue: Option<SendingQueue>,
    max_request_bytes: Option<Value<RequestBytes>>,
    max_bytes_per_interval: Option<Value<Bytes>>,
    compression: Placed<Compression>,
    profiles_endpoint: Placed<String>,
    encoding: Placed<Encoding>,
    tenant_id: Placed<String>,
    api_key: Placed<String>,
}

#[derive(Deserialize)]
struct BasicAuth {
    username: Value<String>,
    password: Value<String>,
}

impl Server {
    fn check_keys_belong_to(&self, kind: Kind) -> Result<(), Mistake> {
        fn place<T>(key: &Placed<T>) -> Option<Location> {
            key.as_ref().map(|key| key.location)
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

    fn take_backend(&mut self, kind: Kind, location: Location) -> Result<Backend, Mistake> {
        self.check_keys_belong_to(kind)?;
        let (protocol, compression, example) = match kind {
            Kind::OtlpGrpc => (Protocol::Grpc, Compression::Gzip, "localhost:4317"),
            Kind::OtlpHttp => (Protocol::Http, Compression::Gzip, "http://localhost:4318"),
            // A pprof is gzipped already.
            Kind::Pyroscope => (Protocol::Http, Compression::None, "http://pyroscope:4040"),
            Kind::Coroot => (Protocol::Http, Compression::None, "http://coroot:8080"),
        };
        let whole_url = self.profiles_endpoint.take().filter(|url| !url.value.0.is_empty());
        let is_whole_url = whole_url.is_some();
        let endpoint = whole_url.or(self.endpoint.take());
        let endpoint = endpoint
            .ok_or_else(|| Mistake::at(location, format!("expected an `endpoint`, such as `{example}`")))?;
        let headers_location = self.headers.as_ref().map_or(location, |headers| headers.location);
        let proxy_location = self.proxy_url.as_ref().map_or(location, |url| url.location);
        let text = |key: Placed<String>| key.map(|key| key.value.0).filter(|text| !text.is_empty());

        let mut client = ClientOptions::new(protocol, endpoint.value.0.trim());
        if protocol == Protocol::Grpc {
            client.endpoint = without_resolver(&client.endpoint)
                .map_err(|problem| Mistake::at(endpoint.location, problem))?;
        }
        client.tls = self.tls.take().unwrap_or_default().into_options(location)?;
        client.headers = self.headers.take().map(|headers| headers.value.0).unwrap_or_default();
        client.headers.extend(text(self.tenant_id.take()).map(|id| ("x-scope-orgid".into(), id)));
        client.headers.extend(text(self.api_key.take()).map(|key| ("x-api-key".into(), key)));
        client.basic_auth = self.basic_auth.take().map(|given| (given.username.0, given.password.0));
        client.compression = self.compression.take().map_or(compression, |given| given.value.0);
        client.timeout = or(self.timeout.take(), Limit(Some(client.timeout))).timeout();
        client.proxy_url = text(self.proxy_url.take());
        client.check().map_err(|error| match error {
            SetupError::Endpoint(_) => Mistake::at(endpoint.location, error),
            SetupError::Header(_) if headers_location.is_secret() => {
                Mistake::at(headers_location, SetupError::Header("…".into()))
            }
            SetupError::Header(_) => Mistake::at(headers_location, error),
            SetupError::Proxy => Mistake::at(proxy_location, error),
            _ => Mistake::at(location, error),
        })?;

        let is_plain =
            protocol == Protocol::Grpc && client.tls.insecure && !client.endpoint.starts_with("https:");
        if is_plain && client.tls.ca.is_some() {
            tracing::warn!("`tls.insecure` switches TLS off, though the Collector would use it beside a CA");
        }

        Ok(match kind {
            Kind::OtlpGrpc | Kind::OtlpHttp => Backend::Otlp { client, is_whole_url },
            Kind::Pyroscope => Backend::Pyroscope(client),
            Kind::Coroot => Backend::Coroot(client),
        })
    }

    fn into_options(self, backend: Backend, around: &Surroundings<'_>) -> Result<ExporterOptions, Mistake> {
        let interval = around.interval;
        let budget = self.max_bytes_per_interval.map(|Value(Bytes(bytes))| Budget {
            bytes: bytes as usize,
            interval,
            users: 1,
        });
        let mut options = ExporterOptions { interval, budget, ..ExporterOptions::new(backend) };
        options.retry = self.retry_on_failure.unwrap_or_default().into_options();
        self.sending_queue.unwrap_or_default().apply(&mut options, around.extensions, around.notes)?;
        // A request must leave the queue room for another, or a large batch would be dropped whole.
        let limit = or(self.max_request_bytes, RequestBytes(options.max_request_bytes)).0;
        options.max_request_bytes = limit.min(options.queue.memory_bytes as usize / 2);
        Ok(options)
    }
}

/// Removes gRPC's `dns:///` or `passthrough:///`. stacktap always looks the host up as the system does, so
/// they change nothing.
pub fn without_resolver(endpoint: &str) -> Result<String, &'static str> {
    let resolvers = ["dns:///", "dns://", "passthrough:///"];
    match resolvers.iter().find_map(|resolver| endpoint.strip_prefix(resolver)) {
        Some(rest) if rest.contains('/') => {
            Err("stacktap asks only the system's DNS servers: expected `dns:///host:port`")
        }
        rest => Ok(match rest.unwrap_or(endpoint) {
            port if port.starts_with(':') => format!("localhost{port}"),
            target => target.into(),
        }),
    }
}

#[derive(Deserialize)]
pub struct File {
    path: Option<Value<PathBuf>>,
    format: Option<Value<FileFormat>>,
    rotation: Option<Rotation>,
}

#[derive(Default, Deserialize)]
struct Rotation {
    max_megabytes: Option<Value<Mebibytes>>,
    max_age: Option<Value<Duration>>,
    max_backups: Option<Value<Count>>,
    max_days: Option<Value<CountOrZero>>,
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
            max_backup_age: Some(or(rotation.max_days, CountOrZero(0)).0)
                .filter(|&days| days > 0)
                .map(|days| Duration::from_secs(86_400) * days.min(100_000)),
        })
    }
}
