//! Single values, as they are written in the file, in flags and in variables.

use std::fmt;
use std::marker::PhantomData;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::value::{MapAccessDeserializer, StrDeserializer};
use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};
use stacktap_binary::Demangle;
use stacktap_export::Compression;
use stacktap_sampler::GroupBy;

pub trait FromText: Sized {
    const EXPECTED: &str;

    fn from_text(text: &str) -> Option<Self>;

    fn parse(text: &str) -> Result<Self, String> {
        Self::from_text(text)
            .ok_or_else(|| format!("expected {}, found `{}`", Self::EXPECTED, text.escape_debug()))
    }
}

/// A value in the file. Any value may come from a `${…}`, so each is read as text first.
pub struct Value<T>(pub T);

impl<'de, T: FromText> Deserialize<'de> for Value<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Text<T>(PhantomData<T>);

        impl<T: FromText> Visitor<'_> for Text<T> {
            type Value = Value<T>;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str(T::EXPECTED)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                // A variable often ends in a space or a carriage return that nobody sees.
                let parsed = T::parse(text).or_else(|problem| T::from_text(text.trim()).ok_or(problem));
                parsed.map(Value).map_err(E::custom)
            }
        }

        deserializer.deserialize_string(Text(PhantomData))
    }
}

/// A mapping that may also be written as one piece of text.
pub trait ShortForm {
    type Text: FromText;
    /// Describes both forms.
    const EXPECTED: &str;
}

/// Unlike an untagged enum of serde's, this keeps the message and the line of a mistake in either form.
pub enum TextOr<M: ShortForm> {
    Text(M::Text),
    Mapping(M),
}

impl<'de, M: ShortForm + Deserialize<'de>> Deserialize<'de> for TextOr<M> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either<M>(PhantomData<M>);

        impl<'de, M: ShortForm + Deserialize<'de>> Visitor<'de> for Either<M> {
            type Value = TextOr<M>;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str(M::EXPECTED)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                Value::deserialize(StrDeserializer::new(text)).map(|Value(text)| TextOr::Text(text))
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                M::deserialize(MapAccessDeserializer::new(map)).map(TextOr::Mapping)
            }
        }

        deserializer.deserialize_any(Either(PhantomData))
    }
}

pub fn or<T>(value: Option<Value<T>>, default: T) -> T {
    value.map_or(default, |value| value.0)
}

/// Implements [`FromText`] for a choice of words.
macro_rules! choice {
    ($type:ty, in any case, $($rest:tt)+) => {
        choice!($type, after str::to_ascii_lowercase, $($rest)+);
    };
    ($type:ty, $expected:literal, $($rest:tt)+) => {
        choice!($type, after str::to_owned, $expected, $($rest)+);
    };
    ($type:ty, after $normalise:path, $expected:literal, $($word:pat => $value:expr),+) => {
        impl $crate::config::FromText for $type {
            const EXPECTED: &str = $expected;

            fn from_text(text: &str) -> Option<Self> {
                match &*$normalise(text) {
                    $($word => Some($value),)+
                    _ => None,
                }
            }
        }
    };
}
pub(super) use choice;

choice!(bool, "`true` or `false`", "true" | "True" | "TRUE" => true, "false" | "False" | "FALSE" => false);
choice!(GroupBy, "`service`, `process` or `thread`", "service" => Self::Service, "process" => Self::Process, "thread" => Self::Thread);
choice!(Demangle, "`full`, `simplified` or `off`", "full" => Self::Full, "simplified" => Self::Simplified, "off" => Self::Off);
choice!(Compression, "`gzip`, `zstd` or `none`", "gzip" => Self::Gzip, "zstd" => Self::Zstd, "none" | "" => Self::None);

impl FromText for String {
    const EXPECTED: &str = "text";

    fn from_text(text: &str) -> Option<Self> {
        Some(text.into())
    }
}

impl FromText for PathBuf {
    const EXPECTED: &str = "a path";

    fn from_text(text: &str) -> Option<Self> {
        (!text.is_empty()).then(|| text.into())
    }
}

/// In bytes.
pub struct Mebibytes(pub u64);

impl FromText for Mebibytes {
    const EXPECTED: &str = "a whole number of MiB, from 1 to 16384";

    fn from_text(text: &str) -> Option<Self> {
        parse_number(text).filter(|size| (1..=16_384).contains(size)).map(|size: u64| Self(size * super::MIB))
    }
}

pub struct Interval(pub Duration);

impl FromText for Interval {
    const EXPECTED: &str = "a duration from 100ms to 1h, such as `10s` or `1m30s`";

