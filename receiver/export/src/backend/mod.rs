//! What each backend wants: how samples become requests, and where those go.

mod coroot;
mod otlp;
mod pyroscope;
#[cfg(test)]
pub(crate) mod testing;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceResponse as Reply;
use prost::Message;
use stacktap_model::{Event, Measure, Profile, Resource, Sample};

pub(crate) use self::otlp::Gathering;
use crate::file::{FileOptions, RotatingFile};
use crate::queue::{Request, blocking};
use crate::retry::Failure;
use crate::transport::{Client, ClientOptions, Protocol, SetupError};

const GRPC_METHOD: &str = "/opentelemetry.proto.collector.profiles.v1development.ProfilesService/Export";

#[derive(Clone)]
pub enum Backend {
    Otlp {
        client: ClientOptions,
        /// Over HTTP, the endpoint is the whole URL: no path is added.
        is_whole_url: bool,
    },
    Pyroscope(ClientOptions),
    Coroot(ClientOptions),
    File(FileOptions),
}

impl Backend {
    pub(crate) fn takes(&self, event: &Event) -> bool {
        !matches!(self, Self::Coroot(_)) || matches!(event.measure, Measure::Ticks { .. })
    }

    /// `None` for a file.
    pub fn client(&self) -> Option<&ClientOptions> {
        match self {
            Self::Otlp { client, .. } | Self::Pyroscope(client) | Self::Coroot(client) => Some(client),
            Self::File(_) => None,
        }
    }

    /// Where profiles go, without any part of a URL that could hold a secret.
    pub fn location_for_log(&self) -> String {
        match self {
            Self::File(file) => file.path.display().to_string(),
            server => server.client().map(ClientOptions::origin).unwrap_or_default(),
        }
    }

    /// Whether requests that were encoded for this backend can be sent to `other`.
    pub(crate) fn encodes_as(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File(own), Self::File(other)) => own.format == other.format,
            _ => std::mem::discriminant(self) == std::mem::discriminant(other),
        }
    }

    /// The default limit on the size of a request, before compression.
    pub(crate) fn default_request_bytes(&self) -> usize {
        match self {
            // This is half of Pyroscope's burst size, so an upload passes even while other senders use part
            // of the burst.
            Self::Pyroscope(_) => 1_000_000,
            // gRPC servers commonly refuse more than 4 MiB.
            _ => 4_000_000,
        }
    }

    /// Leaves out a sample that alone exceeds `limit_bytes`. `place` is as in [`Part`].
    pub(crate) fn encode(
        &self,
        profile: &Profile,
        samples: &[Sample],
        place: u64,
        limit_bytes: usize,
    ) -> Vec<Request> {
        let batch = Part { samples, place };
        match self {
            _ if samples.is_empty() => Vec::new(),
            Self::Otlp { .. } => otlp::encode(profile, batch, limit_bytes),
            Self::Pyroscope(_) => pyroscope::encode(profile, batch, limit_bytes),
            Self::Coroot(_) => coroot::encode(profile, samples, limit_bytes),
            Self::File(file) => {
                let mut sorted = samples.to_vec();
                sorted.sort_unstable();
                let encode = |part: Part<'_>| Some(file.format.encode(&profile.subset(part.samples).0));
                let bodies = split(Part { samples: &sorted, place }, limit_bytes, encode);
                bodies.into_iter().map(|(body, samples)| request(String::new(), body, samples)).collect()
            }
        }
    }

    pub(crate) fn destination(&self) -> Result<Destination, SetupError> {
        let (client, route, content_type) = match self {
            Self::Otlp { client, is_whole_url } => {
                let route = match (client.protocol, is_whole_url) {
                    (Protocol::Grpc, _) => GRPC_METHOD,
                    (Protocol::Http, true) => "",
                    (Protocol::Http, false) => "/v1development/profiles",
                };
                return Ok(Destination::Otlp(Client::new(client)?, route));
            }
            // Pyroscope answers 500 while it restarts, or while its storage fails.
            Self::Pyroscope(client) => (
                Client::new(client)?.retrying_status_500(),
                "/push.v1.PusherService/Push",
                "application/proto",
            ),
            Self::Coroot(client) => (Client::new(client)?, "/v1/profiles", "application/octet-stream"),
            Self::File(file) => return Ok(Destination::File(Arc::new(RotatingFile::new(file)?.into()))),
        };
        Ok(Destination::Upload { client, route, content_type })
    }
}

fn request(route: String, mut body: Vec<u8>, samples: u32) -> Request {
    // The queue accounts for the body's length, so the body must have no spare capacity.
    body.shrink_to_fit();
    Request { route, body: body.into(), samples }
}

/// Some of a batch's samples.
#[derive(Clone, Copy)]
struct Part<'a> {
    samples: &'a [Sample],
    /// How many of the batch's samples come before these. Pyroscope keeps only one profile for each set
    /// of labels and nanosecond, so a part's time is moved by this many nanoseconds.
    place: u64,
}

