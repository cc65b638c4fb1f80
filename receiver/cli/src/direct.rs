//! The exporters that take a profile at once, with no queue.

use stacktap_export::{Delivery, DropReason, Summary};
use stacktap_model::{Attribute, Profile, Value};
use stacktap_viewer::LiveViewer;

use crate::config::{Direct, Verbosity};

/// Dropping it ends the exporter.
pub enum DirectExporter {
    Debug(Verbosity),
    Viewer(Box<LiveViewer>),
}

impl DirectExporter {
    /// `running` is the one that it is to replace, which is left as it is.
    pub fn start(config: &Direct, running: Option<&Self>) -> anyhow::Result<Self> {
        Ok(match (config, running) {
            (Direct::Debug(verbosity), _) => Self::Debug(*verbosity),
            (Direct::Viewer(options), Some(Self::Viewer(running))) => {
                Self::Viewer(running.successor(options)?.into())
            }
            (Direct::Viewer(options), _) => Self::Viewer(LiveViewer::start(options)?.into()),
        })
    }

    /// Call this once the start or the reload can no longer fail.
    pub fn announce(&self, id: &str) {
        if let Self::Viewer(viewer) = self {
            viewer.announce(id);
        }
    }

    pub async fn flush(&self) {
        if let Self::Viewer(viewer) = self {
            viewer.flush().await;
        }
    }

    pub fn submit(&self, profile: &Profile, delivery: &mut Delivery) {
        let samples = profile.samples.len() as u64;
        match self {
            Self::Debug(verbosity) => log(profile, *verbosity),
            Self::Viewer(viewer) if viewer.submit(profile) => {}
            Self::Viewer(_) => return delivery.count_drop(DropReason::TooLarge, samples),
        }
        delivery.exported += samples;
    }
}

fn log(profile: &Profile, verbosity: Verbosity) {
    let summary = Summary::of(profile).to_string();
    if verbosity == Verbosity::Basic {
        // An event's first line starts with its count, and its table is indented.
        let totals = summary.lines().filter(|line| line.starts_with(|first: char| first.is_ascii_digit()));
        return totals.for_each(|line| tracing::info!("{line}"));
    }
    tracing::info!("{summary}");
    if verbosity == Verbosity::Detailed {
        let mut counts = vec![0; profile.resources.len()];
        profile.samples.iter().for_each(|sample| counts[sample.resource as usize] += 1);
        let pair = |Attribute { key, value, .. }: &Attribute| match value {
            Value::Text(text) => format!("{}={text:?}", key.escape_debug()),
            Value::Integer(number) => format!("{}={number}", key.escape_debug()),
            Value::List(texts) => format!("{}={texts:?}", key.escape_debug()),
        };
        for (resource, count) in profile.resources.iter().zip(counts).filter(|&(_, count)| count > 0) {
            let pairs: Vec<_> = resource.attributes.iter().map(pair).collect();
            tracing::info!("{count} samples of {}", pairs.join(" "));
        }
    }
}
