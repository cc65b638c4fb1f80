//! The block of the `viewer` exporter.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use stacktap_history::Limits;
use stacktap_viewer::{Directory, LiveOptions, ServerOptions};

use super::value::{FromText, Mebibytes, Value, or};

const SHORTEST_TOKEN: usize = 16;

#[derive(Default, Deserialize)]
pub struct Viewer {
    endpoint: Option<Value<ListenAddress>>,
    token: Option<Value<Token>>,
    allowed_hosts: Option<Vec<Value<HostName>>>,
    window_mib: Option<Value<Mebibytes>>,
    retention: Option<Value<Duration>>,
    storage: Option<Storage>,
}

#[derive(Default, Deserialize)]
struct Storage {
    directory: Option<Value<PathBuf>>,
    size_mib: Option<Value<Mebibytes>>,
    retention: Option<Value<Duration>>,
}

impl Viewer {
    pub fn into_options(self) -> LiveOptions {
        let (defaults, storage) = (LiveOptions::default(), self.storage.unwrap_or_default());
        LiveOptions {
            server: ServerOptions {
                endpoint: self.endpoint.map(|Value(address)| address.0),
                token: self.token.map(|Value(token)| token.0),
                allowed_hosts: self.allowed_hosts.into_iter().flatten().map(|Value(host)| host.0).collect(),
            },
            window_bytes: self.window_mib.map_or(defaults.window_bytes, |Value(size)| size.0 as usize),
            retention: or(self.retention, defaults.retention),
            directory: match storage.directory {
                None => Directory::Default,
                Some(Value(path)) if path == Path::new("none") => Directory::None,
                Some(Value(path)) => Directory::Chosen(path),
            },
            limits: Limits {
                bytes: storage.size_mib.map_or(defaults.limits.bytes, |Value(size)| size.0),
                retention: or(storage.retention, defaults.limits.retention),
            },
        }
    }
}

#[derive(Clone)]
pub struct ListenAddress(pub String);

impl FromText for ListenAddress {
    const EXPECTED: &str = "a host and a port, such as `localhost:7117` or `0.0.0.0:7117`";

    fn from_text(text: &str) -> Option<Self> {
        let (host, port) = text.rsplit_once(':')?;
        (HostName::from_text(host).is_some() && port.parse::<u16>().is_ok()).then(|| Self(text.into()))
    }
}

struct HostName(String);

impl FromText for HostName {
    const EXPECTED: &str = "a host's name or address, without a port";

    fn from_text(text: &str) -> Option<Self> {
        let is_name = !text.is_empty()
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
        (is_name || text.trim_matches(['[', ']']).parse::<std::net::Ipv6Addr>().is_ok())
            .then(|| Self(text.into()))
    }
}

struct Token(String);

impl FromText for Token {
    const EXPECTED: &str = "a token of at least 16 letters, digits or `-._~`";

    /// Accepts only characters that need no escaping in a URL.
    fn from_text(text: &str) -> Option<Self> {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte));
        (is_plain && text.len() >= SHORTEST_TOKEN).then(|| Self(text.into()))
    }

    /// The default message would repeat the secret.
    fn parse(text: &str) -> Result<Self, String> {
        Self::from_text(text).ok_or_else(|| format!("expected {}", Self::EXPECTED))
    }
}