impl Part<'_> {
    fn split_at(self, count: usize) -> (Self, Self) {
        let (first, second) = self.samples.split_at(count);
        (Self { samples: first, ..self }, Self { samples: second, place: self.place + count as u64 })
    }
}

/// Splits the samples in half, repeatedly, until `encode` accepts each part and its body is within the limit.
/// Returns each body with its number of samples. The samples must be sorted, so that neighbours share as many
/// table entries as possible.
fn split(
    whole: Part<'_>,
    limit_bytes: usize,
    encode: impl Fn(Part<'_>) -> Option<Vec<u8>>,
) -> Vec<(Vec<u8>, u32)> {
    let (mut bodies, mut pending) = (Vec::new(), vec![whole]);
    while let Some(part) = pending.pop() {
        match encode(part).filter(|body| body.len() <= limit_bytes) {
            Some(body) => bodies.push((body, part.samples.len() as u32)),
            None if part.samples.len() > 1 => {
                let (first, second) = part.split_at(part.samples.len() / 2);
                pending.extend([second, first]);
            }
            None => {}
        }
    }
    bodies
}

type Labels = BTreeMap<String, String>;

/// Groups the samples by event and set of labels, and sorts each group. Threads are removed, since no upload
/// format tells them apart.
fn series(
    profile: &Profile,
    samples: &[Sample],
    labels_of: impl Fn(&Resource) -> Labels,
) -> Vec<(Labels, Vec<Sample>)> {
    let labels: Vec<_> = profile.resources.iter().map(labels_of).collect();
    let mut series = BTreeMap::<_, Vec<_>>::new();
    for sample in samples {
        series
            .entry((&labels[sample.resource as usize], sample.event))
            .or_default()
            .push(Sample { thread: None, ..*sample });
    }
    series.values_mut().for_each(|samples| samples.sort_unstable());
    series.into_iter().map(|((labels, _), samples)| (labels.clone(), samples)).collect()
}

/// The attributes that have a value, as text.
fn texts(resource: &Resource) -> impl Iterator<Item = (&str, String)> {
    let texts = resource.attributes.iter().map(|attribute| (&*attribute.key, attribute.value.to_string()));
    texts.filter(|(key, text)| !key.is_empty() && !text.is_empty())
}

fn service_name(resource: &Resource) -> String {
    let name = texts(resource).find(|(key, _)| *key == "service.name");
    name.map_or_else(|| format!("unknown_service:{}", resource.name), |(_, name)| name)
}

/// A clone has a connection of its own.
#[derive(Clone)]
pub(crate) enum Destination {
    Otlp(Client, &'static str),
    Upload { client: Client, route: &'static str, content_type: &'static str },
    File(Arc<Mutex<RotatingFile>>),
}

pub(crate) enum Accepted {
    Wholly,
    WithWarning(String),
    Partly { rejected_profiles: i64, reason: String },
}

impl Destination {
    pub async fn send(&mut self, request: Request) -> Result<Accepted, Failure> {
        match self {
            Self::Otlp(client, route) => {
                let reply = client
                    .post(route, "application/x-protobuf", request.body)
                    .await
                    .map_err(with_otlp_hint)
                    .map_err(pyroscope::with_hint)?;
                let partial =
                    Reply::decode(reply).ok().and_then(|reply| reply.partial_success).unwrap_or_default();
                let reason = client.fit_for_log(&partial.error_message);
                Ok(match partial.rejected_profiles {
                    ..=0 if reason.is_empty() => Accepted::Wholly,
                    ..=0 => Accepted::WithWarning(reason),
                    rejected_profiles => Accepted::Partly { rejected_profiles, reason },
                })
            }
            Self::Upload { client, route, content_type } => {
                let route = format!("{route}{}", request.route);
                client
                    .post(&route, content_type, request.body)
                    .await
                    .map(|_| Accepted::Wholly)
                    .map_err(pyroscope::with_hint)
            }
            Self::File(file) => {
                let file = Arc::clone(file);
                let write = move || file.lock().unwrap_or_else(PoisonError::into_inner).write(&request.body);
                blocking(write).await.map(|()| Accepted::Wholly).map_err(|error| Failure::passing(&error))
            }
        }
    }
}

/// Names the likely cause of an OTLP server's refusal.
fn with_otlp_hint(mut failure: Failure) -> Failure {
    let says = |words: &[&str]| words.iter().any(|word| failure.message.contains(word));
    failure.message += if says(&["Unimplemented:", "HTTP 404"]) {
        " (has the Collector a profiles pipeline, and --feature-gates=+service.profilesSupport?)"
    } else if says(&["unmarshal", "wireType"]) {
        " (the Collector must be v0.148 or later)"
    } else if says(&["larger than max", "HTTP 413", "body too large"]) {
        " (lower `max_request_bytes`)"
    } else {
        ""
    };
    failure
}
