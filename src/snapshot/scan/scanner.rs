//! Runs one read at a cluster time, and gives it up if the member is silent or behind, because the stream waits for
//! each read.

use std::time::Duration;

use bson::oid::ObjectId;
use bson::{RawDocumentBuf, doc, rawdoc};
use futures_util::TryStreamExt;
use mongodb::Client;
use mongodb::action::Action;
use tokio::time::{Instant, sleep, timeout};

use crate::code::Code;
use crate::event::{Collection, Namespace, Timestamp};
use crate::failure::{Failure, Result, Severity};
use crate::mongo::{
    CHECK_ADDRESS, INVALID_OPTIONS, INVALID_PIPELINE_OPERATOR, Mongos, Reply, SNAPSHOT_TOO_OLD,
    SNAPSHOT_UNAVAILABLE, Server, ServerDescription, Shard, Topology, UNAUTHORIZED, may_not_read, of_shard,
    refused,
};
use crate::raw::{Document, Malformed};
use crate::snapshot::collections::ScanError;
use crate::state::{Key, ShardAddress};

const REPLY_LIMIT: Duration = Duration::from_secs(120);
/// During a long read, the member is sent a heartbeat this often, and has this long to answer.
const CHECK_INTERVAL: Duration = Duration::from_millis(300);
const CLOCK_WAIT: Duration = Duration::from_millis(5);

const COMMAND_NOT_SUPPORTED_ON_VIEW: i32 = 166;
const KEY_NOT_FOUND: i32 = 211;
const STALE_CHUNK_HISTORY: i32 = 250;
const MIGRATION_CONFLICT: i32 = 272;
const SAMPLE_FOUND_DUPLICATES: i32 = 28799;
const REFUSALS: &[i32] = &[
    UNAUTHORIZED,
    INVALID_OPTIONS,
    COMMAND_NOT_SUPPORTED_ON_VIEW,
    INVALID_PIPELINE_OPERATOR,
    KEY_NOT_FOUND,
    SNAPSHOT_TOO_OLD,
    SNAPSHOT_UNAVAILABLE,
    STALE_CHUNK_HISTORY,
    MIGRATION_CONFLICT,
    SAMPLE_FOUND_DUPLICATES,
];

#[derive(Clone)]
pub struct ServerScanner {
    pub(super) server: Server,
    /// Present on a sharded cluster whose shards are reached, even if `server` is a member of a shard.
    pub(super) router: Option<Mongos>,
    /// Present on a cluster that is reached through `mongos` alone. Its chunks may be unknown, so every collection is read
    /// by ranges of `_id` on all shards at once.
    pub(super) lone_router: Option<Mongos>,
    shard: Option<ShardAddress>,
    /// For a `mongos`, a member of each shard by its name, for scans that read the shards directly.
    pub(super) shards: Vec<(String, Self)>,
    /// See [`Topology::task_shard`].
    pub(super) task_shard: Option<String>,
    pub(super) process: Option<ObjectId>,
    pub(super) round_trip: Duration,
}

/// A collection as of a time.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub name: &'a str,
    pub time: Timestamp,
    /// If false, the read is as of that time or later.
    pub exact: bool,
}

impl Target<'_> {
    pub fn database(&self) -> &str {
        self.name.split_once('.').unwrap_or_default().0
    }

    pub fn collection(&self) -> &str {
        self.name.split_once('.').unwrap_or_default().1
    }

    pub fn find(&self, limit: u32) -> RawDocumentBuf {
        rawdoc! {
            "find": self.collection(),
            "limit": i64::from(limit),
            "batchSize": i64::from(limit),
            "singleBatch": true,
        }
    }

    /// Like `find`, but the reply shows whether the size limit of a batch truncated it.
    pub fn find_all(&self, limit: u32) -> RawDocumentBuf {
        rawdoc! { "find": self.collection(), "limit": i64::from(limit), "batchSize": i64::from(limit) + 1 }
    }
}

