//! What the server answers.

use std::convert::Infallible;
use std::io;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::response::Builder;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use stacktap_formats::{Recording, chunk, page};
use stacktap_history::{Archive, Extent, Snapshot};
use stacktap_query::{Error, Filter, Format, Query, Question, Source, write_chunks};

use crate::Page;
use crate::access::{Access, parameter};
use crate::window::SharedWindow;
use crate::workers::Workers;

/// Making an answer takes about three times what its query counts.
const MAX_QUERY_BYTES: usize = 64 << 20;
/// The page gets no more than about this many samples of the history.
const PAGE_SAMPLES: u64 = 200_000;

type Body = BoxBody<Bytes, Infallible>;
type Outcome<T = (Builder, Body)> = Result<T, Refusal>;

struct Refusal(StatusCode, String);

#[derive(Clone)]
pub enum Profiles {
    /// The page is all there is.
    InPage,
    Saved(Arc<Recording>),
    Live(Live),
}

#[derive(Clone)]
pub struct Live {
    pub window: SharedWindow,
    pub archive: Option<Arc<Archive>>,
}

pub struct Site {
    access: Access,
    page: Bytes,
    profiles: Profiles,
    // Each kind of work has its own, so that a long query or a slow client does not stop the live view.
    packers: Workers,
    queries: Workers,
    streams: Workers,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = if matches!(error, Error::Source(..)) {
            StatusCode::INTERNAL_SERVER_ERROR
        } else {
            StatusCode::BAD_REQUEST
        };
        Self(status, error.to_string())
    }
}

impl From<stacktap_history::Error> for Refusal {
    fn from(error: stacktap_history::Error) -> Self {
        Error::Source("the history".into(), error.to_string()).into()
    }
}

fn unavailable() -> Refusal {
    Refusal(StatusCode::SERVICE_UNAVAILABLE, "The server cannot do that at the moment.".into())
}

fn of_type(media_type: &str) -> Builder {
    Response::builder().header(header::CONTENT_TYPE, media_type)
}

fn of_packs() -> Builder {
    of_type("application/octet-stream").header("stacktap-version", page::VERSION)
}

fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).boxed()
}

/// `seconds` is how `go tool pprof` asks for a length of time.
fn question_of<B>(request: &Request<B>) -> Outcome<Question> {
    let pairs = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes()).into_owned();
    let pairs = pairs.filter(|(key, _)| key != "token").map(|(key, value)| match &*key {
        "seconds" => ("from".into(), format!("{value}s")),
        _ => (key, value),
    });
    Ok(Question::of_parameters(pairs)?)
}

fn query_of<'a>(filter: &'a Filter, is_wanted: &'a dyn Fn() -> bool) -> Outcome<Query<'a>> {
    let mut query = Query::new(filter)?;
    (query.max_bytes, query.is_wanted) = (MAX_QUERY_BYTES.min(stacktap_memory::free_bytes() / 4), is_wanted);
    Ok(query)
}

impl Live {
    fn snapshot(&self) -> stacktap_history::Result<Snapshot> {
        let in_memory = || Ok(Snapshot::in_memory(self.window.lock().all(Instant::now())));
        self.archive.as_ref().map_or_else(in_memory, |archive| archive.snapshot())
    }

    fn source(&self) -> Outcome<Source> {
        Ok(Source::History("the history".into(), self.snapshot()?))
    }
}

impl Site {
    pub fn new(access: Access, page: &Page, profiles: Profiles) -> Self {
        let [packers, queries, streams] = [1, 1, 2].map(Workers::new);
        Self { access, page: page.html().into(), profiles, packers, queries, streams }
    }

    pub async fn answer(&self, request: Request<()>, local: IpAddr) -> Response<Body> {
        let (response, body) = self.route(&request, local).await.unwrap_or_else(|Refusal(status, why)| {
            let response =
                of_type("text/plain; charset=utf-8").status(status).header(header::ALLOW, "GET, HEAD");
            // The last has `go tool pprof` show the message.
            (
                response.header(header::WWW_AUTHENTICATE, "Bearer").header("x-go-pprof", "1"),
                whole(format!("{why}\n")),
            )
        });
        response
            .header(header::CACHE_CONTROL, "no-store")
            .header(header::REFERRER_POLICY, "no-referrer")
            .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
            .header(header::X_FRAME_OPTIONS, "DENY")
            .body(body)
            .expect("every header is a constant or a number")
    }

