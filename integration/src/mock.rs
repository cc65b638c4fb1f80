//! A server on loopback that injects faults, and stands in for a proxy. Pyroscope and Coroot are built on it.

pub mod coroot;
mod pprof;
pub mod pyroscope;

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};

#[derive(Clone)]
pub struct Received {
    /// The path and query, or the whole URL.
    pub target: String,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    pub time: Instant,
}

#[derive(Clone, Default)]
pub struct Reply {
    /// The HTTP status or the gRPC code. 0 is success in both.
    pub status: u16,
    /// Trailers, in gRPC.
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    pub delay: Duration,
    /// The reply breaks off after its body has begun.
    pub is_reset: bool,
}

impl Reply {
    pub fn status(status: u16, headers: &[(&'static str, &str)]) -> Self {
        Self {
            status,
            headers: headers.iter().map(|&(name, value)| (name, value.into())).collect(),
            ..Self::default()
        }
    }
}

type Script = dyn Fn(usize, &Received) -> Reply + Send + Sync;

/// Serves until the test's process ends.
#[derive(Clone)]
pub struct Mock {
    pub endpoint: String,
    is_grpc: bool,
    script: Arc<Script>,
    received: Arc<Mutex<Vec<Received>>>,
}

impl Mock {
    /// `script` gets each request with the number of those before it.
    pub fn start(is_grpc: bool, script: impl Fn(usize, &Received) -> Reply + Send + Sync + 'static) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let mock = Self { endpoint, is_grpc, script: Arc::new(script), received: Arc::default() };
        let (server, runtime) =
            (mock.clone(), tokio::runtime::Builder::new_current_thread().enable_all().build());
        std::thread::spawn(move || {
            runtime.unwrap().block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener).unwrap();
                while let Ok((stream, _)) = listener.accept().await {
                    tokio::spawn(server.clone().serve(TokioIo::new(stream)));
                }
            });
        });
        mock
    }

    pub fn received(&self) -> Vec<Received> {
        self.received.lock().unwrap().clone()
    }

    async fn serve(self, stream: TokioIo<tokio::net::TcpStream>) -> hyper::Result<()> {
        let is_grpc = self.is_grpc;
        let service = hyper::service::service_fn(move |request| self.clone().respond(request));
        match is_grpc {
            true => http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await,
            false => http1::Builder::new().serve_connection(stream, service).await,
        }
    }

    async fn respond(
        self,
        request: Request<Incoming>,
    ) -> hyper::Result<Response<http_body_util::combinators::BoxBody<Bytes, io::Error>>> {
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes().into();
        let request =
            Received { target: head.uri.to_string(), headers: head.headers, body, time: Instant::now() };
        let reply = {
            let mut received = self.received.lock().unwrap();
            received.push(request.clone());
            (self.script)(received.len() - 1, &request)
        };
        tokio::time::sleep(reply.delay).await;

        let mut headers: HeaderMap = reply
            .headers
            .iter()
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
            .collect();
        let (mut response, mut body, mut trailers) = (Response::builder(), reply.body, None);
        if self.is_grpc {
            response = response.header("content-type", "application/grpc");
            let message = [&[0][..], &(body.len() as u32).to_be_bytes(), &body].concat();
            body = if reply.status == 0 { message } else { Vec::new() };
            body.truncate(if reply.is_reset { 3 } else { usize::MAX });
            headers.insert("grpc-status", reply.status.into());
            trailers = Some(headers);
        } else {
            response = response.status(reply.status.max(200)).header("transfer-encoding", "chunked");
            response.headers_mut().unwrap().extend(headers);
        }
        let end = async move {
            if reply.is_reset {
                // Lets the start of the reply leave first.
                tokio::time::sleep(Duration::from_millis(20)).await;
                return Some(Err(io::ErrorKind::ConnectionReset.into()));
            }
            trailers.map(Ok)
        };
        Ok(response
            .body(Full::new(body.into()).map_err(|never| match never {}).with_trailers(end).boxed())
            .unwrap())
    }
}
