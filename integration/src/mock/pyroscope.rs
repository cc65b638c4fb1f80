//! Pyroscope's ingestion and compaction, with its default limits. Each rule names the file of
//! grafana/pyroscope v2.2.1 that it follows.

mod otlp;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use prost::Message;

use super::pprof::{self, Profile};
use super::{Mock, Received, Reply};

// pkg/validation/limits.go
const BYTES_PER_SECOND: f64 = (4 << 20) as f64;
const BURST_BYTES: f64 = (2 << 20) as f64;
const MAX_PROFILE_BYTES: usize = 4 << 20;
const MAX_SAMPLES: usize = 16_000;
const MAX_SAMPLE_LABELS: usize = 100;
const MAX_DEPTH: usize = 1000;
const MAX_LABELS: usize = 30;
const MAX_NAME_BYTES: usize = 1024;
const MAX_VALUE_BYTES: usize = 2048;
const MAX_AGE: Duration = Duration::from_secs(3600);
const MAX_LEAD: Duration = Duration::from_secs(600);

pub type Labels = BTreeMap<String, String>;
/// Values by their functions, leaf first, joined by `;`.
pub type Stacks = BTreeMap<String, i64>;

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    Invalid(String),
    RateLimit,
    /// No segment writer took the profile (pkg/distributor/writepath/router.go), or it cannot be read.
    Fault,
}

/// The real server has both protocols on one port.
pub struct Pyroscope {
    pub http: Mock,
    pub grpc: Mock,
    store: Arc<Mutex<Store>>,
}

#[derive(Default)]
struct Store {
    replaces_dots: bool,
    /// What is missing from a full burst, and when that was so.
    debt: Option<(f64, Instant)>,
    planned: VecDeque<Refusal>,
    refusals: Vec<Refusal>,
    request_bytes: Vec<usize>,
    /// By series and nanosecond.
    rows: BTreeMap<(Labels, u64), Stacks>,
}

/// api/push/v1/push.proto
#[derive(Message)]
struct PushRequest {
    #[prost(message, repeated, tag = "1")]
    series: Vec<Series>,
}

#[derive(Message)]
struct Series {
    #[prost(message, repeated, tag = "1")]
    labels: Vec<Pair>,
    #[prost(message, repeated, tag = "2")]
    uploads: Vec<Upload>,
}

#[derive(Message)]
struct Pair {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    value: String,
}

#[derive(Message)]
struct Upload {
    #[prost(bytes = "vec", tag = "1")]
    pprof: Vec<u8>,
}

impl Pyroscope {
    /// `flags` are those of the real server's command line.
    pub fn start(flags: &[&str]) -> Self {
        let replaces_dots = flags.contains(&"-validation.disable-label-sanitization=false");
        let store = Arc::new(Mutex::new(Store { replaces_dots, ..Store::default() }));
        let [http, grpc] = [false, true].map(|is_grpc| {
            let store = Arc::clone(&store);
            Mock::start(is_grpc, move |_, request| store.lock().unwrap().answer(request, is_grpc))
        });
        Self { http, grpc, store }
    }

    /// The next profiles meet these refusals, one each.
    pub fn plan(&self, refusals: impl IntoIterator<Item = Refusal>) {
        self.store.lock().unwrap().planned.extend(refusals);
    }

    /// One for each request that failed.
    pub fn refusals(&self) -> Vec<Refusal> {
        self.store.lock().unwrap().refusals.clone()
    }

    /// What each request so far would take of a burst, from 0 to 1 if it can pass at all.
    pub fn shares_of_burst(&self) -> Vec<f64> {
        self.store.lock().unwrap().request_bytes.iter().map(|&bytes| bytes as f64 / BURST_BYTES).collect()
    }

