//! The exporters that take a profile at once, with no queue.

use stacktap_export::{Delivery, DropReason, Summary};
use stacktap_model::Profile;
use stacktap_viewer::LiveViewer;

use crate::config::Direct;

/// Dropping it ends the exporter.
pub enum DirectExporter {
    Debug,
    Viewer(Box<LiveViewer>),
}

impl DirectExporter {
    /// `running` is the one that it is to replace, which is left as it is.
    pub fn start(config: &Direct, running: Option<&Self>) -> anyhow::Result<Self> {
        Ok(match (config, running) {
            (Direct::Debug, _) => Self::Debug,
            (Direct::Viewer(options), Some(Self::Viewer(running))) => {
                Self::Viewer(running.successor(options)?.into())
            }
            (Direct::Viewer(options), _) => Self::Viewer(LiveViewer::start(options)?.into()),
        })
    }

    /// For when nothing can keep it from starting any more.
    pub fn announce(&self, id: &str) {
        if let Self::Viewer(viewer) = self {
            tracing::info!("{id}: the flame graph is at {}", viewer.url());
        }
    }

    pub fn submit(&self, profile: &Profile, delivery: &mut Delivery) {
        let samples = profile.samples.len() as u64;
        match self {
            Self::Debug => tracing::info!("{}", Summary::of(profile)),
            Self::Viewer(viewer) if viewer.submit(profile) => {}
            Self::Viewer(_) => return delivery.count_drop(DropReason::TooLarge, samples),
        }
        delivery.exported += samples;
    }
}
