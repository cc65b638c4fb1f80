//! Requests to a socket that an ordinary user controls, and that must not be able to harm the agent.

use std::io;
use std::sync::Arc;

use bollard::BollardRequest;
use bollard::errors::Error;
use hyper::Response;
use hyper::body::Incoming;
use hyper::header::{HOST, HeaderValue};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::sync::Mutex;

const MAX_REPLY_BYTES: u64 = 256 << 10;
/// After this many bytes, the event stream is opened again where it left off.
const MAX_EVENT_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub(super) struct Transport {
    path: Arc<str>,
    user: u32,
    /// The path may be on a file system that hangs. This lock lets that block at most one thread.
    turn: Arc<Mutex<()>>,
}

impl Transport {
    pub fn new(endpoint: &str, user: u32) -> Self {
        Self { path: endpoint.trim_start_matches("unix://").into(), user, turn: Arc::default() }
    }

    pub async fn send(self, mut request: BollardRequest) -> Result<Response<Incoming>, Error> {
        let max_bytes =
            if request.uri().path().ends_with("/events") { MAX_EVENT_BYTES } else { MAX_REPLY_BYTES };
        let (reader, writer) = self.connect().await?.into_split();
        let stream = TokioIo::new(tokio::io::join(reader.take(max_bytes), writer));
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        tokio::spawn(connection);
        request.headers_mut().insert(HOST, HeaderValue::from_static("docker"));
        Ok(sender.send_request(request).await?)
    }

    async fn connect(self) -> io::Result<UnixStream> {
        let (turn, path) = (self.turn.lock_owned().await, self.path);
        let connect = move || (std::os::unix::net::UnixStream::connect(&*path), drop(turn)).0;
        let stream = tokio::task::spawn_blocking(connect).await??;
        stream.set_nonblocking(true)?;
        let stream = UnixStream::from_std(stream)?;
        // A link must not make root talk to someone else's service.
        match stream.peer_cred()?.uid() == self.user {
            true => Ok(stream),
            false => Err(io::Error::other("another user listens on it")),
        }
    }
}