    async fn route(&self, request: &Request<()>, local: IpAddr) -> Outcome {
        self.access.check(request, local).map_err(|(status, why)| Refusal(status, why.into()))?;
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            return Err(Refusal(StatusCode::METHOD_NOT_ALLOWED, "This server is read-only.".into()));
        }
        match (request.uri().path(), self.profiles.clone()) {
            ("/", _) => Ok((of_type("text/html; charset=utf-8"), whole(self.page.clone()))),
            ("/api/v1/profile", Profiles::Live(live)) => {
                self.report(question_of(request)?, move || live.source()).await
            }
            ("/api/v1/profile", Profiles::Saved(recording)) => {
                self.report(question_of(request)?, move || {
                    Ok(Source::File(Recording::clone(&recording).into()))
                })
                .await
            }
            ("/profiles", Profiles::Live(live)) => self.recent_packs(request, live).await,
            ("/history", Profiles::Live(live)) => {
                self.pack_of_history(question_of(request)?.filter, live).await
            }
            ("/chunks", Profiles::Live(live)) => self.chunks(question_of(request)?.filter, live).await,
            _ => Err(Refusal(StatusCode::NOT_FOUND, "There is no such page.".into())),
        }
    }

    async fn report(
        &self,
        question: Question,
        source: impl FnOnce() -> Outcome<Source> + Send + 'static,
    ) -> Outcome {
        let format =
            question.format.unwrap_or(if question.shapes_a_table() { Format::Text } else { Format::Pprof });
        let work = move |is_wanted: &dyn Fn() -> bool| {
            let answer =
                query_of(&question.filter, is_wanted)?.answer(&question, format, &mut source()?.alone())?;
            let mut bytes = Vec::new();
            answer.write(format, Page::html_of, &mut bytes).expect("memory takes every write");
            Ok((of_type(format.media_type()), whole(bytes)))
        };
        self.queries.run(work).await.ok_or_else(unavailable)?
    }

    /// Each pack follows its length, in four little-endian bytes.
    async fn recent_packs(&self, request: &Request<()>, live: Live) -> Outcome {
        let from = parameter(request, "from").map_or(Ok(0), |from| from.parse());
        let from =
            from.map_err(|_| Refusal(StatusCode::BAD_REQUEST, "`from` must be a whole number.".into()))?;
        let answer = live.window.lock().read(from, Instant::now());
        let response = of_packs()
            .header("stacktap-oldest", answer.oldest)
            .header("stacktap-first", answer.first)
            .header("stacktap-end", answer.end);
        if answer.chunks.is_empty() {
            return Ok((response, whole("")));
        }
        let work = move |_: &dyn Fn() -> bool| {
            answer.chunks.iter().try_fold(Vec::new(), |mut body, chunk| {
                let pack = page::pack(&chunk::decode(&chunk.bytes).ok()?, "");
                body.extend([&(pack.len() as u32).to_le_bytes(), &*pack].concat());
                Some(body)
            })
        };
        Ok((response, whole(self.packers.run(work).await.flatten().ok_or_else(unavailable)?)))
    }

    /// A long range is thinned, and the answer says by how much.
    async fn pack_of_history(&self, filter: Filter, live: Live) -> Outcome {
        let work = move |is_wanted: &dyn Fn() -> bool| {
            let mut query = query_of(&filter, is_wanted)?;
            let extent = live.snapshot()?.extent(&query.range)?;
            let samples = extent.as_ref().map_or(0, |extent| samples_in(&query.range, extent));
            // Readings are thinned over the range, of which the history may have only a part.
            if let Some(extent) = extent {
                query.range = query.range.start.max(extent.span.start)..query.range.end.min(extent.span.end);
            }
            query.stride = samples.div_ceil(PAGE_SAMPLES).max(1);
            loop {
                match query.profile(chunk::KEPT, &mut live.source()?.alone()) {
                    Err(Error::TooLarge(_)) if query.stride < samples => query.stride *= 3,
                    profile => {
                        return Ok((
                            of_packs().header("stacktap-stride", query.stride),
                            whole(page::pack(&profile?, "")),
                        ));
                    }
                }
            }
        };
        self.queries.run(work).await.ok_or_else(unavailable)?
    }

    /// For `report` and `top`, which then do the sums on their own machine.
    async fn chunks(&self, filter: Filter, live: Live) -> Outcome {
        let range = Query::new(&filter)?.range;
        let snapshot = self.streams.run(move |_| live.snapshot()).await.ok_or_else(unavailable)??;
        let (sender, mut receiver) = tokio::sync::mpsc::channel::<Vec<u8>>(1);
        let send = move |bytes| sender.blocking_send(bytes).map_err(|_| io::ErrorKind::BrokenPipe.into());
        // The client notices a stream that lacks its end.
        self.streams
            .start(move || drop(write_chunks(&snapshot, &range, send)))
            .await
            .ok_or_else(unavailable)?;
        let frames = stream::poll_fn(move |context| receiver.poll_recv(context))
            .map(|bytes| Ok(Frame::data(bytes.into())));
        Ok((of_type("application/octet-stream"), BodyExt::boxed(StreamBody::new(frames))))
    }
}

/// An estimate, since the first and the last chunk may reach past the range.
fn samples_in(range: &Range<u64>, Extent { span, samples }: &Extent) -> u64 {
    let shared = range.end.min(span.end).saturating_sub(range.start.max(span.start));
    (*samples as f64 * shared as f64 / span.end.saturating_sub(span.start).max(1) as f64) as u64
}
