//! A disk queue that a release left. Every later release must deliver it whole.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use stacktap_formats::Recording;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::*;

const QUEUE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/f78c4e9/otlp_grpc");
/// A gRPC message follows a flag for compression and its length. Alone, this is an empty message.
const GRPC_PREFIX: [u8; 5] = [0; 5];

/// Accepts every gRPC call on one connection, and passes its message on.
async fn serve(listener: TcpListener, messages: mpsc::UnboundedSender<Bytes>) {
    let answer = move |request: http::Request<Incoming>| {
        let messages = messages.clone();
        async move {
            assert!(request.uri().path().ends_with("ProfilesService/Export"));
            let body = request.into_body().collect().await.unwrap().to_bytes();
            messages.send(body.slice(GRPC_PREFIX.len()..)).unwrap();
            let status = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
            let reply =
                Full::new(&GRPC_PREFIX[..]).with_trailers(async { Some(Ok::<_, Infallible>(status)) });
            http::Response::builder().header("content-type", "application/grpc").body(reply)
        }
    };
    let connection = TokioIo::new(listener.accept().await.unwrap().0);
    let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    let _ = server.serve_connection(connection, hyper::service::service_fn(answer)).await;
}

#[tokio::test]
async fn a_queue_of_version_1_is_delivered_whole() {
    let directory = tempfile::tempdir().unwrap();
    let copy = directory.path().join("otlp_grpc");
    fs::create_dir(&copy).unwrap();
    for file in fs::read_dir(QUEUE).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), copy.join(file.file_name())).unwrap();
    }
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = ClientOptions {
        compression: Compression::None,
        timeout: Duration::from_secs(60),
        ..ClientOptions::new(Protocol::Grpc, format!("http://{}", listener.local_addr().unwrap()))
    };
    let (sender, mut messages) = mpsc::unbounded_channel();
    tokio::spawn(serve(listener, sender));

    let mut options = ExporterOptions::new(Backend::Otlp { client, is_whole_url: false });
    options.queue.storage = Some(StorageOptions { directory: directory.path().into(), size_bytes: 1 << 20 });
    let mut exporter = Exporter::start(Prepared::new("otlp_grpc", &options, None).unwrap());
    let delivery = exporter.finish(Instant::now() + Duration::from_secs(60)).await;
    assert_eq!((delivery.recovered, delivery.exported, delivery.queued), (114, 114, 0));

    let (mut counts, mut totals) = (Vec::new(), BTreeMap::<String, u64>::new());
    while let Ok(message) = messages.try_recv() {
        let profile = Recording::decode("request.otlp", &message).unwrap().profile;
        counts.push(profile.samples.len());
        for sample in &profile.samples {
            let names = profile.lines(sample.stack).rev().map(|(_, line)| &*line.function.name);
            let names: Vec<_> = names.skip_while(|&name| name != "main").collect();
            *totals.entry(names.join(";")).or_default() += sample.value;
        }
    }
    assert_eq!(counts, [1, 20, 21, 20, 23, 29]);
    let sorting = "main;thirty;qsort_r;msort_with_tmp.part.0;by_weight;churn";
    let expected = [("main;sixty;churn", 66), ("main;ten;churn", 10), (sorting, 38)];
    assert_eq!(totals, expected.map(|(stack, total)| (stack.to_owned(), total)).into());
    let left: Vec<_> = fs::read_dir(&copy).unwrap().map(|file| file.unwrap().file_name()).collect();
    assert_eq!(left, ["lock"]);
}