    /// What a query finds after compaction, by series.
    pub fn series(&self) -> BTreeMap<Labels, Stacks> {
        let mut series = BTreeMap::<_, Stacks>::new();
        for ((labels, _), stacks) in &self.store.lock().unwrap().rows {
            let sums = series.entry(labels.clone()).or_default();
            stacks.iter().for_each(|(stack, value)| *sums.entry(stack.clone()).or_default() += value);
        }
        series
    }

    pub fn total(&self) -> i64 {
        self.store.lock().unwrap().rows.values().flat_map(|stacks| stacks.values()).sum()
    }
}

impl Store {
    fn answer(&mut self, request: &Received, is_grpc: bool) -> Reply {
        let content_type = request.headers.get("content-type").map_or("", |value| value.to_str().unwrap());
        let route = request.target.rsplit_once('/').map_or("", |(_, last)| last);
        // pkg/api/api.go has the routes, and pkg/ingester/otlp/ingest_handler.go wants an exact type.
        let profiles = match (route, content_type) {
            ("Export", _) if is_grpc => otlp::convert(&request.body[5..]),
            ("profiles", "application/x-protobuf" | "application/protobuf") => {
                // The handler reads no status in a conversion's error, and so answers 500.
                otlp::convert(&request.body).map_err(|_| Refusal::Fault)
            }
            ("Push", "application/proto") => unpack(&request.body),
            ("profiles" | "Push", _) => return Reply::status(415, &[]),
            _ => return Reply::status(if is_grpc { 12 } else { 404 }, &[]),
        };
        // pkg/distributor/distributor.go: each profile is tried, whatever becomes of the others.
        let refusal = profiles.map_or_else(Some, |profiles| {
            self.request_bytes.push(profiles.iter().map(|(labels, profile)| size(labels, profile)).sum());
            let results =
                profiles.into_iter().map(|(labels, profile)| self.take(&labels, profile, request.time));
            results.filter_map(Result::err).collect::<Vec<_>>().into_iter().next()
        });
        let Some(refusal) = refusal else { return Reply::default() };
        self.refusals.push(refusal.clone());
        // pkg/util/http/error.go and ingest_handler.go. No answer says when to try again.
        let (status, code, message) = match refusal {
            Refusal::Invalid(message) => (400, 3, message),
            Refusal::RateLimit => (429, 8, "push rate limit exceeded".into()),
            Refusal::Fault => (500, 2, "no segment writer".into()),
        };
        Reply { body: message.into(), ..Reply::status(if is_grpc { code } else { status }, &[]) }
    }

    fn take(&mut self, labels: &Labels, profile: Profile, now: Instant) -> Result<(), Refusal> {
        self.planned.pop_front().map_or(Ok(()), Err)?;
        self.limit_rate(size(labels, &profile), now)?;
        validate(&profile, labels)?;

        let mut groups = BTreeMap::<Vec<_>, Stacks>::new();
        for sample in &profile.samples {
            // pkg/pprof/pprof.go keeps labels of text, and pkg/model/pprofsplit/pprof_split.go makes a
            // series of each set of them, but for the ids of a span.
            let pairs = sample.labels.iter().map(|label| (profile.text(label.key), profile.text(label.text)));
            let pairs =
                pairs.filter(|(key, text)| !text.is_empty() && !["span_id", "trace_id"].contains(key));
            // pkg/validation/validate.go keeps the frames that are nearest the root.
            let kept = &sample.locations[sample.locations.len().saturating_sub(MAX_DEPTH)..];
            *groups.entry(pairs.collect()).or_default().entry(profile.names(kept)).or_default() +=
                sample.values[0];
        }
        let mut rows = BTreeMap::<_, Stacks>::new();
        for (pairs, stacks) in groups {
            // pprof_split.go: a label of the profile wins over a sample's.
            let own = pairs.into_iter().map(|(name, value)| (name.into(), value.into()));
            let sums = rows.entry(self.checked(own.chain(labels.clone()).collect())?).or_default();
            stacks.into_iter().for_each(|(stack, value)| *sums.entry(stack).or_default() += value);
        }
        // pkg/block/section_profiles.go: of the rows with one series and time, compaction keeps one.
        for (labels, stacks) in rows {
            self.rows.entry((labels, profile.time_nanos)).or_insert(stacks);
        }
        Ok(())
    }

