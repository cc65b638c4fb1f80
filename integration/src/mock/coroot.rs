//! Coroot's upload of profiles, and its way to find those of an application. Each rule names the file
//! of coroot/coroot v1.24.5 that it follows.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use percent_encoding::percent_decode_str;

use super::pprof::Profile;
use super::{Mock, Received, Reply};

#[derive(Clone)]
pub struct Row {
    pub service: String,
    pub labels: BTreeMap<String, String>,
    pub unix_nanos: Range<u64>,
    /// Leaf first, joined by `;`.
    pub stack: String,
    pub value: i64,
    sample_type: String,
}

pub struct Coroot {
    pub server: Mock,
    rows: Arc<Mutex<Vec<Row>>>,
}

impl Coroot {
    /// With one project, which has this key.
    pub fn start(api_key: &'static str) -> Self {
        let rows = Arc::<Mutex<Vec<_>>>::default();
        let table = Arc::clone(&rows);
        let server = Mock::start(false, move |_, request| match read(request, api_key) {
            Ok(rows) => {
                // collector/profiles.go: every upload adds its rows, whoever sent the like before.
                table.lock().unwrap().extend(rows);
                Reply::default()
            }
            Err(status) => Reply::status(status, &[]),
        });
        Self { server, rows }
    }

    /// What "CPU (eBPF)" shows for the application of a container, which goes by the id that Coroot's
    /// agent gives it. api/views/profiling/profiling.go wants an exact service, and model/profile.go
    /// has the type.
    pub fn cpu_of(&self, container: &str) -> Vec<Row> {
        let (service, rows) = (service_of(container), self.rows.lock().unwrap());
        let is_shown = |row: &&Row| row.service == service && row.sample_type == "ebpf:cpu:nanoseconds";
        rows.iter().filter(is_shown).cloned().collect()
    }
}

/// collector/profiles.go
fn read(request: &Received, api_key: &str) -> Result<Vec<Row>, u16> {
    let (path, query) = request.target.split_once('?').unwrap_or((&request.target, ""));
    // collector/collector.go: no key at all stands for the only project.
    let is_known = request.headers.get("x-api-key").is_none_or(|key| key.is_empty() || key == api_key);
    if path != "/v1/profiles" || !is_known {
        return Err(404);
    }
    let mut values = BTreeMap::<_, Vec<_>>::new();
    let plain = |text: &str| percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy().into_owned();
    for (key, value) in query.split('&').filter_map(|pair| pair.split_once('=')) {
        values.entry(plain(key)).or_default().push(plain(value));
    }
    // A parameter that is given twice is ignored.
    values.retain(|_, values| values.len() == 1);
    let mut labels: BTreeMap<_, _> = values.into_iter().map(|(key, values)| (key, values.concat())).collect();
    let service = labels.remove("service.name").filter(|name| !name.is_empty()).ok_or(400u16)?;
    let profile = Profile::parse(&request.body).ok_or(400u16)?;

    // The time is the window's end. The labels of samples are not read.
    let unix_nanos = profile.time_nanos - profile.duration_nanos..profile.time_nanos;
    let mut rows = Vec::new();
    for (column, kind) in profile.sample_types.iter().enumerate() {
        for sample in &profile.samples {
            rows.push(Row {
                service: service.clone(),
                labels: labels.clone(),
                unix_nanos: unix_nanos.clone(),
                stack: profile.names(&sample.locations),
                value: *sample.values.get(column).ok_or(400u16)?,
                sample_type: profile.text(kind.name).into(),
            });
        }
    }
    Ok(rows)
}

/// model/container.go: a pod's name loses the first of three endings that it has.
fn service_of(container: &str) -> String {
    const ENDINGS: [&str; 3] = ["[0-9a-f]{1,10}-RANDOM", "RANDOM", "[0-9]+"];
    let stem = ENDINGS.iter().find_map(|ending| {
        let ending = ending.replace("RANDOM", "[b-df-hj-np-tv-xz24-9]{5}");
        let pattern = regex_lite::Regex::new(&format!("^(/k8s(?:/[-a-z0-9]+){{2}})-{ending}/.")).unwrap();
        Some(pattern.captures(container)?[1].to_owned())
    });
    stem.unwrap_or(container.into())
}
