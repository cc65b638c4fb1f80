//! The `viewer` exporter: the page, served from a window of recent profiles.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use stacktap_model::Profile;

use crate::pack::pack;
use crate::window::Window;
use crate::{Page, Server, ServerOptions, StartError};

#[derive(Clone)]
pub struct LiveOptions {
    pub server: ServerOptions,
    pub window_bytes: usize,
    pub retention: Duration,
}

impl Default for LiveOptions {
    fn default() -> Self {
        Self {
            server: ServerOptions { endpoint: None, token: None, allowed_hosts: Vec::new() },
            window_bytes: 8 << 20,
            retention: Duration::from_secs(3600),
        }
    }
}

pub struct LiveViewer {
    server: Server,
    window: Arc<Mutex<Window>>,
    exported: AtomicU64,
    dropped: AtomicU64,
}

impl LiveViewer {
    /// Must be called inside a tokio runtime.
    pub fn start(options: &LiveOptions) -> Result<Self, StartError> {
        let window = Arc::new(Mutex::new(Window::new(options.window_bytes, options.retention)));
        let server = Server::with_window(&options.server, &Page::live(), Some(window.clone()))?;
        Ok(Self { server, window, exported: 0.into(), dropped: 0.into() })
    }

    pub fn url(&self) -> &str {
        self.server.url()
    }

    /// Packs the profile into the window. It waits for no client.
    pub fn submit(&self, profile: &Profile) {
        let (pack, samples) = (pack(profile, "", &[]), profile.samples.len() as u64);
        if self.window.lock().unwrap_or_else(PoisonError::into_inner).push(&pack, Instant::now()) {
            self.exported.fetch_add(samples, Relaxed);
        } else if self.dropped.fetch_add(samples, Relaxed) == 0 {
            tracing::warn!(
                "the viewer leaves out a profile of {} bytes, which is more than its window: raise `window_mib`",
                pack.len()
            );
        }
    }

    /// The samples that have entered the window.
    pub fn exported(&self) -> u64 {
        self.exported.load(Relaxed)
    }

    /// The samples of profiles that were too large for it.
    pub fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }
}
