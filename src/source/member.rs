//! A connection to one member, or to the `mongos` of a cluster, and the small questions that are put to it.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bson::{Document, RawDocumentBuf, doc};
use futures_util::TryStreamExt;
use mongodb::Client;
use mongodb::error::{Error, ErrorKind};
use mongodb::event::EventHandler;
use mongodb::event::sdam::SdamEvent;
use mongodb::options::{SelectionCriteria, ServerAddress};
use tracing::warn;

use super::client::{ClientSettings, RenewableClient};
use super::error::{CHECK_ADDRESS, explain, is_refused_sign_in};
use super::lookalike;
use crate::code::Code;
use crate::event::Timestamp;
use crate::failure::{Failure, Result};

/// Short, so that a wrong address is reported within seconds. The URI can set it.
const SELECTION_TIMEOUT: Duration = Duration::from_secs(3);

/// For a call that moves little data, on top of the time that connecting may take.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// With the driver's 10, a question about the member's health could queue behind a snapshot's slow reads.
const MAX_CONNECTIONS: u32 = 100;

/// A server that is starting or stopping can refuse good credentials for a moment.
const SIGN_IN_PAUSE: Duration = Duration::from_millis(500);

/// For a scan that may have to go through the whole oplog.
pub(super) const SCAN_LIMIT: Duration = Duration::from_secs(3600);
const FIRST_SCAN_LIMIT: Duration = Duration::from_secs(10);

/// Every read sets its own `maxTimeMS`. From MongoDB 8.0, one that sets none gets the cluster's `defaultMaxTimeMS`,
/// which is meant for applications' queries, and would end a long scan of the oplog at the same place every time.
pub(super) fn max_time_ms(limit: Duration) -> i32 {
    limit.as_millis().try_into().unwrap_or(i32::MAX)
}

#[derive(Clone)]
pub struct Member {
    address: Arc<str>,
    client: Arc<RenewableClient>,
    is_router: bool,
    patience: Duration,
    /// Why the driver last failed to reach it. Its own timeout error buries this in a dump of its state.
    last_heartbeat: Arc<Mutex<Option<String>>>,
}

/// The oldest entry of a member's oplog.
#[derive(Debug, Clone, Copy)]
pub struct Oldest {
    pub ts: Timestamp,
    /// The set was born here, so nothing came before.
    pub starts_the_set: bool,
}

impl Member {
    /// Inherits TLS, credentials and compression from `settings`.
    pub fn new(settings: &ClientSettings, address: &ServerAddress) -> Result<Self> {
        let mut settings = settings.clone();
        let options = &mut settings.options;
        options.hosts = vec![address.clone()];
        options.direct_connection = Some(true);
        // The driver would call a member of another set unreachable. The roster says what is really wrong.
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
        options.hosts.iter().try_for_each(lookalike::check_name)?;
        let last_heartbeat = Arc::<Mutex<_>>::default();
        options.max_pool_size.get_or_insert(MAX_CONNECTIONS);
        options.app_name.get_or_insert_with(|| "optail".to_owned());
        let patience = *options.server_selection_timeout.get_or_insert(SELECTION_TIMEOUT) + ANSWER_TIMEOUT;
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
        Ok(Self { address, client: Arc::new(client), is_router, patience, last_heartbeat })
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn is_router(&self) -> bool {
        self.is_router
    }

    /// For reads of documents: the URI's `readPreference` through a `mongos`, and otherwise this member.
    pub fn read_preference(&self) -> Option<SelectionCriteria> {
        self.client.options().selection_criteria.clone()
    }

    /// An option of `find` that changes nothing here, but that a view refuses. One that has taken a collection's
    /// name could show documents that are not watched.
    pub fn view_guard(&self) -> &'static bson::raw::CStr {
        if self.is_router { bson::cstr!("noCursorTimeout") } else { bson::cstr!("allowPartialResults") }
    }

    pub fn patience(&self) -> Duration {
        self.patience
    }

