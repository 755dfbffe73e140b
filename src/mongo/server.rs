//! A connection to one member or to the `mongos` of a cluster. Every driver call goes through it, and gets a deadline
//! and a classified failure.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bson::doc;
use futures_util::FutureExt;
use mongodb::Client;
use mongodb::error::{Error, ErrorKind};
use mongodb::event::EventHandler;
use mongodb::event::sdam::SdamEvent;
use mongodb::options::{SelectionCriteria, ServerAddress};
use tokio::time::Instant;

use super::client::{ClientSettings, RenewableClient};
use super::clock::Clock;
use super::error::{CHECK_ADDRESS, explain, is_refused_sign_in, unexpected_reply};
use super::{sign_in, unsupported};
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::runtime::{QuickestAnswer, RoundTrip};

/// Short, so that a wrong address is reported within seconds. The URI can set it.
const SELECTION_TIMEOUT: Duration = Duration::from_secs(3);

/// For a call that moves little data, on top of the time that connecting may take.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// With the driver's default of 10, a heartbeat could queue behind a snapshot's slow reads.
const MAX_CONNECTIONS: u32 = 100;

/// With the driver's default of 2, the many reads that a distant server gets at once would wait in turn for their connections.
const MAX_CONNECTING: u32 = 32;

/// A server that is starting or stopping can refuse good credentials for a moment.
const SIGN_IN_PAUSE: Duration = Duration::from_millis(500);

/// Every read sets its own `maxTimeMS`. From MongoDB 8.0, one that sets none gets the cluster's `defaultMaxTimeMS`,
/// which is meant for applications' queries, and would end a long scan of the oplog at the same place every time.
pub fn max_time_ms(limit: Duration) -> i32 {
    limit.as_millis().try_into().unwrap_or(i32::MAX)
}

#[derive(Clone)]
pub struct Server {
    address: Arc<str>,
    client: Arc<RenewableClient>,
    is_router: bool,
    timeout: Duration,
    /// Why the driver last failed to reach the server. The driver's own timeout error buries the reason in a dump of
    /// its state.
    last_heartbeat: Arc<Mutex<Option<String>>>,
    quickest_answer: Arc<QuickestAnswer>,
    /// Until the server has refused that option of `find`.
    pub(super) takes_collection_uuid: Arc<AtomicBool>,
}

impl Server {
    /// Inherits TLS, credentials and compression from `settings`.
    pub fn new(settings: &ClientSettings, address: &ServerAddress) -> Result<Self> {
        let mut settings = settings.clone();
        let options = &mut settings.options;
        options.hosts = vec![address.clone()];
        options.direct_connection = Some(true);
        // The driver would report a member of another replica set as unreachable. The monitor reports the mismatch
        // instead.
        options.repl_set_name = None;
        options.selection_criteria = None;
        options.srv_max_hosts = None;
        Self::with(settings, false)
    }

    /// The driver chooses among the `mongos` that the URI names.
    pub fn router(settings: &ClientSettings) -> Result<Self> {
        let mut settings = settings.clone();
        settings.options.repl_set_name = None;
        Self::with(settings, true)
    }

