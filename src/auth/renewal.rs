//! One token for all of a process's Kafka clients, renewed by one thread.
//!
//! A token is renewed when half of its lifetime has passed, so an outage of its source that is shorter than the other
//! half has no effect. After a longer one, callers get the source's failure until there is a token again.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

use tracing::{debug, info, warn};

use super::token::Token;
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::runtime::{Backoff, LogThrottle, unix_millis};

/// A timer stands still while the host is suspended, and a token ages even then. So the clock is read this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(10);

/// A source may give the same token until it has expired, each time with less of its lifetime left.
const SHORTEST_RENEWAL_MILLIS: u64 = 500;

const LONGEST_RETRY_MILLIS: u64 = 30_000;

/// For this long, a token that replaces a rejected one is taken to be the best that the source can give.
const REPLACEMENT_IS_NEW_MILLIS: u64 = 60_000;

pub trait TokenSource: Send + Sync {
    /// Blocks, and is never called within an async runtime.
    fn fetch(&self) -> Result<Token>;

    /// Drops what the source has cached, after a broker has rejected its token.
    fn forget(&self) {}

    /// What the operator can do if brokers reject the tokens.
    fn fix_for_rejection(&self) -> &'static str;
}

pub struct RenewedToken {
    source: Box<dyn TokenSource>,
    /// The thread starts with the first client, so a command that makes none asks for no token.
    thread: Once,
    state: Mutex<State>,
    changed: Condvar,
}

type Subscriber = Box<dyn Fn(&Token) + Send>;

/// The times are in Unix milliseconds.
#[derive(Default)]
struct State {
    token: Option<Token>,
    /// Counts the tokens, so that a client can tell which one it was made with.
    generation: u64,
    fetch_at: u64,
    /// Why the latest fetch failed, if it did.
    failure: Option<Failure>,
    is_rejected: bool,
    /// When `token` was fetched, if it replaces one that a broker rejected.
    replaced_at: Option<u64>,
    subscribers: BTreeMap<u64, Subscriber>,
    subscriptions_made: u64,
}

/// Once this has been dropped, its subscriber has been dropped too.
pub struct Subscription {
    token: Arc<RenewedToken>,
    key: u64,
}

impl RenewedToken {
    pub fn new(source: impl TokenSource + 'static) -> Arc<Self> {
        let (state, changed) = Default::default();
        Arc::new(Self { source: Box::new(source), thread: Once::new(), state, changed })
    }

