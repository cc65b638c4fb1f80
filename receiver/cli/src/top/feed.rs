//! Reads the sources again and again, on a thread of its own.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Context;
use stacktap_formats::chunk::Chunk;
use stacktap_history::Snapshot;
use stacktap_model::{Kept, Profile};
use stacktap_query::{Error, Filter, Query, Result, Source, words};
use stacktap_sampler::{GroupBy, Sampler};
use tokio::sync::mpsc;

use crate::config::default_sampler;
use crate::process;
use crate::sampling::unix_nanos;
use crate::sources::Origin;

const PERIOD: Duration = Duration::from_secs(1);
/// What is shown of a source that grows, unless a time is chosen.
const RECENT: &str = "1m";
const OWN_FREQUENCY: u32 = 99;
/// One for each period, and a few more than are shown.
const OWN_CHUNKS: usize = 64;

type Opener = Box<dyn Fn(&Range<u64>) -> Result<Source> + Send>;

pub struct Feed {
    pub is_live: bool,
    profiles: mpsc::Receiver<Result<Profile>>,
}

impl Feed {
    pub fn start(mut origins: Vec<Origin>, filter: &Filter) -> anyhow::Result<Self> {
        let is_file = |origin: &Origin| matches!(origin, Origin::Path(path) if !path.is_dir());
        let has_times = filter.from.is_some() || filter.to.is_some();
        let has_files = origins.iter().any(is_file);
        // The view applies the rest, since its keys can change them.
        let from = if !has_files && !has_times { RECENT.parse().ok() } else { filter.from.clone() };
        let filter = Filter {
            from,
            to: filter.to.clone(),
            conditions: filter.conditions.clone(),
            ..Filter::default()
        };
        let range = Query::new(&filter)?.range;
        let has_ended = filter.to.is_some() && range.end <= unix_nanos();
        let is_live = !has_files && !has_ended;
        if origins.is_empty() && (has_times || has_chunks(&Origin::ThisHost, &range)) {
            origins.push(Origin::ThisHost);
        }
        let mut openers: Vec<_> = origins
            .into_iter()
            .map(|origin| Box::new(move |range: &_| origin.open(range)) as Opener)
            .collect();
        if openers.is_empty() {
            openers.push(
                sample()
                    .context("no agent's history has the last minute, and `top` cannot sample by itself")?,
            );
        }

        let (sender, profiles) = mpsc::channel(1);
        // The place is taken before reading, so that little is read while the view is paused.
        let runtime = tokio::runtime::Handle::current();
        let follow = move || {
            // A failure of the first reading would end the command.
            let mut must_grow = false;
            while let Ok(place) = runtime.block_on(sender.reserve()) {
                let start = Instant::now();
                place.send(Query::new(&filter).and_then(|query| {
                    let kept = Kept { times: false, addresses: false };
                    let check = |source| if must_grow { growing(source) } else { Ok(source) };
                    query.profile(kept, &mut openers.iter().map(|open| open(&query.range).and_then(check)))
                }));
                must_grow = true;
                if !is_live {
                    return;
                }
                // A long range is read less often.
                std::thread::sleep(PERIOD.max(9 * start.elapsed().min(PERIOD)));
            }
        };
        std::thread::Builder::new().name("stacktap-read".into()).spawn(follow)?;
        Ok(Self { is_live, profiles })
    }

    pub async fn next(&mut self) -> Result<Profile> {
        match self.profiles.recv().await {
            Some(profile) => profile,
            None => std::future::pending().await,
        }
    }
}

/// A history can still be read when its agent has ended, so only its silence tells.
fn growing(source: Source) -> Result<Source> {
    if let Source::History(name, history) = &source
        && let Ok(Some(end)) = history.silent_since(unix_nanos())
    {
        return Err(Error::Question(format!("{name} has had no new profile since {}", words::moment(end))));
    }
    Ok(source)
}

fn has_chunks(origin: &Origin, range: &Range<u64>) -> bool {
    matches!(origin.open(range), Ok(Source::History(_, history)) if matches!(history.extent(range), Ok(Some(_))))
}

fn sample() -> anyhow::Result<Opener> {
    let mut options = default_sampler();
    (options.kernel.frequency, options.interval, options.group_by) = (OWN_FREQUENCY, PERIOD, GroupBy::Thread);
    process::raise_descriptor_limit();
    let mut sampler = Sampler::start(options)?;
    let chunks = Arc::new(Mutex::new(VecDeque::new()));
    let filled = chunks.clone();
    tokio::spawn(async move {
        while let Some(profile) = sampler.next().await {
            let mut chunks = filled.lock().unwrap_or_else(PoisonError::into_inner);
            chunks.push_back(Arc::new(Chunk::of(&profile)));
            if chunks.len() > OWN_CHUNKS {
                chunks.pop_front();
            }
        }
    });
    Ok(Box::new(move |_| {
        let chunks = chunks.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned().collect();
        Ok(Source::History("the samples".into(), Snapshot::in_memory(chunks)))
    }))
}