    /// pkg/distributor/distributor.go: a token bucket.
    fn limit_rate(&mut self, bytes: usize, now: Instant) -> Result<(), Refusal> {
        let paid = |(debt, then): (f64, Instant)| debt - (now - then).as_secs_f64() * BYTES_PER_SECOND;
        let debt = self.debt.map_or(0.0, paid).max(0.0) + bytes as f64;
        if debt > BURST_BYTES {
            return Err(Refusal::RateLimit);
        }
        self.debt = Some((debt, now));
        Ok(())
    }

    /// pkg/validation/validate.go
    fn checked(&self, labels: Labels) -> Result<Labels, Refusal> {
        require(labels.len() <= MAX_LABELS, "too many labels")?;
        let has = |name: &str| labels.get(name).is_some_and(|value| !value.is_empty());
        require(has("__name__") && has("service_name"), "no name, or no service")?;
        let mut checked = Labels::new();
        for (name, value) in &labels {
            require((1..=MAX_NAME_BYTES).contains(&name.len()), "the length of a label's name")?;
            require(value.len() <= MAX_VALUE_BYTES, "the length of a label's value")?;
            let name = if self.replaces_dots { name.replace('.', "_") } else { name.clone() };
            let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
                && !name.as_bytes()[0].is_ascii_digit();
            require(is_plain || !self.replaces_dots, "invalid label name")?;
            require(
                checked.insert(name, value.clone()).is_none_or(|other| other == *value),
                "duplicate label",
            )?;
        }
        Ok(checked)
    }
}

/// pkg/distributor/distributor.go: the rate limit counts the uncompressed pprof and its labels.
fn size(labels: &Labels, profile: &Profile) -> usize {
    profile.encoded_len() + labels.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>()
}

fn require(holds: bool, message: &str) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(Refusal::Invalid(message.into())) }
}

/// pkg/distributor/distributor.go
fn unpack(body: &[u8]) -> Result<Vec<(Labels, Profile)>, Refusal> {
    let request = PushRequest::decode(body).map_err(|error| Refusal::Invalid(error.to_string()))?;
    let mut profiles = Vec::new();
    for Series { labels, uploads } in request.series {
        let mut labels: Labels = labels.into_iter().map(|pair| (pair.name, pair.value)).collect();
        labels.entry("service_name".into()).or_insert("unknown_service".into());
        for upload in uploads {
            let bytes = pprof::gunzip(&upload.pprof).ok_or(Refusal::Fault)?;
            require(bytes.len() <= MAX_PROFILE_BYTES, "the profile is too large")?;
            profiles.push((labels.clone(), Profile::parse(&bytes).ok_or(Refusal::Fault)?));
        }
    }
    require(!profiles.is_empty(), "no profiles received").map(|()| profiles)
}

/// pkg/validation/validate.go
fn validate(profile: &Profile, labels: &Labels) -> Result<(), Refusal> {
    let (time, now) = (SystemTime::UNIX_EPOCH + Duration::from_nanos(profile.time_nanos), SystemTime::now());
    let untimely = format!("{labels:?} is outside of ingestion window");
    require((now - MAX_AGE..now + MAX_LEAD).contains(&time), &untimely)?;
    require(profile.samples.len() <= MAX_SAMPLES, "too many samples")?;
    require(profile.strings.first().is_some_and(String::is_empty), "the first string is not empty")?;
    let types = &profile.sample_types;
    require(!types.is_empty() && types.iter().all(|kind| !profile.text(kind.name).contains('-')), "a type")?;
    profile.samples.iter().try_for_each(|sample| {
        require(sample.labels.len() <= MAX_SAMPLE_LABELS, "too many labels on a sample")?;
        require(sample.values.len() == types.len(), "a sample has not one value for each type")
    })
}
