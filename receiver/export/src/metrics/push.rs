//! Sends metrics through OpenTelemetry's SDK and opentelemetry-otlp. They only encode. Our own transport
//! sends the request, so that metrics support the same protocols, TLS, proxies and sockets as profiles.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Duration;

use bytes::Bytes;
use opentelemetry::KeyValue;
use opentelemetry::metrics::{AsyncInstrument, Meter, MeterProvider};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{MetricExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::{PeriodicReader, SdkMeterProvider};
use stacktap_model::{Attribute, Value};
use tokio::sync::{oneshot, watch};

use super::{Kind, Metric, Point};
use crate::transport::{Client, ClientOptions, Protocol, SetupError, gunzip};

/// The SDK's own timer is not used: an export follows each [`Pusher::push`].
const NEVER: Duration = Duration::from_secs(100 * 365 * 86_400);

type Latest = Arc<Mutex<HashMap<&'static str, Vec<Point>>>>;

/// Where metrics go.
#[derive(Clone)]
pub struct Server {
    name: String,
    client: Client,
    route: &'static str,
}

impl Server {
    pub fn new(name: &str, options: &ClientOptions) -> Result<Self, SetupError> {
        let route = match options.protocol {
            Protocol::Grpc => "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
            Protocol::Http => "/v1/metrics",
        };
        Ok(Self { name: name.into(), client: Client::new(options)?, route })
    }
}

/// Has threads of its own, since the SDK blocks.
pub struct Pusher {
    server: watch::Sender<Server>,
    waiting: Arc<Mutex<Option<Vec<Metric>>>>,
    news: mpsc::SyncSender<()>,
    ended: oneshot::Receiver<()>,
}

impl Pusher {
    /// Must be called inside a tokio runtime. `attributes` describe the agent.
    pub fn start(server: Server, attributes: &[Attribute]) -> Result<Self, SetupError> {
        let ((bodies, parcels), (server, servers)) = (tokio::sync::mpsc::channel(1), watch::channel(server));
        tokio::spawn(carry(servers, parcels));
        // Both settings are given explicitly. Otherwise the OTEL_* variables, which are meant for profiles,
        // would choose them.
        let exporter = MetricExporter::builder()
            .with_http()
            .with_protocol(opentelemetry_otlp::Protocol::HttpBinary)
            .with_compression(opentelemetry_otlp::Compression::Gzip)
            .with_endpoint("http://localhost")
            .with_http_client(Handover(bodies))
            .build()
            .map_err(|error| SetupError::Metrics(error.to_string()))?;
        let texts = attributes.iter().filter_map(|Attribute { key, value, .. }| match value {
            Value::Text(text) => Some(KeyValue::new(key.clone(), text.clone())),
            _ => None,
        });
        let resource = Resource::builder_empty().with_attributes(texts).build();

        let waiting = Arc::<Mutex<Option<_>>>::default();
        let slot = Arc::clone(&waiting);
        let ((news, received), (end, ended)) = (mpsc::sync_channel(1), oneshot::channel());
        let thread = std::thread::Builder::new().name("stacktap-metrics".into()).spawn(move || {
            let take = |()| slot.lock().unwrap_or_else(PoisonError::into_inner).take();
            record(exporter, resource, received.into_iter().filter_map(take));
            let _ = end.send(());
        });
        thread.map_err(|error| SetupError::Metrics(error.to_string()))?;
        Ok(Self { server, waiting, news, ended })
    }

    /// Changes the server. Unlike a new pusher, this keeps the start time of the sums, so no backend counts
    /// them twice.
    pub fn redirect(&self, server: Server) {
        self.server.send_replace(server);
    }

    /// Replaces a reading that is still waiting, since this one holds the same totals and more.
    pub fn push(&self, metrics: Vec<Metric>) {
        *self.waiting.lock().unwrap_or_else(PoisonError::into_inner) = Some(metrics);
        let _ = self.news.try_send(());
    }

    /// Waits until there has been one attempt to send everything that was pushed.
    pub async fn finish(self) {
        drop(self.news);
        let _ = self.ended.await;
    }
}

fn record(exporter: MetricExporter, resource: Resource, readings: impl Iterator<Item = Vec<Metric>>) {
    let reader = PeriodicReader::builder(exporter).with_interval(NEVER).build();
    let provider = SdkMeterProvider::builder().with_resource(resource).with_reader(reader).build();
    let (meter, latest) = (provider.meter("stacktap"), Latest::default());
    let lock = || latest.lock().unwrap_or_else(PoisonError::into_inner);
    for metrics in readings {
        for metric in metrics {
            if lock().insert(metric.name, metric.points.clone()).is_none() {
                register(&meter, &metric, Arc::clone(&latest));
            }
        }
        let _ = provider.force_flush();
        // Otherwise the provider would send this reading again when it shuts down.
        lock().values_mut().for_each(Vec::clear);
    }
}

fn register(meter: &Meter, &Metric { name, help, kind, .. }: &Metric, latest: Latest) {
    let observe = move |instrument: &dyn AsyncInstrument<f64>| {
        for Point { labels, value } in &latest.lock().unwrap_or_else(PoisonError::into_inner)[name] {
            let labels: Vec<_> =
                labels.iter().map(|(key, value)| KeyValue::new(*key, value.clone())).collect();
            instrument.observe(*value, &labels);
        }
    };
    match kind {
        Kind::Counter => {
            _ = meter.f64_observable_counter(name).with_description(help).with_callback(observe).build();
        }
        Kind::Gauge => {
            _ = meter.f64_observable_gauge(name).with_description(help).with_callback(observe).build();
        }
    }
}

/// An encoded request, and a channel that is notified after the attempt to send it.
type Parcel = (Bytes, oneshot::Sender<()>);

async fn carry(mut servers: watch::Receiver<Server>, mut parcels: tokio::sync::mpsc::Receiver<Parcel>) {
    let mut server = servers.borrow_and_update().clone();
    while let Some((body, _done)) = parcels.recv().await {
        if servers.has_changed().unwrap_or(false) {
            server = servers.borrow_and_update().clone();
        }
        if let Err(failure) = server.client.post(server.route, "application/x-protobuf", body).await {
            tracing::warn!("{}: cannot export the agent's metrics: {}", server.name, failure.message);
        }
    }
}

#[derive(Debug)]
struct Handover(tokio::sync::mpsc::Sender<Parcel>);

#[async_trait::async_trait]
impl HttpClient for Handover {
    /// Reports no failure: [`carry`] has logged it, and totals need no retry.
    async fn send_bytes(&self, request: http::Request<Bytes>) -> Result<http::Response<Bytes>, HttpError> {
        let (done, is_done) = oneshot::channel();
        let _ = self.0.send((gunzip(request.body())?.into(), done)).await;
        let _ = is_done.await;
        Ok(http::Response::new(Bytes::new()))
    }
}
