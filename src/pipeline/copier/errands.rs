use tokio::task::JoinSet;

/// Work that goes on beside the stream, and ends when this is dropped.
pub struct Errands<T> {
    running: JoinSet<T>,
    done: Vec<T>,
}

impl<T> Default for Errands<T> {
    fn default() -> Self {
        Self { running: JoinSet::new(), done: Vec::new() }
    }
}

impl<T: Send + 'static> Errands<T> {
    pub fn spawn(&mut self, errand: impl Future<Output = T> + Send + 'static) {
        self.running.spawn(errand);
    }

    /// Returns when there is an outcome to take. Nothing is lost if the call is dropped.
    pub async fn any_done(&mut self) {
        match self.running.join_next().await {
            Some(ended) => self.done.push(outcome(ended)),
            None => std::future::pending().await,
        }
    }

    pub fn take_done(&mut self) -> Vec<T> {
        self.done.extend(std::iter::from_fn(|| self.running.try_join_next()).map(outcome));
        std::mem::take(&mut self.done)
    }
}

fn outcome<T>(ended: Result<T, tokio::task::JoinError>) -> T {
    ended.unwrap_or_else(|ended| std::panic::resume_unwind(ended.into_panic()))
}
