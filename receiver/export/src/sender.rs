//! The task that empties an exporter's queue, in rounds of a few requests.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

use crate::backend::{Accepted, Destination};
use crate::delivery::DropReason;
use crate::queue::{Attempt, Queue};
use crate::retry::{FEW_TIMES, Failure, Retry, RetryOptions};

/// What a reload replaces.
pub struct Route {
    /// One for each request that may be in flight.
    pub destinations: Vec<Destination>,
    pub retry: RetryOptions,
    /// The server's endpoint. `None` for a file.
    pub endpoint: Option<String>,
}

pub struct Sender {
    pub queue: Arc<Queue>,
    pub route: Route,
    pub new_routes: mpsc::UnboundedReceiver<Route>,
    /// Set at shutdown.
    pub deadline: watch::Receiver<Option<Instant>>,
    /// Rounds in a row in which nothing got through.
    pub failures: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Delivered,
    /// The request was dropped for a reason that calls for no pause.
    Dropped,
    BackOff(Instant),
    /// The server asked for a pause.
    Throttled(Instant),
}

impl Sender {
    pub async fn run(mut self) {
        loop {
            while let Ok(route) = self.new_routes.try_recv() {
                self.route = route;
            }
            // After a failure, only one request is sent at a time.
            let width = if self.failures == 0 { self.route.destinations.len() } else { 1 };
            let (attempts, is_closed) = {
                let (mut state, now) = (self.queue.lock(), Instant::now());
                ((0..width).map_while(|_| state.take_turn(now)).collect::<Vec<_>>(), state.is_closed)
            };
            if attempts.is_empty() {
                let (next_turn, news) = (self.queue.lock().next_turn(), self.queue.wakes_sender.notified());
                match next_turn {
                    Some(time) => drop(tokio::time::timeout_at(time, news).await),
                    None if is_closed => return,
                    None => news.await,
                }
                continue;
            }

            let round = Round {
                queue: &self.queue,
                retry: self.route.retry,
                failures: self.failures,
                is_last: is_closed,
            };
            let pairs = attempts.into_iter().zip(&mut self.route.destinations);
            let outcomes = join_all(pairs.map(|(attempt, to)| round.attempt(attempt, to))).await;
            if outcomes.contains(&Outcome::Delivered) && std::mem::take(&mut self.failures) > 0 {
                tracing::debug!("{}: exporting again", self.queue.name);
            }
            let may_go_on = match outcomes.into_iter().max() {
                Some(Outcome::BackOff(until)) => self.pause(until, false).await,
                Some(Outcome::Throttled(until)) => self.pause(until, true).await,
                _ => true,
            };
            if !may_go_on {
                return;
            }
        }
    }

    /// A reload or shutdown ends the pause, unless the same server asked for it. Returns `false` if
    /// it would outlast the shutdown.
    async fn pause(&mut self, until: Instant, is_asked: bool) -> bool {
        self.failures = self.failures.saturating_add(1);
        let ends_early = |deadline: &Option<Instant>| deadline.is_some_and(|end| !is_asked || end < until);
        loop {
            let route = tokio::select! {
                () = sleep_until(until) => return true,
                Some(route) = self.new_routes.recv() => route,
                _ = self.deadline.wait_for(ends_early) => return !is_asked,
            };
            if std::mem::replace(&mut self.route, route).endpoint != self.route.endpoint || !is_asked {
                self.failures = 0;
                return true;
            }
        }
    }
}

struct Round<'a> {
    queue: &'a Arc<Queue>,
    retry: RetryOptions,
    failures: u32,
    is_last: bool,
}

impl Round<'_> {
    async fn attempt(&self, attempt: Attempt, destination: &mut Destination) -> Outcome {
        let (name, samples) = (&self.queue.name, attempt.name.samples);
        let result = match self.queue.load(&attempt).await {
            Ok(Some(request)) => destination.send(request).await,
            Ok(None) => {
                tracing::warn!("{name}: {samples} samples are dropped: their record on disk is damaged");
                self.settle(&attempt, Err(DropReason::Damaged));
                return Outcome::Dropped;
            }
            Err(error) => Err(Failure::passing(&error)),
        };
        let fate = match result {
            Ok(Accepted::Wholly) => Ok(()),
            Ok(Accepted::WithWarning(warning)) => {
                tracing::warn!("{name}: the server warns: {warning}");
                Ok(())
            }
            Ok(Accepted::Partly { rejected_profiles, reason }) => {
                tracing::warn!("{name}: the server rejected {rejected_profiles} profiles: {reason}");
                Err(DropReason::PartlyRejected)
            }
            Err(failure) => return self.fail(&attempt, failure),
        };
        self.settle(&attempt, fate);
        Outcome::Delivered
    }

    fn settle(&self, attempt: &Attempt, fate: Result<(), DropReason>) {
        self.queue.lock().settle(attempt.name.id, fate);
        self.queue.wakes_keeper.notify_one();
    }

    fn fail(&self, attempt: &Attempt, Failure { message, retry }: Failure) -> Outcome {
        let (name, options) = (&self.queue.name, self.retry);
        self.queue.lock().delivery.failed_attempts += 1;
        let until = Instant::now() + options.delay(self.failures, retry, fastrand::f64());
        let is_too_late = options.max_elapsed_time.is_some_and(|limit| until - attempt.first_attempt > limit);
        let is_hopeless = retry == Retry::AFewTimes && self.queue.lock().doubt(attempt.name.id) > FEW_TIMES;
        if retry == Retry::Never || !options.enabled || is_too_late || is_hopeless {
            tracing::warn!("{name}: {} samples are dropped: {message}", attempt.name.samples);
            let reason =
                if retry == Retry::Never { DropReason::Rejected } else { DropReason::RetriesExhausted };
            self.settle(attempt, Err(reason));
        } else {
            // A server that asks for a pause is alive, so it is worth waiting for even at shutdown.
            let tries_again = !self.is_last || matches!(retry, Retry::After(_));
            let outlook = if tries_again { ", and will try again" } else { "" };
            tracing::warn!("{name}: cannot export{outlook}: {message}");
            self.queue.lock().put_back(attempt.name.id, tries_again);
        }
        match retry {
            Retry::After(_) => Outcome::Throttled(until),
            Retry::WithBackOff | Retry::AFewTimes if options.enabled => Outcome::BackOff(until),
            _ => Outcome::Dropped,
        }
    }
}
