//! The `exporters` block. The part of an id before `/` says which keys it takes.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_saphyr::{Location, Spanned};
use stacktap_export::{Compression, ExporterOptions, GrpcOptions, SetupError, TlsOptions};

use super::file::Mistake;
use super::value::Value;
use super::viewer::Viewer;

#[derive(Default)]
pub struct Exporters(
    Vec<(Spanned<String>, Option<OtlpGrpc>)>,
    pub Vec<(String, stacktap_viewer::LiveOptions)>,
);

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct OtlpGrpc {
    endpoint: Option<Spanned<Value<String>>>,
    tls: Option<Tls>,
    headers: Option<Spanned<Headers>>,
    compression: Option<Value<Compression>>,
    timeout: Option<Value<Duration>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Tls {
    insecure: Option<Value<bool>>,
    ca_file: Option<Value<PathBuf>>,
    cert_file: Option<Value<PathBuf>>,
    key_file: Option<Value<PathBuf>>,
    server_name_override: Option<Value<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Debug {}

struct Headers(Vec<(String, String)>);

impl Exporters {
    pub fn into_options(self) -> Result<Vec<(String, ExporterOptions)>, Mistake> {
        let options = |(id, grpc): (Spanned<String>, Option<OtlpGrpc>)| match grpc {
            Some(grpc) => Ok((id.value, ExporterOptions::OtlpGrpc(grpc.into_options(id.referenced)?))),
            None => Ok((id.value, ExporterOptions::Debug)),
        };
        self.0.into_iter().map(options).collect()
    }
}

impl OtlpGrpc {
    fn into_options(self, location: Location) -> Result<GrpcOptions, Mistake> {
        let endpoint = self
            .endpoint
            .ok_or_else(|| Mistake::at(location, "expected an `endpoint`, such as `localhost:4317`"))?;
        let headers_location = self.headers.as_ref().map_or(location, |headers| headers.referenced);
        let tls = self.tls.unwrap_or_default();
        let options = GrpcOptions {
            endpoint: endpoint.value.0,
            tls: TlsOptions {
                insecure: tls.insecure.is_some_and(|value| value.0),
                ca_file: tls.ca_file.map(|value| value.0),
                cert_file: tls.cert_file.map(|value| value.0),
                key_file: tls.key_file.map(|value| value.0),
                server_name_override: tls.server_name_override.map(|value| value.0),
            },
            headers: self.headers.map(|headers| headers.value.0).unwrap_or_default(),
            compression: self.compression.map(|value| value.0).unwrap_or_default(),
            timeout: self.timeout.map_or(Duration::from_secs(5), |value| value.0),
        };
        // Not an error: a file is often checked on another machine than the one it is for.
        let files = [&options.tls.ca_file, &options.tls.cert_file, &options.tls.key_file];
        for path in files.into_iter().flatten().filter(|path| matches!(path.try_exists(), Ok(false))) {
            tracing::warn!("{} does not exist here", path.display());
        }
        options.check().map_err(|error| match error {
            SetupError::Endpoint => Mistake::at(endpoint.referenced, error),
            SetupError::Header(_) => Mistake::at(headers_location, error),
            _ => Mistake::at(location, error),
        })?;
        Ok(options)
    }
}

impl<'de> Deserialize<'de> for Exporters {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Exporters {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a mapping of exporters")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(id) = map.next_key::<Spanned<String>>()? {
            let settings = match id.value.split('/').next().unwrap_or_default() {
                // The Collector still takes the older name too.
                "otlp_grpc" | "otlp" => Some(map.next_value::<Option<OtlpGrpc>>()?.unwrap_or_default()),
                "debug" => map.next_value::<Option<Debug>>().map(|_| None)?,
                "viewer" => {
                    self.1.push((
                        id.value,
                        map.next_value::<Option<Viewer>>()?.unwrap_or_default().into_options(),
                    ));
                    continue;
                }
                other => return Err(de::Error::unknown_field(other, &["otlp_grpc", "debug", "viewer"])),
            };
            self.0.push((id, settings));
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Headers {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Headers {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a mapping of headers, or a list of `name` and `value` pairs")
    }

    /// The default would repeat the text, which may be a secret.
    fn visit_str<E: de::Error>(self, _: &str) -> Result<Self, E> {
        Err(E::invalid_type(de::Unexpected::Other("text"), &self))
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, Value(value))) = map.next_entry()? {
            self.0.push((name, value));
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Header {
            name: Value<String>,
            value: Value<String>,
        }

        while let Some(Header { name, value }) = list.next_element()? {
            self.0.push((name.0, value.0));
        }
        Ok(self)
    }
}