impl ServerScanner {
    pub(super) fn of_member(
        description: &ServerDescription,
        shard: &Shard,
        topology: &Topology,
    ) -> Option<Self> {
        let heartbeat = description.heartbeat?;
        Some(Self {
            server: description.member.clone(),
            shards: Vec::new(),
            router: topology.router.clone(),
            lone_router: None,
            shard: shard.address.clone(),
            task_shard: topology.task_shard.clone(),
            process: heartbeat.process,
            round_trip: heartbeat.round_trip,
        })
    }

    pub(super) fn of_mongos(mongos: &Mongos, shards: Vec<(String, Self)>, topology: &Topology) -> Self {
        Self {
            server: mongos.unsynchronised().clone(),
            shards,
            router: topology.lone_router().is_none().then(|| mongos.clone()),
            lone_router: topology.lone_router().cloned(),
            shard: None,
            task_shard: topology.task_shard.clone(),
            process: None,
            round_trip: mongos.unsynchronised().round_trip().0,
        }
    }

    pub(super) fn through_mongos_alone(&self) -> Self {
        Self { router: None, lone_router: self.lone_router.clone().or(self.router.clone()), ..self.clone() }
    }

    pub(super) async fn query(
        &self,
        target: Target<'_>,
        mut command: RawDocumentBuf,
    ) -> Result<Reply, ScanError> {
        if command.get("find").is_ok_and(|find| find.is_some()) {
            command.append(self.server.view_guard(), true);
        }
        let (level, when) =
            if target.exact { ("snapshot", "atClusterTime") } else { ("majority", "afterClusterTime") };
        let concern = RawDocumentBuf::try_from(&doc! { "level": level, when: target.time });
        command.append(
            bson::cstr!("readConcern"),
            concern.map_err(|error| self.server.unexpected_reply(error))?,
        );
        command.append(bson::cstr!("maxTimeMS"), REPLY_LIMIT.as_millis() as i64);
        let (began, mut is_listed) = (Instant::now(), false);
        loop {
            let (database, command) = (target.database().to_owned(), command.clone());
            let preference = self.server.read_preference();
            let run = async move |client: Client| {
                // Unlike a plain command, a cursor hands over its reply without a copy.
                let first = async {
                    let database = client.database(&database);
                    let read = database.run_raw_cursor_command(command);
                    read.optional(preference, |read, among| read.selection_criteria(among))
                        .batch()
                        .await?
                        .try_next()
                        .await
                };
                refused(first.await.map(|batch| batch.map(Reply::from)), REFUSALS)
            };
            return match self.server.call(REPLY_LIMIT, run).await? {
                // A collection that does not exist reads as an empty one. If the name is listed, it may since have
                // gone to another collection, which a second read shows.
                Ok(Some(reply)) if !is_listed && reply.is_empty() => {
                    self.describe(target).await?;
                    is_listed = true;
                    continue;
                }
                Ok(Some(reply)) => Ok(reply),
                Ok(None) => Err(self.server.unexpected_reply("it has no batch").into()),
                Err(INVALID_OPTIONS) if began.elapsed() < self.server.timeout() => {
                    sleep(CLOCK_WAIT).await;
                    continue;
                }
                Err(UNAUTHORIZED) => {
                    let denial =
                        may_not_read(self.server.address(), Namespace::parse(target.name.as_bytes()));
                    Err(self.shard.iter().fold(denial, |denial, shard| of_shard(shard, denial)).into())
                }
                Err(COMMAND_NOT_SUPPORTED_ON_VIEW | INVALID_PIPELINE_OPERATOR) => Err(self.gone().await),
                Err(KEY_NOT_FOUND) => Err(ScanError::RecordDeleted),
                Err(SNAPSHOT_TOO_OLD) => Err(ScanError::Expired),
                Err(SNAPSHOT_UNAVAILABLE | STALE_CHUNK_HISTORY | MIGRATION_CONFLICT) => {
                    Err(ScanError::Unavailable)
                }
                Err(code) => Err(self.read_failure(&format!("rejected a read with error {code}")).into()),
            };
        }
    }