    fn with(mut settings: ClientSettings, is_router: bool) -> Result<Self> {
        let options = &mut settings.options;
        options.hosts.iter().try_for_each(unsupported::check_name)?;
        let last_heartbeat = Arc::<Mutex<_>>::default();
        options.max_pool_size.get_or_insert(MAX_CONNECTIONS);
        options.max_connecting.get_or_insert(MAX_CONNECTING);
        options.app_name.get_or_insert_with(|| "optail".to_owned());
        let timeout = *options.server_selection_timeout.get_or_insert(SELECTION_TIMEOUT) + ANSWER_TIMEOUT;
        let noted = Arc::clone(&last_heartbeat);
        options.sdam_event_handler = Some(EventHandler::callback(move |event| {
            let outcome = match event {
                SdamEvent::ServerHeartbeatFailed(heartbeat) => Some(heartbeat.failure.kind.to_string()),
                SdamEvent::ServerHeartbeatSucceeded(_) => None,
                _ => return,
            };
            if let Ok(mut noted) = noted.lock() {
                *noted = outcome;
            }
        }));
        let address: Arc<str> =
            Vec::from_iter(options.hosts.iter().map(ToString::to_string)).join(",").into();
        let client = RenewableClient::new(settings).map_err(|error| explain(&address, &error, None))?;
        let takes_collection_uuid = Arc::new(true.into());
        Ok(Self {
            address,
            client: Arc::new(client),
            is_router,
            timeout,
            last_heartbeat,
            quickest_answer: Arc::default(),
            takes_collection_uuid,
        })
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn clock(&self) -> &Clock {
        self.client.clock()
    }

    /// Gossips the cluster time: afterwards the server and this daemon both know the later of their two times. It
    /// writes nothing.
    pub async fn exchange_cluster_time(&self) -> Result<()> {
        let latest = self.clock().latest();
        let ping = self.call(self.timeout, |client| async move {
            let mut session = client.start_session().await?;
            latest.iter().for_each(|time| session.advance_cluster_time(time));
            client.database("admin").run_command(doc! { "ping": 1 }).session(&mut session).await?;
            Ok(session.cluster_time().cloned())
        });
        ping.await.map(|time| self.clock().advance(time))
    }

    pub fn is_router(&self) -> bool {
        self.is_router
    }

    /// For reads of documents: the URI's `readPreference` through a `mongos`, and otherwise this member.
    pub fn read_preference(&self) -> Option<SelectionCriteria> {
        self.client.options().selection_criteria.clone()
    }

    /// An option of `find` that has no effect here, but that a view rejects. A view that has taken a collection's name
    /// could otherwise return documents that are not watched.
    pub fn view_guard(&self) -> &'static bson::raw::CStr {
        if self.is_router { bson::cstr!("noCursorTimeout") } else { bson::cstr!("allowPartialResults") }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn round_trip(&self) -> RoundTrip {
        self.quickest_answer.round_trip()
    }

    /// For a command that the server answers at once. Not every call is one: a cursor may have its next batch already.
    pub(super) fn note_answer(&self, asked_at: Instant) {
        self.quickest_answer.note(asked_at.elapsed());
    }

    /// Runs a driver call with a deadline, as the driver has none of its own.
    pub async fn call<T, F>(&self, limit: Duration, call: impl FnOnce(Client) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = mongodb::error::Result<T>> + Send + 'static,
    {
        sign_in::prepare(self.client.options().credential.as_ref()).await?;
        match self.within(limit, call(self.client.current())).await? {
            Ok(answer) => Ok(answer),
            Err(error) if is_refused_sign_in(&error) => Err(self.sign_in_again().await),
            Err(error) => {
                // A TLS handshake that fails shows only as a server that cannot be reached.
                let is_unreachable =
                    matches!(*error.kind, ErrorKind::ServerSelection { .. } | ErrorKind::Io(_));
                if is_unreachable && self.client.has_stale_tls_files() {
                    self.client.renew();
                }
                Err(self.explain(&error))
            }
        }
    }

    /// A [`call`](Self::call) that every real replica set or cluster supports, and that is needed to read the oplog.
    pub async fn call_for_oplog<T, F>(&self, limit: Duration, call: impl FnOnce(Client) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = mongodb::error::Result<T>> + Send + 'static,
    {
        let answer = self.call(limit, |client| call(client).map(unsupported::detect)).await?;
        answer.map_err(|sign| unsupported::no_oplog(self.address(), &sign))
    }

    /// The driver's futures should not be dropped half-way, so the call runs in a task that outlives a cancelled
    /// caller. Only the deadline cancels the call. The driver then closes the connection, which would otherwise occupy
    /// the connection pool for as long as it hangs.
    async fn within<T: Send + 'static>(
        &self,
        limit: Duration,
        call: impl Future<Output = T> + Send + 'static,
    ) -> Result<T> {
        let address = self.address();
        match tokio::spawn(tokio::time::timeout(limit, call)).await {
            Ok(Ok(outcome)) => Ok(outcome),
            Ok(Err(_)) => {
                let cause = format!("MongoDB at {address} did not answer within {} s", limit.as_secs());
                Err(Failure::transient(Code::MongodbUnreachable, cause, CHECK_ADDRESS))
            }
            Err(ended) => Err(Failure::transient(
                Code::MongodbInterrupted,
                format!("a call to MongoDB at {address} ended: {ended}"),
                "try again",
            )),
        }
    }

    /// Classifies a refused sign-in. The refusal is fatal only if the server also refuses the credentials after they
    /// have been reloaded.
    ///
    /// After a refusal, a client reports the server as unreachable until its next heartbeat. So the client is replaced
    /// even if the credentials are the same, and the second try uses a spare client.
    async fn sign_in_again(&self) -> Failure {
        self.client.reload_credentials();
        self.client.renew();
        tokio::time::sleep(SIGN_IN_PAUSE).await;
        let spare = self.client.spare();
        let ping = async move { spare?.database("admin").run_command(doc! { "ping": 1 }).await };
        match self.within(self.timeout, ping).await {
            Ok(Ok(_)) => Failure::transient(
                Code::MongodbAuthFailed,
                format!("MongoDB at {} rejected one sign-in, and accepted the next", self.address),
                "look in that member's log",
            ),
            Ok(Err(error)) => self.explain(&error),
            Err(failure) => failure,
        }
    }

    fn explain(&self, error: &Error) -> Failure {
        explain(&self.address, error, self.last_heartbeat.lock().ok().and_then(|noted| noted.clone()))
            .with_member(&*self.address)
    }

    pub fn unexpected_reply(&self, problem: impl std::fmt::Display) -> Failure {
        unexpected_reply(&self.address, problem)
    }
}
