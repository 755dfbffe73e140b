use tokio::task::JoinSet;

use super::threads::outcome_of;

/// Work that goes on beside a loop, which collects the outcomes between its steps. Dropping this aborts the work.
pub struct BackgroundWork<T> {
    running: JoinSet<T>,
    done: Vec<T>,
}

impl<T> Default for BackgroundWork<T> {
    fn default() -> Self {
        Self { running: JoinSet::new(), done: Vec::new() }
    }
}

impl<T: Send + 'static> BackgroundWork<T> {
    pub fn spawn(&mut self, work: impl Future<Output = T> + Send + 'static) {
        self.running.spawn(tracing::Instrument::in_current_span(work));
    }

    /// Returns when there is an outcome to take. It is cancel safe.
    pub async fn any_done(&mut self) {
        match self.running.join_next().await {
            Some(joined) => self.done.push(outcome_of(joined).await),
            None => std::future::pending().await,
        }
    }

    pub async fn take_done(&mut self) -> Vec<T> {
        while let Some(joined) = self.running.try_join_next() {
            self.done.push(outcome_of(joined).await);
        }
        std::mem::take(&mut self.done)
    }
}
