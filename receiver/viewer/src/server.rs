//! A read-only HTTP server for one page and its profiles. Whatever clients do, it
//! holds a bounded number of connections, each for a bounded time.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use stacktap_formats::Recording;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::Page;
use crate::access::{Access, random_token};
use crate::routes::{Profiles, Site};

const USUAL_PORT: u16 = 7117;
const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const REQUEST_TIME: Duration = Duration::from_secs(10);
const CONNECTION_TIME: Duration = Duration::from_secs(120);
/// Each connection makes one request, so this bounds the CPU time that clients can take.
const PAUSE_BETWEEN_CONNECTIONS: Duration = Duration::from_millis(5);

#[derive(Clone, Default, PartialEq)]
pub struct ServerOptions {
    /// `HOST:PORT`. Without one: loopback, on the usual port or, if that is taken, on any other.
    pub endpoint: Option<String>,
    /// Without one, it is random and is part of [`Server::url`].
    pub token: Option<String>,
    /// Names that clients may use, beside `localhost` and the endpoint's own.
    pub allowed_hosts: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot listen on {0}: {1}")]
    Listen(String, io::Error),
    #[error("cannot make a token: {0}")]
    Token(getrandom::Error),
    #[error("cannot keep a history in {}: {}", .0.display(), .1)]
    History(PathBuf, stacktap_history::Error),
}

/// Serves until it is dropped.
pub struct Server {
    endpoint: Option<String>,
    listener: Arc<TcpListener>,
    random_token: Option<String>,
    url: String,
    _task: Task,
}

/// Ends when it is dropped.
struct Task(JoinHandle<()>);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Server {
    /// Must be called inside a tokio runtime. The API answers from `recording`.
    pub fn start(
        options: &ServerOptions,
        page: &Page,
        recording: Option<Recording>,
    ) -> Result<Self, StartError> {
        Self::serve(
            options,
            page,
            recording.map_or(Profiles::InPage, |recording| Profiles::Saved(recording.into())),
            None,
        )
    }

    /// Takes over the socket and the random token of `previous`, if they are still what is asked for.
    pub(crate) fn serve(
        options: &ServerOptions,
        page: &Page,
        profiles: Profiles,
        previous: Option<&Self>,
    ) -> Result<Self, StartError> {
        let endpoint = options.endpoint.as_deref();
        let cannot_listen = |error| StartError::Listen(endpoint.unwrap_or("loopback").into(), error);
        let listener = match previous {
            Some(previous) if previous.endpoint == options.endpoint => previous.listener.clone(),
            _ => listen(endpoint, previous.map(|previous| &previous.listener)).map_err(cannot_listen)?,
        };
        let mut address = listener.local_addr().map_err(cannot_listen)?;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let random_token = match (&options.token, previous.and_then(|previous| previous.random_token.clone()))
        {
            (Some(_), _) => None,
            (None, kept) => Some(kept.map_or_else(random_token, Ok).map_err(StartError::Token)?),
        };
        // A configured token is a secret, and stays out of the log.
        let url = format!("http://{address}/?token={}", random_token.as_deref().unwrap_or("TOKEN"));
        let token = options.token.as_ref().or(random_token.as_ref()).expect("there is one or the other");
        let own_name =
            endpoint.and_then(|endpoint| endpoint.rsplit_once(':')).map(|(host, _)| host.to_owned());
        let access = Access::new(token, options.allowed_hosts.iter().cloned().chain(own_name).collect());
        let site = Arc::new(Site::new(access, page, profiles));
        let task = Task(tokio::spawn(accept(listener.clone(), site)));
        Ok(Self { endpoint: options.endpoint.clone(), listener, random_token, url, _task: task })
    }

    pub fn url(&self) -> &str {
        &self.url
    }
}

/// Keeps `running` if the endpoint is another name for its address.
fn listen(endpoint: Option<&str>, running: Option<&Arc<TcpListener>>) -> io::Result<Arc<TcpListener>> {
    let addresses: Vec<_> = match endpoint {
        Some(endpoint) => endpoint.to_socket_addrs()?.collect(),
        None => [USUAL_PORT, 0].map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port))).into(),
    };
    if let Some(running) = running
        && addresses.contains(&running.local_addr()?)
    {
        return Ok(Arc::clone(running));
    }
    let listener = std::net::TcpListener::bind(&addresses[..])?;
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener).map(Arc::new)
}

async fn accept(listener: Arc<TcpListener>, site: Arc<Site>) {
    let mut connections = VecDeque::<Task>::new();
    loop {
        // An error here is either the client's fault or a temporary lack of file descriptors.
        if let Ok((stream, _)) = listener.accept().await {
            connections.retain(|connection| !connection.0.is_finished());
            // The oldest connection is closed, so that idle connections cannot shut others out.
            if connections.len() == MAX_CONNECTIONS {
                connections.pop_front();
            }
            connections.push_back(Task(tokio::spawn(converse(stream, site.clone()))));
        }
        sleep(PAUSE_BETWEEN_CONNECTIONS).await;
    }
}

async fn converse(stream: TcpStream, site: Arc<Site>) {
    let Ok(local) = stream.local_addr() else { return };
    let service = service_fn(|request| site.answer(request.map(drop), local.ip()).map(Ok::<_, Infallible>));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIME)
        .max_buf_size(MAX_REQUEST_BYTES)
        .keep_alive(false)
        .serve_connection(TokioIo::new(stream), service);
    // A client that fails harms only itself, and must not be able to fill the log.
    let _ = timeout(CONNECTION_TIME, connection).await;
}
