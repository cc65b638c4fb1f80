//! The task that empties an exporter's queue, one request at a time.

use std::sync::Arc;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::backend::{Accepted, Destination};
use crate::delivery::DropReason;
use crate::queue::{Attempt, Next, Queue};
use crate::retry::{Failure, Retry, RetryOptions};

/// What a reload replaces.
pub struct Route {
    pub destination: Destination,
    pub retry: RetryOptions,
}

pub struct Sender {
    pub queue: Arc<Queue>,
    pub route: Route,
    pub new_routes: tokio::sync::mpsc::UnboundedReceiver<Route>,
    /// Set at shutdown.
    pub deadline: watch::Receiver<Option<Instant>>,
    /// In a row.
    pub failures: u32,
}

impl Sender {
    pub async fn run(mut self) {
        loop {
            while let Ok(route) = self.new_routes.try_recv() {
                self.route = route;
            }
            let (next, is_closed) = {
                let mut state = self.queue.lock();
                (state.take_turn(Instant::now()), state.is_closed)
            };
            match next {
                Next::Send(attempt) => {
                    let pause = self.attempt(attempt, is_closed).await;
                    self.queue.wakes_keeper.notify_one();
                    if let Some((until, retry)) = pause
                        && !self.pause(until, retry).await
                    {
                        return;
                    }
                }
                Next::WaitUntil(time) => {
                    let _ = tokio::time::timeout_at(time, self.queue.wakes_sender.notified()).await;
                }
                Next::Nothing if is_closed => return,
                Next::Nothing => self.queue.wakes_sender.notified().await,
            }
        }
    }

    /// Returns until when to pause, if at all, and why.
    async fn attempt(&mut self, attempt: Attempt, is_last: bool) -> Option<(Instant, Retry)> {
        let (name, samples) = (&self.queue.name, attempt.name.samples);
        let settle = |outcome| self.queue.lock().settle(attempt.name.id, outcome);
        let result = match self.queue.load(&attempt).await {
            Ok(Some(request)) => self.route.destination.send(request).await,
            Ok(None) => {
                tracing::warn!("{name}: {samples} samples are dropped: their record on disk is damaged");
                settle(Err(DropReason::Damaged));
                return None;
            }
            Err(error) => Err(Failure::passing(&error)),
        };
        let Failure { message, retry } = match result {
            Ok(accepted) => {
                if std::mem::take(&mut self.failures) > 0 {
                    tracing::info!("{name}: exporting again");
                }
                settle(match accepted {
                    Accepted::Wholly => Ok(()),
                    Accepted::WithWarning(warning) => {
                        tracing::warn!("{name}: the server warns: {warning}");
                        Ok(())
                    }
                    Accepted::Partly { rejected_profiles, reason } => {
                        tracing::warn!("{name}: the server rejected {rejected_profiles} profiles: {reason}");
                        Err(DropReason::PartlyRejected)
                    }
                });
                return None;
            }
            Err(failure) => failure,
        };

        self.queue.lock().delivery.failed_attempts += 1;
        let options = self.route.retry;
        let until = Instant::now() + options.delay(self.failures, retry, fastrand::f64());
        let is_too_late = options.max_elapsed_time.is_some_and(|limit| until - attempt.first_attempt > limit);
        if retry == Retry::Never || !options.enabled || is_too_late {
            tracing::warn!("{name}: {samples} samples are dropped: {message}");
            settle(Err(if retry == Retry::Never {
                DropReason::Rejected
            } else {
                DropReason::RetriesExhausted
            }));
        } else {
            let outlook = if is_last { "" } else { ", and will try again" };
            tracing::warn!("{name}: cannot export{outlook}: {message}");
            // A server that names a time is there, and is worth waiting for even at shutdown.
            self.queue.lock().put_back(!is_last || matches!(retry, Retry::After(_)));
        }
        self.failures = self.failures.saturating_add((retry != Retry::Never).into());
        (matches!(retry, Retry::After(_)) || (retry == Retry::WithBackOff && options.enabled))
            .then_some((until, retry))
    }

    /// A reload ends the pause. Shutdown ends it too, unless the server asked for it. Returns
    /// `false` if it would outlast the shutdown.
    async fn pause(&mut self, until: Instant, retry: Retry) -> bool {
        let is_asked = matches!(retry, Retry::After(_));
        let is_cut_short = |deadline: &Option<Instant>| deadline.is_some_and(|end| !is_asked || end < until);
        tokio::select! {
            () = sleep_until(until) => true,
            Some(route) = self.new_routes.recv() => {
                (self.route, self.failures) = (route, 0);
                true
            }
            _ = self.deadline.wait_for(is_cut_short) => !is_asked,
        }
    }
}