    fn from_text(text: &str) -> Option<Self> {
        parse_duration(text)
            .filter(|time| (Duration::from_millis(100)..=Duration::from_secs(3600)).contains(time))
            .map(Self)
    }
}

impl FromText for Duration {
    const EXPECTED: &str = "a duration above zero, such as `500ms`, `10s` or `1m30s`";

    fn from_text(text: &str) -> Option<Self> {
        parse_duration(text).filter(|time| !time.is_zero())
    }
}

pub struct Wait(pub Duration);

impl FromText for Wait {
    const EXPECTED: &str = "a duration from 0s to 1h, such as `10s`";

    fn from_text(text: &str) -> Option<Self> {
        parse_duration(text)
            .or((text == "0").then_some(Duration::ZERO))
            .filter(|time| time.as_secs() <= 3600)
            .map(Self)
    }
}

pub struct DockerEndpoints(pub Vec<String>);

impl FromText for DockerEndpoints {
    const EXPECTED: &str =
        "`unix:///path/to/socket` or `tcp://host:port`, or several with commas between them";

    fn from_text(text: &str) -> Option<Self> {
        let endpoint = |text: &str| {
            let has_scheme = |start: &&str| text.len() > start.len() && text.starts_with(start);
            ["unix:///", "tcp://"].iter().any(has_scheme).then(|| text.into())
        };
        text.split(',').map(str::trim).map(endpoint).collect::<Option<_>>().map(Self)
    }
}

pub struct HttpUrl(pub String);

impl FromText for HttpUrl {
    const EXPECTED: &str = "a URL that starts with http:// or https://";

    fn from_text(text: &str) -> Option<Self> {
        let rest = text.strip_prefix("http://").or(text.strip_prefix("https://"))?;
        (!rest.is_empty() && !rest.contains(char::is_whitespace)).then(|| Self(text.into()))
    }
}

/// The Collector's YAML allows `10_000`.
pub fn parse_number<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.starts_with(|first| first != '_').then(|| text.replace('_', "").parse().ok())?
}

/// Bytes, or a number with a unit: `128MiB` and `128Mi` go by 1024, `128MB` and `128M` by 1000.
pub fn parse_size(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit_bytes: u64 = match &*unit.to_ascii_lowercase() {
        "" | "b" => return parse_number(number.trim_end()),
        // A lower-case `m` is ambiguous: Docker means a mebibyte by it, and Kubernetes a thousandth.
        _ if unit == "m" => return None,
        "k" | "kb" => 1000,
        "m" | "mb" => 1_000_000,
        "g" | "gb" => 1_000_000_000,
        "ki" | "kib" => 1 << 10,
        "mi" | "mib" => 1 << 20,
        "gi" | "gib" => 1 << 30,
        _ => return None,
    };
    let bytes = parse_number::<f64>(number.trim_end())? * unit_bytes as f64;
    (0.0..1e18).contains(&bytes).then_some(bytes.round() as u64)
}

/// A duration as Go writes it: `1.5s`, `1m30s`.
pub fn parse_duration(mut text: &str) -> Option<Duration> {
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut nanos = 0.0;
    loop {
        let (number, rest) = text.split_at(text.find(|c| !is_numeric(c))?);
        let (unit, rest) = rest.split_at(rest.find(is_numeric).unwrap_or(rest.len()));
        let unit = match unit {
            "ns" => 1.0,
            "us" | "µs" | "μs" => 1e3,
            "ms" => 1e6,
            "s" => 1e9,
            "m" => 60e9,
            "h" => 3600e9,
            _ => return None,
        };
        nanos += number.parse::<f64>().ok()? * unit;
        if rest.is_empty() {
            return (nanos < i64::MAX as f64).then(|| Duration::from_nanos(nanos.round() as u64));
        }
        text = rest;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn durations_need_units() {
        assert_eq!(parse_duration("1.5s"), Some(Duration::from_millis(1500)));
        for text in ["", "10", "s", "1d", "-1s", "1 s", "1m30", "1..s", "99999999999h"] {
            assert_eq!(parse_duration(text), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::config::tests::seeded())]

        #[test]
        fn the_parts_of_a_duration_add_up(hours in 0..100u64, minutes in 0..100u64, millis in 0..10_000u64) {
            let expected = Duration::from_secs(hours * 3600 + minutes * 60) + Duration::from_millis(millis);
            prop_assert_eq!(parse_duration(&format!("{hours}h{minutes}m{millis}ms")), Some(expected));
        }
    }
}
