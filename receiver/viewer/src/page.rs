//! The page: one HTML text that holds its style, its script and, unless it is live, its profiles.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use sha2::{Digest, Sha256};
use stacktap_formats::Recording;
use stacktap_formats::page::{data_element, pack};
use stacktap_model::Profile;
use stacktap_query::{Basis, Comparison};

macro_rules! joined {
    ($($file:literal),+) => { concat!($(include_str!(concat!("../page/", $file))),+) };
}

const BODY: &str = joined!("body.html");
const STYLE: &str = joined!("style.css");
const SCRIPT: &str = joined!(
    "dom.js",
    "format.js",
    "colours.js",
    "unpack.js",
    "tree.js",
    "dataset.js",
    "levels.js",
    "view.js",
    "analysis.js",
    "tooltip.js",
    "flame.js",
    "timeline.js",
    "functions.js",
    "filters.js",
    "controls.js",
    "traces.js",
    "pprof.js",
    "source.js",
    "period.js",
    "app.js"
);

pub struct Page {
    mode: &'static str,
    packs: Vec<Vec<u8>>,
}

impl Page {
    pub fn html_of(profile: &Profile) -> String {
        Self { mode: "single", packs: vec![pack(profile, "")] }.html()
    }

    pub fn of_recording(recording: &Recording) -> Self {
        Self::of_recordings("single", std::slice::from_ref(recording))
    }

    pub fn of_comparison(comparison: &Comparison) -> Self {
        Self::of_recordings(
            if comparison.basis == Basis::Shares { "diff" } else { "diff-amounts" },
            &comparison.sides,
        )
    }

    fn of_recordings(mode: &'static str, recordings: &[Recording]) -> Self {
        Self {
            mode,
            packs: recordings.iter().map(|recording| pack(&recording.profile, &recording.title)).collect(),
        }
    }

    /// Asks its server for the profiles.
    pub(crate) fn live() -> Self {
        Self { mode: "live", packs: Vec::new() }
    }

    /// Every name from a profile is inside the base64, so none can be taken for markup. The policy lets
    /// only our own script run, and lets a saved page fetch nothing.
    pub fn html(&self) -> String {
        let [script_hash, style_hash] = [SCRIPT, STYLE].map(|text| BASE64.encode(Sha256::digest(text)));
        let connect = if self.packs.is_empty() { "'self'" } else { "'none'" };
        let data = data_element(self.mode, &self.packs);
        format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; base-uri 'none'; \
             form-action 'none'; img-src data:; connect-src {connect}; script-src 'sha256-{script_hash}'; \
             style-src 'sha256-{style_hash}'\">\n<style>{STYLE}</style>\n{BODY}\
             {data}\n<script>{SCRIPT}</script>\n</html>\n"
        )
    }
}
