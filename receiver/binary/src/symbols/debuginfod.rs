//! Fetches debug files from debuginfod servers, in the background, into a bounded folder.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, SystemTime};

use stacktap_host::OpenFile;
use ureq::config::ConfigBuilder;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

use super::downloads::{Counted, Downloads};
use crate::debug_file;
use crate::elf::Elf;

/// The shortest time between two requests for one build id.
const RETRY_AFTER: Duration = Duration::from_secs(600);
/// For a download that is awaited. A server may have to unpack a package before it answers.
const CONNECT_TIME: Duration = Duration::from_secs(10);
const ANSWER_TIME: Duration = Duration::from_secs(90);
const MAX_QUEUED: usize = 256;
const MAX_REMEMBERED: u64 = 4096;
const EXTENSION: &str = "debug";

#[derive(Clone, Debug)]
pub struct DebuginfodOptions {
    pub urls: Vec<String>,
    pub cache_directory: PathBuf,
    pub cache_bytes: u64,
    /// For one download.
    pub timeout: Duration,
    /// With these, naming waits for a file, and a server that does not answer is asked no more.
    pub awaited: Option<Downloads>,
}

/// The options of an HTTP client that trusts the host's certificates.
pub fn http_options() -> ConfigBuilder<AgentScope> {
    // This fails only if a provider is installed already.
    #[allow(deprecated, reason = "ring is what tonic and kube use here, and two providers conflict")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    ureq::Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
}

pub(super) struct Debuginfod {
    folder: PathBuf,
    requests: SyncSender<String>,
    asked: moka::sync::Cache<String, ()>,
    awaited: Option<Downloads>,
}

impl Debuginfod {
    pub fn start(options: DebuginfodOptions) -> io::Result<Self> {
        let folder = options.cache_directory.clone();
        fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(&folder)).map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot write to debuginfod's cache_directory {}: {error}", folder.display()),
            )
        })?;
        let (requests, queue) = mpsc::sync_channel::<String>(MAX_QUEUED);
        let awaited = options.awaited.clone();
        let patience = |limit| awaited.as_ref().map(|_| limit);
        let client = http_options()
            .timeout_connect(patience(CONNECT_TIME))
            .timeout_recv_response(patience(ANSWER_TIME));
        let agent = client.timeout_global(Some(options.timeout)).build().into();
        let downloads = awaited.clone().unwrap_or_default();
        let mut downloader = Downloader { agent, options, downloads, has_warned: false };
        let serve = move || queue.into_iter().for_each(|id| downloader.fetch(&id));
        std::thread::Builder::new().name("stacktap-fetch".into()).spawn(serve)?;
        let asked =
            moka::sync::Cache::builder().max_capacity(MAX_REMEMBERED).time_to_live(RETRY_AFTER).build();
        Ok(Self { folder, requests, asked, awaited })
    }

    /// The debug file if it has arrived. Otherwise asks for it, and never waits.
    pub fn debug_file(&self, gnu_id: &str) -> Option<Elf> {
        let file = OpenFile::open(stacktap_host::live(), path_of(&self.folder, gnu_id), 0)
            .ok()
            .and_then(|file| debug_file::with_build_id(file, gnu_id));
        if file.is_none() && !self.asked.contains_key(gnu_id) {
            self.awaited.iter().for_each(|downloads| downloads.begin(gnu_id));
            match self.requests.try_send(gnu_id.into()) {
                Ok(()) => self.asked.insert(gnu_id.into(), ()),
                Err(_) => self.awaited.iter().for_each(|downloads| downloads.end(gnu_id)),
            }
        }
        file
    }

    /// As [`Self::debug_file`], but waits if the options say so.
    pub fn awaited_debug_file(&self, gnu_id: &str) -> Option<Elf> {
        self.debug_file(gnu_id).or_else(|| {
            self.awaited.as_ref()?.wait_for(gnu_id);
            self.debug_file(gnu_id)
        })
    }
}

fn path_of(folder: &Path, gnu_id: &str) -> PathBuf {
    folder.join(gnu_id).with_extension(EXTENSION)
}

struct Downloader {
    agent: ureq::Agent,
    options: DebuginfodOptions,
    downloads: Downloads,
    has_warned: bool,
}

impl Downloader {
    fn fetch(&mut self, gnu_id: &str) {
        for url in self.options.urls.clone() {
            let Err(error) = self.download(&url, gnu_id) else {
                self.has_warned = false;
                break;
            };
            match &error {
                ureq::Error::StatusCode(404) => tracing::debug!("debuginfod does not have {gnu_id}"),
                _ if std::mem::replace(&mut self.has_warned, true) => tracing::debug!("debuginfod: {error}"),
                _ => tracing::warn!("cannot fetch the debug file {gnu_id} from debuginfod: {error}"),
            }
            let is_silent = matches!(
                error,
                ureq::Error::Timeout(_) | ureq::Error::HostNotFound | ureq::Error::ConnectionFailed
            );
            if is_silent && self.options.awaited.is_some() {
                self.options.urls.retain(|other| *other != url);
            }
        }
        self.downloads.end(gnu_id);
    }

    fn download(&self, url: &str, gnu_id: &str) -> Result<(), ureq::Error> {
        let DebuginfodOptions { cache_directory: folder, cache_bytes, .. } = &self.options;
        let response =
            self.agent.get(format!("{}/buildid/{gnu_id}/debuginfo", url.trim_end_matches('/'))).call()?;
        let mut partial = tempfile::NamedTempFile::new_in(folder)?;
        let body = Counted(response.into_body().into_reader(), &self.downloads);
        let size = io::copy(&mut body.take(cache_bytes + 1), &mut partial)?;
        if size > *cache_bytes {
            return Err(io::Error::other("it is larger than the cache").into());
        }
        if OpenFile::open(stacktap_host::live(), partial.path(), 0)
            .ok()
            .and_then(|file| debug_file::with_build_id(file, gnu_id))
            .is_none()
        {
            return Err(io::Error::other("the server sent another file").into());
        }
        shrink(folder, cache_bytes - size)?;
        partial.persist(path_of(folder, gnu_id)).map_err(|failure| failure.error)?;
        Ok(())
    }
}

/// Deletes the downloads that were read longest ago. Files that are not ours are left alone.
fn shrink(folder: &Path, limit_bytes: u64) -> io::Result<()> {
    let is_ours = |path: &Path| {
        let id = path.file_stem().and_then(|stem| stem.to_str()).unwrap_or_default();
        id.len() >= 8 && id.bytes().all(|digit| digit.is_ascii_hexdigit()) && path == path_of(folder, id)
    };
    let mut files: Vec<_> = fs::read_dir(folder)?
        .flatten()
        .filter(|entry| is_ours(&entry.path()))
        .filter_map(|entry| {
            entry.metadata().ok().map(|status| {
                (status.accessed().unwrap_or(SystemTime::UNIX_EPOCH), status.len(), entry.path())
            })
        })
        .collect();
    files.sort();
    let mut total: u64 = files.iter().map(|(_, size, _)| size).sum();
    for (_, size, path) in files {
        if total > limit_bytes {
            fs::remove_file(path)?;
            total -= size;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shrinking_spares_foreign_files() {
        let folder = tempfile::tempdir().unwrap();
        for name in ["00112233.debug", "44556677.debug", "notes.debug"] {
            fs::write(folder.path().join(name), [0; 100]).unwrap();
        }
        shrink(folder.path(), 150).unwrap();
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
        assert!(folder.path().join("notes.debug").exists());
    }
}