    /// Runs a driver call with a deadline, as the driver has none of its own.
    pub async fn call<T, F>(&self, limit: Duration, call: impl FnOnce(Client) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = mongodb::error::Result<T>> + Send + 'static,
    {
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

    /// The driver's futures should not be dropped half-way, so the call gets a task that outlives a caller who loses
    /// interest. Only the deadline ends it. The driver then closes its connection, which would otherwise hold a place
    /// in the pool for as long as it hangs.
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

    /// Decides what a refused sign-in means: it is final only if the secrets, read again, are refused too.
    ///
    /// After a refusal, a client calls the server unreachable until its next heartbeat. So the client is replaced even
    /// if the secrets are the same, and the second try is made with a spare one.
    async fn sign_in_again(&self) -> Failure {
        self.client.reload_password();
        self.client.renew();
        tokio::time::sleep(SIGN_IN_PAUSE).await;
        let spare = self.client.spare();
        let ping = async move { spare?.database("admin").run_command(doc! { "ping": 1 }).await };
        match self.within(self.patience, ping).await {
            Ok(Ok(_)) => Failure::transient(
                Code::MongodbAuthFailed,
                format!("MongoDB at {} refused one sign-in, and accepted the next", self.address),
                "look in that member's log",
            ),
            Ok(Err(error)) => self.explain(&error),
            Err(failure) => failure,
        }
    }

    fn explain(&self, error: &Error) -> Failure {
        explain(&self.address, error, self.last_heartbeat.lock().ok().and_then(|noted| noted.clone()))
    }

    pub fn unexpected_reply(&self, problem: impl std::fmt::Display) -> Failure {
        Failure::fatal(
            Code::MongodbReplyInvalid,
            format!("MongoDB at {} sent a reply that is not understood: {problem}", self.address),
            "check that it is MongoDB itself, and a version that this optail supports",
        )
    }

    /// The first entry that `find` gives.
    pub async fn find_entry(&self, limit: Duration, find: Document) -> Result<Option<RawDocumentBuf>> {
        let mut command =
            doc! { "find": "oplog.rs", "limit": 1, "singleBatch": true, "maxTimeMS": max_time_ms(limit) };
        command.extend(find);
        let find =
            |client: Client| async move { client.database("local").run_command(command).as_raw().await };
        let reply = self.call_for_oplog(limit, find).await?;
        let batch = reply.get_document("cursor").and_then(|cursor| cursor.get_array("firstBatch"));
        let first = batch.and_then(|batch| batch.get(0)).map_err(|error| self.unexpected_reply(error))?;
        Ok(first.and_then(|entry| entry.as_document()).map(ToOwned::to_owned))
    }

    /// Every committed entry that matches. A long scan is as silent as a connection that hangs, so the time that it is
    /// given starts short and grows.
    pub async fn scan_oplog(&self, filter: Document, projection: Document) -> Result<Vec<RawDocumentBuf>> {
        let mut limit = FIRST_SCAN_LIMIT;
        loop {
            let find = doc! {
                "find": "oplog.rs", "filter": &filter, "projection": &projection,
                "readConcern": { "level": "majority" }, "maxTimeMS": max_time_ms(limit),
            };
            let scan = async |client: Client| {
                client.database("local").run_cursor_command(find).await?.with_type().try_collect().await
            };
            let began = Instant::now();
            match self.call(limit, scan).await {
                Err(failure) if began.elapsed() >= limit && limit < SCAN_LIMIT => {
                    warn!(
                        code = %Code::OplogSearchSlow,
                        member = self.address(),
                        "{}; searching its oplog again, with more time",
                        failure.cause
                    );
                    limit = SCAN_LIMIT.min(4 * limit);
                }
                outcome => return outcome,
            }
        }
    }

    /// The time of the first committed entry after `ts`.
    pub async fn entry_after(&self, ts: Timestamp) -> Result<Option<Timestamp>> {
        let find = doc! {
            "filter": { "ts": { "$gt": ts } }, "projection": { "ts": 1 }, "readConcern": { "level": "majority" },
        };
        let found = self.find_entry(self.patience, find).await?.map(|entry| entry.get_timestamp("ts"));
        Ok(found.transpose().map_err(|error| self.unexpected_reply(error))?.map(Timestamp::from))
    }

    pub async fn oldest(&self) -> Result<Oldest> {
        let (ts, entry) = self.end_of_oplog(1, "local").await?;
        let message = entry.get_document("o").and_then(|o| o.get_str("msg"));
        let starts_the_set =
            entry.get_str("op").is_ok_and(|op| op == "n") && message.is_ok_and(|m| m == "initiating set");
        Ok(Oldest { ts, starts_the_set })
    }

    /// A reverse scan at a weaker read concern can see past a write that is still under way.
    pub async fn newest_committed(&self) -> Result<Timestamp> {
        Ok(self.end_of_oplog(-1, "majority").await?.0)
    }

    async fn end_of_oplog(&self, direction: i32, level: &str) -> Result<(Timestamp, RawDocumentBuf)> {
        let find = doc! {
            "sort": { "$natural": direction },
            "projection": { "ts": 1, "op": 1, "o.msg": 1 },
            "readConcern": { "level": level },
        };
        let Some(entry) = self.find_entry(self.patience, find).await? else {
            self.check_has_oplog().await?;
            return Err(Failure::transient(
                Code::MemberNotReady,
                format!("MongoDB at {} has no oplog entries yet", self.address),
                "let it finish starting",
            ));
        };
        let ts = entry.get_timestamp("ts").map_err(|error| self.unexpected_reply(error))?;
        Ok((ts.into(), entry))
    }
}
