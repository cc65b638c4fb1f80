//! The `viewer` exporter: the page, a window of recent profiles, and the history.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use stacktap_formats::chunk::Chunk;
use stacktap_history::{Archive, DEFAULT_DIRECTORY, Limits};
use stacktap_model::Profile;

use crate::routes::{Live, Profiles};
use crate::window::Window;
use crate::{Page, Server, ServerOptions, StartError};

#[derive(Clone, PartialEq)]
pub struct LiveOptions {
    pub server: ServerOptions,
    pub window_bytes: usize,
    pub retention: Duration,
    pub directory: Directory,
    pub limits: Limits,
}

/// Where the history is kept.
#[derive(Clone, PartialEq)]
pub enum Directory {
    /// If it cannot be used, the viewer does without.
    Default,
    Chosen(PathBuf),
    None,
}

impl Default for LiveOptions {
    fn default() -> Self {
        Self {
            server: ServerOptions::default(),
            window_bytes: 8 << 20,
            retention: Duration::from_secs(3600),
            directory: Directory::Default,
            limits: Limits::default(),
        }
    }
}

/// Serves until it is dropped.
pub struct LiveViewer {
    server: Server,
    profiles: Live,
    directory: Directory,
    limits: Limits,
    /// Why the default folder is not used, unless the viewer before this one has said so.
    shortfall: Option<StartError>,
    has_warned: Cell<bool>,
}

impl LiveViewer {
    /// Must be called inside a tokio runtime.
    pub fn start(options: &LiveOptions) -> Result<Self, StartError> {
        Self::serve(options, Window::new(options.window_bytes, options.retention), None)
    }

    /// Makes the viewer that replaces this one on a reload. It has the same profiles, and the same port and
    /// random token unless `options` say otherwise.
    pub fn successor(&self, options: &LiveOptions) -> Result<Self, StartError> {
        let window = self.profiles.window.lock().with_limits(options.window_bytes, options.retention);
        Self::serve(options, window, Some(self))
    }

    fn serve(options: &LiveOptions, window: Window, previous: Option<&Self>) -> Result<Self, StartError> {
        let was_default = previous.is_some_and(|previous| previous.directory == Directory::Default);
        let (archive, shortfall) = match open_archive(&options.directory, previous) {
            Err(error) if options.directory == Directory::Default => (None, (!was_default).then_some(error)),
            archive => (archive?, None),
        };
        let profiles = Live { window: window.into(), archive };
        let previous = previous.map(|previous| &previous.server);
        let server =
            Server::serve(&options.server, &Page::live(), Profiles::Live(profiles.clone()), previous)?;
        Ok(Self {
            server,
            profiles,
            directory: options.directory.clone(),
            limits: options.limits,
            shortfall,
            has_warned: false.into(),
        })
    }

    pub fn announce(&self, id: &str) {
        if let Some(error) = &self.shortfall {
            tracing::warn!("{id}: {error}, so the viewer keeps profiles only in memory");
        }
        tracing::info!("{id}: the flame graph is at {}", self.server.url());
    }

    /// Waits neither for a client nor for the disk. Returns false if the profile is kept nowhere.
    pub fn submit(&self, profile: &Profile) -> bool {
        let chunk = Arc::new(Chunk::of(profile));
        let fits = self.profiles.window.lock().push(&chunk, Instant::now());
        if !fits && !self.has_warned.replace(true) {
            tracing::warn!(
                "the live view lacks a profile of {} bytes: raise `window_mib`",
                chunk.bytes.len()
            );
        }
        self.profiles.archive.as_ref().map(|archive| archive.submit(chunk, self.limits)).is_some() || fits
    }

    /// Waits until the disk has all that it will take.
    pub async fn flush(&self) {
        while self.profiles.archive.as_ref().is_some_and(|archive| archive.is_writing()) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }
}

fn open_archive(
    directory: &Directory,
    previous: Option<&LiveViewer>,
) -> Result<Option<Arc<Archive>>, StartError> {
    let path = match directory {
        Directory::Default => Path::new(DEFAULT_DIRECTORY),
        Directory::Chosen(path) => path,
        Directory::None => return Ok(None),
    };
    let running = previous.and_then(|previous| previous.profiles.archive.clone());
    let running = running.filter(|archive| archive.directory() == path);
    let archive = running.map_or_else(|| Archive::open(path).map(Arc::new), Ok);
    archive.map(Some).map_err(|error| StartError::History(path.into(), error))
}
