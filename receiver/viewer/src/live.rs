//! The `viewer` exporter: the page, served from a window of recent profiles.

use std::cell::Cell;
use std::time::{Duration, Instant};

use stacktap_model::Profile;

use crate::window::{SharedWindow, Window};
use crate::{Page, Server, ServerOptions, StartError};
use stacktap_formats::page::pack;

#[derive(Clone, PartialEq)]
pub struct LiveOptions {
    pub server: ServerOptions,
    pub window_bytes: usize,
    pub retention: Duration,
}

impl Default for LiveOptions {
    fn default() -> Self {
        Self { server: ServerOptions::default(), window_bytes: 8 << 20, retention: Duration::from_secs(3600) }
    }
}

/// Serves until it is dropped.
pub struct LiveViewer {
    server: Server,
    window: SharedWindow,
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
        let window = self.window.lock().with_limits(options.window_bytes, options.retention);
        Self::serve(options, window, Some(&self.server))
    }

    fn serve(options: &LiveOptions, window: Window, previous: Option<&Server>) -> Result<Self, StartError> {
        let window = SharedWindow::from(window);
        let server = Server::serve(&options.server, &Page::live(), Some(window.clone()), previous)?;
        Ok(Self { server, window, has_warned: false.into() })
    }

    pub fn url(&self) -> &str {
        self.server.url()
    }

    /// Packs the profile into the window, without waiting for any client. Returns false if it is larger than
    /// the window.
    pub fn submit(&self, profile: &Profile) -> bool {
        let pack = pack(profile, "", &[]);
        let fits = self.window.lock().push(&pack, Instant::now());
        if !fits && !self.has_warned.replace(true) {
            tracing::warn!("the viewer drops a profile of {} bytes: raise its `window_mib`", pack.len());
        }
        fits
    }
}
