//! The keys that say how to reach a server, and how to queue and retry for it.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_saphyr::{Location, Spanned};
use stacktap_export::{Pem, QueueOptions, RetryOptions, StorageOptions, TlsOptions, TlsVersion};

use super::MIB;
use super::file::Mistake;
use super::quantity::{Bytes, Consumers, Fraction, Limit, Multiplier};
use super::value::{Mebibytes, Value, choice, or};

choice!(TlsVersion, "`1.2` or `1.3`", "1.2" => Self::V1_2, "1.3" => Self::V1_3);

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    insecure: Option<Value<bool>>,
    insecure_skip_verify: Option<Value<bool>>,
    ca_file: Option<Value<PathBuf>>,
    ca_pem: Option<Value<String>>,
    include_system_ca_certs_pool: Option<Value<bool>>,
    cert_file: Option<Value<PathBuf>>,
    cert_pem: Option<Value<String>>,
    key_file: Option<Value<PathBuf>>,
    key_pem: Option<Value<String>>,
    server_name_override: Option<Value<String>>,
    min_version: Option<Value<TlsVersion>>,
    max_version: Option<Value<TlsVersion>>,
}

impl Tls {
    pub fn into_options(self, location: Location) -> Result<TlsOptions, Mistake> {
        let pem = |name: &str, file: Option<Value<PathBuf>>, text: Option<Value<String>>| match (file, text) {
            (Some(_), Some(_)) => {
                Err(Mistake::at(location, format!("expected `{name}_file` or `{name}_pem`, not both")))
            }
            (Some(Value(path)), None) if path.to_string_lossy().contains("-----BEGIN") => Err(Mistake::at(
                location,
                format!("expected a path in `{name}_file`, found PEM: use `{name}_pem`"),
            )),
            (Some(Value(path)), None) => {
                // Not an error: a file is often checked on another machine than the one it is for.
                if matches!(path.try_exists(), Ok(false)) {
                    tracing::warn!("{} does not exist here", path.display());
                }
                Ok(Some(Pem::File(path)))
            }
            (None, text) => Ok(text.map(|text| Pem::Text(text.0))),
        };
        Ok(TlsOptions {
            insecure: or(self.insecure, false),
            insecure_skip_verify: or(self.insecure_skip_verify, false),
            ca: pem("ca", self.ca_file, self.ca_pem)?,
            include_system_ca_certs_pool: or(self.include_system_ca_certs_pool, false),
            cert: pem("cert", self.cert_file, self.cert_pem)?,
            key: pem("key", self.key_file, self.key_pem)?,
            server_name_override: self.server_name_override.map(|name| name.0),
            min_version: self.min_version.map(|version| version.0),
            max_version: self.max_version.map(|version| version.0),
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RetryOnFailure {
    enabled: Option<Value<bool>>,
    initial_interval: Option<Value<Duration>>,
    max_interval: Option<Value<Duration>>,
    max_elapsed_time: Option<Value<Limit>>,
    multiplier: Option<Value<Multiplier>>,
    randomization_factor: Option<Value<Fraction>>,
}

impl RetryOnFailure {
    pub fn into_options(self) -> RetryOptions {
        let default = RetryOptions::default();
        RetryOptions {
            enabled: or(self.enabled, default.enabled),
            initial_interval: or(self.initial_interval, default.initial_interval),
            max_interval: or(self.max_interval, default.max_interval),
            max_elapsed_time: or(self.max_elapsed_time, Limit(default.max_elapsed_time)).0,
            multiplier: or(self.multiplier, Multiplier(default.multiplier)).0,
            randomization_factor: or(self.randomization_factor, Fraction(default.randomization_factor)).0,
        }
    }
}

struct Sizer;

choice!(Sizer, "`bytes`, the only measure of the queue", "bytes" => Self);

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SendingQueue {
    pub num_consumers: Option<Value<Consumers>>,
    sizer: Option<Value<Sizer>>,
    queue_size: Option<Spanned<Value<Bytes>>>,
    storage: Option<Storage>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Storage {
    directory: Value<PathBuf>,
    size_mib: Option<Value<Mebibytes>>,
}

impl SendingQueue {
    pub fn into_options(self) -> Result<QueueOptions, Mistake> {
        if let (Some(size), None) = (&self.queue_size, self.sizer) {
            // In the Collector it would count requests.
            return Err(Mistake::at(size.referenced, "expected `sizer: bytes` beside `queue_size`"));
        }
        Ok(QueueOptions {
            memory_bytes: self.queue_size.map_or(QueueOptions::default().memory_bytes, |size| size.value.0.0),
            storage: self.storage.map(|storage| StorageOptions {
                directory: storage.directory.0,
                size_bytes: or(storage.size_mib, Mebibytes(256 * MIB)).0,
            }),
        })
    }
}

pub struct Headers(pub Vec<(String, String)>);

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
