//! `/healthz`, `/readyz` and `/metrics`, or the one path of the Collector's `health_check`.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use stacktap_export::metrics::prometheus_text;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;

use super::Question;

const MAX_CONNECTIONS: usize = 32;
const MAX_HEAD_BYTES: usize = 16 << 10;
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);
const CONNECTION_TIME: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub enum Routes {
    Own,
    /// Readiness alone, at a path that a reload may change. Its address is often open to the network.
    HealthCheck(watch::Receiver<String>),
}

impl Routes {
    /// Which of the agent's own paths this one stands for.
    fn resolve<'a>(&self, path: &'a str) -> Option<&'a str> {
        let Self::HealthCheck(wanted) = self else { return Some(path) };
        // As in Go's server, a path that ends in a slash takes all that are below it.
        let wanted = wanted.borrow();
        (path == *wanted || wanted.ends_with('/') && path.starts_with(&*wanted)).then_some("/readyz")
    }
}

pub fn listen(
    address: SocketAddr,
    routes: Routes,
    ask: mpsc::Sender<Question>,
) -> io::Result<impl Future<Output = ()> + use<>> {
    let listener = std::net::TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    Ok(async move {
        let mut connections = Vec::<JoinHandle<()>>::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // The likely cause is a lack of file descriptors, so trying again at once would not help.
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            };
            connections.retain(|connection| !connection.is_finished());
            // The oldest connection is closed, so that idle clients cannot keep a probe out.
            if connections.len() == MAX_CONNECTIONS {
                connections.remove(0).abort();
            }
            connections.push(tokio::spawn(serve(stream, routes.clone(), ask.clone())));
            // The pause limits the rate: anyone on the host may connect, and each answer runs on the thread
            // that exports.
            tokio::time::sleep(ACCEPT_PAUSE).await;
        }
    })
}

async fn serve(stream: TcpStream, routes: Routes, ask: mpsc::Sender<Question>) {
    let service = hyper::service::service_fn(|request: Request<_>| {
        let (routes, ask) = (routes.clone(), ask.clone());
        async move {
            let (status, text) = match routes.resolve(request.uri().path()) {
                Some(path) => respond(request.method(), path, &ask).await,
                None => (StatusCode::NOT_FOUND, "expected the `path` of `health_check`\n".into()),
            };
            let mut response = Response::new(text);
            *response.status_mut() = status;
            let kind = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
            response.headers_mut().insert(CONTENT_TYPE, kind);
            Ok::<_, Infallible>(response)
        }
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    let _ = tokio::time::timeout(CONNECTION_TIME, connection).await;
}

/// `None` while the agent is flushing.
async fn answer<T>(ask: &mpsc::Sender<Question>, question: fn(oneshot::Sender<T>) -> Question) -> Option<T> {
    let (sender, answer) = oneshot::channel();
    ask.send(question(sender)).await.ok()?;
    answer.await.ok()
}

async fn respond(method: &Method, path: &str, ask: &mpsc::Sender<Question>) -> (StatusCode, String) {
    let ok = |is_good: bool| is_good.then(|| "ok\n".to_owned());
    let text = match path {
        _ if method != Method::GET && method != Method::HEAD => {
            return (StatusCode::METHOD_NOT_ALLOWED, "expected GET\n".into());
        }
        "/healthz" => ok(answer(ask, Question::IsAlive).await.unwrap_or(true)),
        "/readyz" => ok(answer(ask, Question::IsReady).await.unwrap_or(false)),
        "/metrics" => answer(ask, Question::Scrape).await.map(|metrics| prometheus_text(&metrics)),
        _ => return (StatusCode::NOT_FOUND, "expected /healthz, /readyz or /metrics\n".into()),
    };
    text.map_or((StatusCode::SERVICE_UNAVAILABLE, "not sampling\n".into()), |text| (StatusCode::OK, text))
}