    /// A token that has not expired, with its generation. It waits only if there is none, and no fetch has failed since.
    pub fn current(self: &Arc<Self>) -> Result<(Token, u64)> {
        self.start();
        let mut state = self.state();
        loop {
            if let Some(token) = state.unexpired() {
                return Ok((token.clone(), state.generation));
            }
            if let Some(failure) = &state.failure {
                return Err(failure.clone());
            }
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// Calls `subscriber` with the present token, and with each later one. It must not block.
    pub fn subscribe(self: &Arc<Self>, subscriber: impl Fn(&Token) + Send + 'static) -> Subscription {
        self.start();
        let mut state = self.state();
        if let Some(token) = state.unexpired() {
            subscriber(token);
        }
        state.subscriptions_made += 1;
        let key = state.subscriptions_made;
        state.subscribers.insert(key, Box::new(subscriber));
        Subscription { token: Arc::clone(self), key }
    }

    /// Decides what follows from a broker's `rejection` of a client that was made with this `generation`.
    ///
    /// A token can expire or be revoked, and a client's error can be older than its token. So the rejection stays fatal
    /// only for a client that has had no token but a new one, which was itself fetched because of a rejection.
    pub fn judge_rejection(&self, generation: Option<u64>, rejection: Failure) -> Failure {
        let mut state = self.state();
        let is_of_this_token = generation == Some(state.generation);
        let is_expired = state.unexpired().is_none();
        if let Some(failure) = state.failure.as_ref().filter(|_| is_of_this_token || is_expired) {
            return failure.clone();
        }
        if is_of_this_token && state.is_new_replacement() {
            if !is_expired {
                return rejection;
            }
        } else if is_of_this_token && !state.is_rejected {
            self.source.forget();
            state.is_rejected = true;
            state.fetch_at = 0;
            self.changed.notify_all();
        }
        Failure::transient(rejection.code, rejection.cause, rejection.fix)
    }

    pub fn fix_for_rejection(&self) -> &'static str {
        self.source.fix_for_rejection()
    }

    fn start(self: &Arc<Self>) {
        self.thread.call_once(|| {
            let this = Arc::clone(self);
            std::thread::spawn(move || this.renew_for_ever());
        });
    }

    fn renew_for_ever(&self) {
        let (mut backoff, mut throttle) = (Backoff::default(), LogThrottle::default());
        loop {
            self.wait_until_due();
            let fetched = self.source.fetch().and_then(check_unexpired);
            let (mut state, now) = (self.state(), unix_millis());
            match &fetched {
                Ok(token) => state.accept(token, now),
                Err(failure) => {
                    // While the old token has long to live, there is no hurry, and a wrong secret is not tried so often
                    // that the account is locked.
                    let left = state.unexpired().map_or(0, |token| token.expires_at.saturating_sub(now));
                    let pause =
                        (left / 20).min(LONGEST_RETRY_MILLIS).max(backoff.next_pause().as_millis() as u64);
                    state.failure = Some(failure.clone());
                    state.fetch_at = now + pause;
                }
            }
            // The failure of the first fetch is reported by whoever waits for it.
            let is_renewal = state.token.is_some();
            drop(state);
            self.changed.notify_all();
            match fetched {
                Ok(token) => {
                    backoff = Backoff::default();
                    debug!(
                        "got a token for Kafka that lasts {} s",
                        token.expires_at.saturating_sub(now) / 1000
                    );
                    if throttle.clear() {
                        info!(code = %Code::TokenRenewed, "the token for Kafka has been renewed");
                    }
                }
                Err(Failure { code, cause, fix, .. }) if is_renewal && throttle.is_due() => {
                    warn!(code = %code, "{cause}; will keep trying to renew the token. If it persists: {fix}");
                }
                Err(failure) => debug!("{}", failure.cause),
            }
        }
    }

    fn wait_until_due(&self) {
        let mut state = self.state();
        while let millis @ 1.. = state.fetch_at.saturating_sub(unix_millis()) {
            let pause = LONGEST_SLEEP.min(Duration::from_millis(millis));
            state = self.changed.wait_timeout(state, pause).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn unexpired(&self) -> Option<&Token> {
        self.token.as_ref().filter(|token| token.expires_at > unix_millis())
    }

    fn is_new_replacement(&self) -> bool {
        self.replaced_at.is_some_and(|then| unix_millis() < then + REPLACEMENT_IS_NEW_MILLIS)
    }

    fn accept(&mut self, token: &Token, now: u64) {
        self.subscribers.values().for_each(|subscriber| subscriber(token));
        self.fetch_at = now + (token.expires_at.saturating_sub(now) / 2).max(SHORTEST_RENEWAL_MILLIS);
        self.replaced_at = std::mem::take(&mut self.is_rejected).then_some(now);
        self.token = Some(token.clone());
        self.failure = None;
        self.generation += 1;
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.token.state().subscribers.remove(&self.key);
    }
}

fn check_unexpired(token: Token) -> Result<Token> {
    if token.expires_at > unix_millis() {
        return Ok(token);
    }
    Err(Failure::transient(
        Code::TokenUnavailable,
        "the new token for Kafka has already expired",
        "check this host's clock, and whatever issues the token or the AWS credentials",
    ))
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    struct Hourly;

    impl TokenSource for Hourly {
        fn fetch(&self) -> Result<Token> {
            Ok(Token { value: "token".to_owned(), expires_at: unix_millis() + 3_600_000 })
        }

        fn fix_for_rejection(&self) -> &'static str {
            "fix"
        }
    }

    #[test]
    fn a_rejection_is_final_only_for_a_client_made_with_the_replacement() {
        let token = RenewedToken::new(Hourly);
        let is_final = |generation| {
            !token
                .judge_rejection(generation, Failure::fatal(Code::KafkaAuthFailed, "cause", "fix"))
                .is_transient()
        };
        let (_, first) = token.current().unwrap();
        let (sender, given) = mpsc::channel();
        let subscription = token.subscribe(move |_| sender.send(()).unwrap());
        assert_eq!(given.try_recv(), Ok(()));

        assert!(!is_final(Some(first)));
        assert_eq!(given.recv_timeout(Duration::from_secs(60)), Ok(()));
        let (_, second) = token.current().unwrap();
        assert_eq!([Some(first), None, Some(second)].map(is_final), [false, false, true]);

        drop(subscription);
        assert_eq!(given.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    }
}
