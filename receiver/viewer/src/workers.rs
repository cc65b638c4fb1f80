//! Threads for the work that clients ask for. They are few and of low priority, so that sampling comes first.

use std::sync::Arc;

use tokio::sync::{Semaphore, oneshot};

const NICENESS: i32 = 10;

pub struct Workers(Arc<Semaphore>);

impl Workers {
    pub fn new(count: usize) -> Self {
        Self(Arc::new(Semaphore::new(count)))
    }

    /// Waits until a worker is free, but not for the work. `None` if no thread can be started.
    pub async fn start(&self, work: impl FnOnce() + Send + 'static) -> Option<()> {
        let turn = self.0.clone().acquire_owned().await.ok()?;
        let thread = std::thread::Builder::new().name("stacktap-query".into()).spawn(move || {
            let _ = rustix::process::nice(NICENESS);
            work();
            drop(turn);
        });
        thread.ok().map(drop)
    }

    /// `work` can ask whether its result is still awaited.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&dyn Fn() -> bool) -> T + Send + 'static,
    ) -> Option<T> {
        let (sender, result) = oneshot::channel();
        self.start(move || {
            let outcome = work(&|| !sender.is_closed());
            drop(sender.send(outcome));
        })
        .await?;
        result.await.ok()
    }
}