    pub(super) async fn describe(&self, target: Target<'_>) -> Result<Collection, ScanError> {
        let listed = self.server.collections(target.database(), doc! { "name": target.collection() }).await?;
        match listed.into_iter().find(Collection::holds_documents) {
            Some(collection) => Ok(collection),
            None => Err(self.gone().await),
        }
    }

    /// For a [`lone_router`](Self::lone_router). `None` also if the account may not know it, which only the record key
    /// `document-key` cannot do without. That is refused at start.
    pub(super) async fn visible_shard_key(&self, target: Target<'_>) -> Result<Option<Key>> {
        let Some(mongos) = &self.lone_router else { return Ok(None) };
        mongos
            .shard_key(target.name)
            .await
            .or_else(|it| if it.severity == Severity::Denied { Ok(None) } else { Err(it) })
    }

    async fn gone(&self) -> ScanError {
        self.server
            .heartbeat()
            .await
            .map_or_else(ScanError::Failed, |heartbeat| ScanError::Gone { by: heartbeat.last_write })
    }

    /// Fails if the server has restarted, so that its answers so far may not all have come from `process`.
    pub(super) async fn confirm_process(&self, process: &str) -> Result<()> {
        let found = self.server.heartbeat().await?.process;
        if found.is_some_and(|found| found.to_hex() == process) {
            Ok(())
        } else {
            Err(self.read_failure("has restarted"))
        }
    }

    /// Runs `work` while watching the member. A slow disk is tolerated. The call fails if the member stops answering,
    /// or has not reached `time` within `lag_limit`.
    pub(super) async fn supervised<T>(
        &self,
        time: Timestamp,
        lag_limit: Duration,
        work: impl Future<Output = Result<T, ScanError>>,
    ) -> Result<T, ScanError> {
        if self.server.is_router() {
            return work.await;
        }
        let began = Instant::now();
        let watchdog = async {
            loop {
                sleep(CHECK_INTERVAL).await;
                match timeout(CHECK_INTERVAL + 8 * self.round_trip, self.server.heartbeat()).await {
                    Ok(Ok(heartbeat)) if heartbeat.last_committed >= time || began.elapsed() < lag_limit => {}
                    Ok(Ok(_)) => return self.read_failure("is behind the stream"),
                    Ok(Err(failure)) => return failure,
                    Err(_) => return self.read_failure("does not answer"),
                }
            }
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            failure = watchdog => Err(failure.into()),
        }
    }

    /// Extracts one value from each document of a reply.
    pub(super) fn each<T>(&self, reply: &Reply, take: impl Fn(Document<'_>) -> Option<T>) -> Result<Vec<T>> {
        let values = reply.documents().map(|document| take(document?).ok_or(Malformed::Length));
        values.collect::<Result<_, _>>().map_err(|error| self.server.unexpected_reply(error))
    }

    fn read_failure(&self, what: &str) -> Failure {
        Failure::transient(
            Code::SnapshotReadFailed,
            format!("MongoDB at {} {what}", self.server.address()),
            CHECK_ADDRESS,
        )
    }
}

/// `None` for a clustered collection, whose records are keyed by `_id`.
pub(super) fn record_id(document: Document<'_>) -> Option<i64> {
    document.get("$recordId").ok()??.as_integer()
}

/// Makes a `find` give each document's `_id` and record id, and no more.
pub(super) fn ids_only(mut find: RawDocumentBuf) -> RawDocumentBuf {
    find.append(bson::cstr!("projection"), rawdoc! { "_id": 1 });
    find.append(bson::cstr!("showRecordId"), true);
    find
}

/// Makes a `find` filter by shard keys, which are compared by their bytes, whatever the collection's collation.
pub(super) fn matching(find: &mut RawDocumentBuf, filter: RawDocumentBuf) {
    find.append(bson::cstr!("filter"), filter);
    find.append(bson::cstr!("collation"), rawdoc! { "locale": "simple" });
}
