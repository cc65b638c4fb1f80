//! The keys that say how to reach a server, and how to queue and retry for it.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use stacktap_export::{ExporterOptions, Pem, RetryOptions, StorageOptions, TlsOptions, TlsVersion};

use super::MIB;
use super::extensions::Extensions;
use super::mistake::{Location, Mistake, Notes};
use super::quantity::{Bytes, Count, Fraction, Limit, Multiplier};
use super::reader::Located;
use super::value::{FromText, Mebibytes, ShortForm, TextOr, Value, Wait, choice, or};

const MAX_CONSUMERS: usize = 64;

struct Oldest(Option<TlsVersion>);
struct Newest(Option<TlsVersion>);

choice!(
    Oldest,
    "`1.2` or `1.3`",
    "" | "1.0" | "1.1" => Self(None),
    "1.2" => Self(Some(TlsVersion::V1_2)),
    "1.3" => Self(Some(TlsVersion::V1_3))
);
choice!(
    Newest,
    "`1.2` or `1.3`",
    "" => Self(None),
    "1.2" => Self(Some(TlsVersion::V1_2)),
    "1.3" => Self(Some(TlsVersion::V1_3))
);

type Text = Option<Located<Value<String>>>;

#[derive(Default, Deserialize)]
pub struct Tls {
    insecure: Option<Value<bool>>,
    insecure_skip_verify: Option<Value<bool>>,
    ca_file: Text,
    ca_pem: Text,
    include_system_ca_certs_pool: Option<Value<bool>>,
    cert_file: Text,
    cert_pem: Text,
    key_file: Text,
    key_pem: Text,
    server_name_override: Text,
    min_version: Option<Value<Oldest>>,
    max_version: Option<Value<Newest>>,
}

impl Tls {
    pub fn into_options(self, location: Location) -> Result<TlsOptions, Mistake> {
        // Templates write an empty text for a key that is not in use.
        let given = |text: Text| text.filter(|text| !text.value.0.is_empty());
        let pem = |name: &str, file: Text, text: Text| match (given(file), given(text)) {
            (Some(_), Some(_)) => {
                Err(Mistake::at(location, format!("expected `{name}_file` or `{name}_pem`, not both")))
            }
            // The value is PEM text, plain or in base64 as in a Kubernetes Secret. An error about a missing
            // file would print it.
            (Some(path), None)
                if ["-----BEGIN", "LS0tLS1CRUdJT"].iter().any(|pem| path.value.0.contains(pem)) =>
            {
                Err(Mistake::at(
                    location,
                    format!("expected a path in `{name}_file`, found PEM: use `{name}_pem`"),
                ))
            }
            (Some(Located { value: Value(path), location }), None) => {
                // Not an error: a file is often checked on another machine than the one it is for.
                if matches!(std::fs::exists(&path), Ok(false)) {
                    tracing::warn!("the `{name}_file` {} does not exist here", location.quote(&path));
                }
                Ok(Some(Pem::File(path.into())))
            }
            (None, text) => Ok(text.map(|text| Pem::Text(text.value.0))),
        };
        Ok(TlsOptions {
            insecure: or(self.insecure, false),
            insecure_skip_verify: or(self.insecure_skip_verify, false),
            ca: pem("ca", self.ca_file, self.ca_pem)?,
            include_system_ca_certs_pool: or(self.include_system_ca_certs_pool, false),
            cert: pem("cert", self.cert_file, self.cert_pem)?,
            key: pem("key", self.key_file, self.key_pem)?,
            server_name_override: given(self.server_name_override).map(|name| name.value.0),
            min_version: or(self.min_version, Oldest(None)).0,
            max_version: or(self.max_version, Newest(None)).0,
        })
    }
}

#[derive(Default, Deserialize)]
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

#[derive(Clone, Copy, PartialEq)]
enum Sizer {
    Bytes,
    Other,
}

choice!(Sizer, "`bytes`, the only measure of the queue", "bytes" => Self::Bytes, "requests" | "items" => Self::Other);

#[derive(Default, Deserialize)]
pub struct SendingQueue {
    enabled: Option<Located<Value<bool>>>,
    num_consumers: Option<Located<Value<Count>>>,
    sizer: Option<Value<Sizer>>,
    /// This stays text, since its unit depends on `sizer`.
    queue_size: Text,
    storage: Option<Located<TextOr<StorageKeys>>>,
    batch: Option<BatchKeys>,
}

#[derive(Deserialize)]
struct BatchKeys {
    flush_timeout: Option<Value<Wait>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StorageKeys {
    directory: Value<PathBuf>,
    size_mib: Option<Value<Mebibytes>>,
}

impl ShortForm for StorageKeys {
    type Text = String;
    const EXPECTED: &str = "a mapping with `directory`, or the id of a `file_storage` extension";
}

impl SendingQueue {
    pub fn apply(
        self,
        options: &mut ExporterOptions,
        extensions: &Extensions<'_>,
        notes: &Notes,
    ) -> Result<(), Mistake> {
        if let Some(Located { value: Value(false), location }) = self.enabled {
            let reason = "sampling cannot wait for a server, so the default queue in memory stays";
            notes.ignore(location, "sending_queue.enabled: false", reason);
            return Ok(());
        }
        if let Some(Located { value: Value(Count(count)), location }) = self.num_consumers {
            options.consumers = MAX_CONSUMERS.min(count as usize);
            if count as usize > MAX_CONSUMERS {
                notes.ignore(location, "num_consumers", "stacktap uses 64, which is its most");
            }
        }
        if let Some(Located { value: Value(size), location }) = self.queue_size {
            if or(self.sizer, Sizer::Other) != Sizer::Bytes {
                let message = "expected `sizer: bytes` beside `queue_size`, since stacktap cannot count its \
                               queue in requests or items: give a size such as `16MiB`, or remove `queue_size`";
                return Err(Mistake::at(location, message));
            }
            let mistake =
                || Mistake::at(location, format!("with `sizer: bytes`, expected {}", Bytes::EXPECTED));
            options.queue.memory_bytes = Bytes::from_text(size.trim()).ok_or_else(mistake)?.0;
        }
        options.flush_timeout =
            self.batch.and_then(|batch| batch.flush_timeout).map(|Value(Wait(time))| time);
        options.queue.storage =
            self.storage.map(|storage| storage_options(storage, extensions)).transpose()?;
        Ok(())
    }
}

fn storage_options(
    storage: Located<TextOr<StorageKeys>>,
    extensions: &Extensions<'_>,
) -> Result<StorageOptions, Mistake> {
    let (directory, size) = match storage.value {
        TextOr::Mapping(keys) => (keys.directory.0, keys.size_mib),
        TextOr::Text(id) => {
            let expected =
                "expected `{ directory: PATH }`, or a `file_storage` that is in `service.extensions`";
            (extensions.storage_directory(&id).ok_or_else(|| Mistake::at(storage.location, expected))?, None)
        }
    };
    Ok(StorageOptions { directory, size_bytes: or(size, Mebibytes(256 * MIB)).0 })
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

    fn visit_unit<E: de::Error>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, Value(value))) = map.next_entry()? {
            self.0.push((name, value));
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        #[derive(Deserialize)]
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
