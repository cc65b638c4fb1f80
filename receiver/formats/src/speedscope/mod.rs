//! speedscope's JSON. stacktap writes a sampled profile for each event and process, named `PROCESS [EVENT]`.

mod read;
mod write;

pub(crate) use read::read;
use serde::{Deserialize, Serialize};
pub use write::write;

#[derive(Serialize, Deserialize)]
struct File {
    #[serde(rename = "$schema", default)]
    schema: String,
    #[serde(default)]
    exporter: Option<String>,
    shared: Shared,
    profiles: Vec<Part>,
}

const EXPORTER: &str = "stacktap";

#[derive(Serialize, Deserialize)]
struct Shared {
    frames: Vec<Place>,
}

#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Place {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<i64>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Part {
    #[serde(rename = "type")]
    form: Form,
    #[serde(default)]
    name: String,
    unit: String,
    /// stacktap's own addition: the weight of one sample.
    period: Option<u64>,
    #[serde(default)]
    start_value: f64,
    #[serde(default)]
    end_value: f64,
    /// Root first.
    #[serde(default)]
    samples: Vec<Vec<u32>>,
    #[serde(default)]
    weights: Vec<f64>,
    #[serde(default, skip_serializing)]
    events: Vec<Step>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Form {
    Sampled,
    Evented,
}

#[derive(Deserialize)]
struct Step {
    #[serde(rename = "type")]
    direction: Direction,
    at: f64,
    frame: u32,
}

#[derive(Deserialize)]
enum Direction {
    #[serde(rename = "O")]
    Open,
    #[serde(rename = "C")]
    Close,
}
