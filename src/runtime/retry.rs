//! Pauses between attempts. The `backoff` crate is unmaintained, so it is used here and nowhere else.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use backoff::backoff::Backoff as _;
use backoff::{ExponentialBackoff, ExponentialBackoffBuilder};
use tokio::time::Instant;
use tracing::{debug, warn};

use crate::failure::{Failure, Result, Subject};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

/// A first start retries only for this long. A wrong address takes longer than this to fail, and so is reported after
/// one attempt.
const START_UP_RETRY_WINDOW: Duration = Duration::from_millis(500);

/// A listener's failure, such as a lack of file descriptors, is no reason to stop listening.
pub async fn until_accepted<T, F: Future<Output = std::io::Result<T>>>(accept: impl Fn() -> F) -> T {
    loop {
        match accept().await {
            Ok(connection) => return connection,
            Err(error) => debug!("cannot accept a connection: {error}"),
        }
        tokio::time::sleep(FIRST_PAUSE).await;
    }
}

/// Retries after a transient failure: without limit if `forever`, and otherwise only briefly.
pub async fn retrying<T, F: Future<Output = Result<T>>>(forever: bool, attempt: impl Fn() -> F) -> Result<T> {
    let (began, mut retries) = (Instant::now(), Retries::default());
    loop {
        match attempt().await {
            Err(failure) if failure.is_transient() && forever => retries.pause_after(&failure).await,
            Err(failure) if failure.is_transient() && began.elapsed() < START_UP_RETRY_WINDOW => {
                tokio::time::sleep(FIRST_PAUSE).await
            }
            outcome => return outcome,
        }
    }
}

#[derive(Default)]
pub struct Retries {
    backoff: Backoff,
    throttle: LogThrottle,
}

impl Retries {
    pub async fn pause_after(&mut self, failure: &Failure) {
        if self.throttle.is_due_for(&failure.cause) {
            let Subject { ns, topic, member, pattern, event } = failure.subject();
            warn!(
                code = %failure.code,
                ns,
                topic,
                member,
                pattern,
                event,
                "{}; will keep trying, from the checkpoint. If it persists: {}",
                failure.cause,
                failure.fix
            );
        } else {
            debug!("{}", failure.cause);
        }
        tokio::time::sleep(self.backoff.next_pause()).await;
    }
}

/// Pauses that grow, with jitter, and never run out.
#[derive(Debug)]
pub struct Backoff(ExponentialBackoff);

impl Default for Backoff {
    fn default() -> Self {
        Self(
            ExponentialBackoffBuilder::new()
                .with_initial_interval(FIRST_PAUSE)
                .with_max_interval(LONGEST_PAUSE)
                // The crate's jitter cannot be seeded, so `next_pause` adds its own.
                .with_randomization_factor(0.0)
                // The crate's default is to give up after 15 minutes.
                .with_max_elapsed_time(None)
                .build(),
        )
    }
}

impl Backoff {
    pub fn next_pause(&mut self) -> Duration {
        self.0.next_backoff().unwrap_or(LONGEST_PAUSE).mul_f64(0.5 + fastrand::f64())
    }
}

/// Keeps a recurring failure in the log without flooding the log.
#[derive(Debug, Default)]
pub struct LogThrottle {
    last: Option<Instant>,
    /// The causes that have been logged since `last`.
    causes: Vec<String>,
}

impl LogThrottle {
    const INTERVAL: Duration = Duration::from_secs(30);
    const CAUSES_AN_INTERVAL: usize = 4;

    /// True the first time, and then once in a while.
    pub fn is_due(&mut self) -> bool {
        let due = self.last.is_none_or(|last| last.elapsed() >= Self::INTERVAL);
        if due {
            self.last = Some(Instant::now());
            self.causes.clear();
        }
        due
    }

    /// Like [`is_due`](Self::is_due), but also true for a new cause, so that the first cause does not hide the one that
    /// persists.
    pub fn is_due_for(&mut self, cause: &str) -> bool {
        let due = self.is_due()
            || (self.causes.len() < Self::CAUSES_AN_INTERVAL && self.causes.iter().all(|told| told != cause));
        if due {
            self.causes.push(cause.to_owned());
        }
        due
    }

    /// Resets the throttle after a recovery. Returns whether anything had been logged.
    pub fn clear(&mut self) -> bool {
        self.last.take().is_some()
    }
}

/// The failures that are being retried within a running pipeline. The daemon is not ready while there is one.
#[derive(Clone, Default)]
pub struct Faults(Arc<Mutex<Vec<Weak<str>>>>);

/// The failure counts until this is dropped.
#[must_use]
pub struct Fault {
    _cause: Arc<str>,
}

impl Faults {
    pub fn report(&self, cause: &str) -> Fault {
        let cause = Arc::from(cause);
        let mut causes = self.causes();
        causes.retain(|cause| cause.strong_count() > 0);
        causes.push(Arc::downgrade(&cause));
        Fault { _cause: cause }
    }

    /// Tries until it succeeds or fails for good, for work beside the stream. The daemon is not ready meanwhile.
    pub async fn retrying<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> Result<T> {
        let (mut retries, mut _fault) = (Retries::default(), None);
        loop {
            match attempt().await {
                Err(failure) if failure.is_transient() => {
                    _fault = Some(self.report(&failure.cause));
                    retries.pause_after(&failure).await;
                }
                outcome => return outcome,
            }
        }
    }

    pub fn oldest(&self) -> Option<String> {
        self.causes().iter().find_map(Weak::upgrade).map(|cause| cause.to_string())
    }

    fn causes(&self) -> MutexGuard<'_, Vec<Weak<str>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::code::Code;

    #[test]
    fn each_new_cause_is_reported_but_only_so_many() {
        let mut throttle = LogThrottle::default();
        let due = ["a", "a", "b", "a", "c", "d", "e"].map(|cause| throttle.is_due_for(cause));
        assert_eq!(due, [true, false, true, false, true, true, false]);
    }

    #[tokio::test]
    async fn a_listener_outlives_a_failure_to_accept() {
        let tries = Cell::new(0);
        let accept = async || match tries.replace(tries.get() + 1) {
            0 => Err(std::io::Error::from(nix::errno::Errno::EMFILE)),
            earlier => Ok(earlier),
        };
        assert_eq!(until_accepted(accept).await, 1);
    }

    #[tokio::test]
    async fn even_a_first_start_retries_a_brief_failure_but_not_an_outage() {
        let tries = Cell::new(0);
        let fails_until = async |good_try| match tries.replace(tries.get() + 1) {
            earlier if earlier < good_try => {
                Err(Failure::transient(Code::MongodbUnreachable, "cause", "fix"))
            }
            _ => Ok(()),
        };
        assert!(retrying(false, || fails_until(1)).await.is_ok());
        assert!(retrying(false, || fails_until(100)).await.is_err());
    }
}
