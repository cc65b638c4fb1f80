//! The `extensions` block. stacktap runs none, but two of the Collector's describe what it has built in.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use serde::Deserialize;

use super::components::{Component, Defined, Id, look_up};
use super::mistake::{Location, Mistake};
use super::reader::Reader;
use super::value::{FromText, Value};

pub enum Extension {
    HealthCheck(HealthCheck),
    FileStorage(FileStorage),
    Idle,
}

#[derive(Deserialize)]
pub struct HealthCheck {
    endpoint: Option<Value<SocketAddr>>,
    path: Option<Value<UrlPath>>,
}

#[derive(Deserialize)]
pub struct FileStorage {
    directory: Option<Value<PathBuf>>,
}

struct UrlPath(String);

impl FromText for UrlPath {
    const EXPECTED: &str = "a path that starts with `/`";

    fn from_text(text: &str) -> Option<Self> {
        text.starts_with('/').then(|| Self(text.into()))
    }
}

impl Component for Extension {
    const NOUN: &str = "extension";
    const TYPES: &[&str] = &["health_check", "file_storage"];
    const OTHERWISE: &str = "stacktap runs no other, so remove it";

    fn read(kind: &str, id: Location, keys: Reader<'_>) -> Result<Option<Self>, Mistake> {
        let (block, reason) = match kind {
            "health_check" => return keys.read().map(Self::HealthCheck).map(Some),
            "file_storage" => return keys.read().map(Self::FileStorage).map(Some),
            "pprof" | "zpages" | "memory_ballast" => (kind, "that is about the Collector's own process"),
            "basicauth" | "bearertokenauth" | "oauth2client" | "headers_setter" | "sigv4auth" | "oidc"
            | "asapclient" | "googleclientauth" | "azureauth" | "azure_auth" => {
                // An exporter that names it is refused.
                ("authenticator", "no exporter authenticates with it")
            }
            _ => return Ok(None),
        };
        keys.own_entries(block, &[])?;
        keys.notes.ignore(id, kind, reason);
        Ok(Some(Self::Idle))
    }
}

/// Where to answer as the Collector's `health_check` does.
#[derive(Clone, Debug, PartialEq)]
pub struct HealthCheckOptions {
    pub address: SocketAddr,
    pub path: String,
}

/// Those that `service.extensions` switches on.
pub struct Extensions<'a> {
    enabled: Vec<&'a Defined<Extension>>,
}

impl<'a> Extensions<'a> {
    pub fn new(ids: &[Id], defined: &'a [Defined<Extension>]) -> Result<Self, Mistake> {
        Ok(Self { enabled: look_up(ids, "extension", defined)? })
    }

    pub fn health_check(&self) -> Result<Option<HealthCheckOptions>, Mistake> {
        let mut checks = self.enabled.iter().filter_map(|defined| match &defined.component {
            Extension::HealthCheck(check) => Some((defined.location, check)),
            _ => None,
        });
        let first = checks.next().map(|(_, HealthCheck { endpoint, path })| HealthCheckOptions {
            address: endpoint.as_ref().map_or((Ipv4Addr::LOCALHOST, 13133).into(), |address| address.0),
            path: path.as_ref().map_or("/".into(), |Value(path)| path.0.clone()),
        });
        match checks.next() {
            Some((location, _)) => Err(Mistake::at(location, "expected only one `health_check` in use")),
            None => Ok(first),
        }
    }

    pub fn storage_directory(&self, id: &str) -> Option<PathBuf> {
        self.enabled.iter().find_map(|defined| match &defined.component {
            Extension::FileStorage(storage) if defined.id == id => {
                // The Collector's default is its own folder, which is no place for stacktap's files.
                Some(
                    storage
                        .directory
                        .as_ref()
                        .map_or("/var/lib/stacktap/queue".into(), |path| path.0.clone()),
                )
            }
            _ => None,
        })
    }
}
