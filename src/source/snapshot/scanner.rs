//! One command as of a cluster time, on a member that is not allowed to keep the stream waiting.

use std::time::{Duration, Instant};

use bson::oid::ObjectId;
use bson::{RawDocumentBuf, doc, rawdoc};
use futures_util::TryStreamExt;
use mongodb::Client;
use mongodb::action::Action;
use tokio::time::{sleep, timeout};

use crate::checkpoint::ShardAddress;
use crate::code::Code;
use crate::event::{Namespace, Timestamp};
use crate::failure::{Failure, Result};
use crate::raw::{Document, Malformed};
use crate::source::cluster::Router;
use crate::source::error::{
    CHECK_ADDRESS, INVALID_OPTIONS, INVALID_PIPELINE_OPERATOR, SNAPSHOT_TOO_OLD, SNAPSHOT_UNAVAILABLE,
    UNAUTHORIZED, may_not_read, of_shard, refused,
};
use crate::source::member::Member;
use crate::source::reply::Reply;
use crate::source::roster::Seat;
use crate::source::{Collection, Shard, Topology};

const REPLY_LIMIT: Duration = Duration::from_secs(120);
/// While a read takes long, the member is asked this often whether it is well, and has this long to answer.
const CHECK_INTERVAL: Duration = Duration::from_millis(300);
const CLOCK_WAIT: Duration = Duration::from_millis(5);

const COMMAND_NOT_SUPPORTED_ON_VIEW: i32 = 166;
const KEY_NOT_FOUND: i32 = 211;
const STALE_CHUNK_HISTORY: i32 = 250;
const MIGRATION_CONFLICT: i32 = 272;
const SAMPLE_REPEATS_ITSELF: i32 = 28799;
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
    SAMPLE_REPEATS_ITSELF,
];

#[derive(Clone)]
pub struct Scanner {
    pub(super) member: Member,
    /// On a cluster, also if `member` is a shard's.
    pub(super) router: Option<Router>,
    shard: Option<ShardAddress>,
    /// Of its topology.
    pub(super) unit: Option<String>,
    pub(super) process: Option<ObjectId>,
    pub(super) round_trip: Duration,
}

#[derive(Debug)]
pub enum Miss {
    /// The collection was dropped or renamed, no later than this.
    Gone {
        by: Timestamp,
    },
    /// The member no longer has the collection as it was then.
    Expired,
    /// The collection's definition has changed since, or it is capped and the server is too old.
    Unavailable,
    /// The record to go on after has been deleted.
    NoAnchor,
    /// The collection is no longer sharded as it was when the scan was planned.
    Outdated,
    /// `mongos` or the config server could not say where the chunks are. The member that is read has no part in that.
    NoRouting(Failure),
    Failed(Failure),
}

impl From<Failure> for Miss {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// A collection as of a time.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub name: &'a str,
    pub time: Timestamp,
    /// Otherwise as of that time or later.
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

    /// Its reply says whether it was cut short.
    pub fn find_all(&self, limit: u32) -> RawDocumentBuf {
        rawdoc! { "find": self.collection(), "limit": i64::from(limit), "batchSize": i64::from(limit) + 1 }
    }
}

impl Scanner {
    pub(super) fn of(seat: &Seat, shard: &Shard, topology: &Topology) -> Option<Self> {
        let pulse = seat.pulse?;
        Some(Self {
            member: seat.member.clone(),
            router: topology.router.clone(),
            shard: shard.address.clone(),
            unit: topology.unit.clone(),
            process: pulse.process,
            round_trip: pulse.round_trip,
        })
    }

    pub(super) fn through_router(topology: &Topology) -> Option<Self> {
        Some(Self {
            member: topology.router.as_ref()?.unsynchronised().clone(),
            router: topology.router.clone(),
            shard: None,
            unit: topology.unit.clone(),
            process: None,
            round_trip: Duration::ZERO,
        })
    }

    pub fn address(&self) -> &str {
        self.member.address()
    }

    pub(super) async fn query(&self, target: Target<'_>, mut command: RawDocumentBuf) -> Result<Reply, Miss> {
        if command.get("find").is_ok_and(|find| find.is_some()) {
            command.append(self.member.view_guard(), true);
        }
        let (level, when) =
            if target.exact { ("snapshot", "atClusterTime") } else { ("majority", "afterClusterTime") };
        let concern = RawDocumentBuf::try_from(&doc! { "level": level, when: target.time });
        command.append(
            bson::cstr!("readConcern"),
            concern.map_err(|error| self.member.unexpected_reply(error))?,
        );
        command.append(bson::cstr!("maxTimeMS"), REPLY_LIMIT.as_millis() as i64);
        let (began, mut is_listed) = (Instant::now(), false);
        loop {
            let (database, command) = (target.database().to_owned(), command.clone());
            let preference = self.member.read_preference();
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
                refused(first.await.map(|batch| batch.map(Reply)), REFUSALS)
            };
            return match self.member.call(REPLY_LIMIT, run).await? {
                // A collection that does not exist reads as an empty one. If the name is listed, it may since have
                // gone to another collection, which a second read shows.
                Ok(Some(reply)) if !is_listed && reply.is_empty() => {
                    self.describe(target).await?;
                    is_listed = true;
                    continue;
                }
                Ok(Some(reply)) => Ok(reply),
                Ok(None) => Err(self.member.unexpected_reply("it has no batch").into()),
                Err(INVALID_OPTIONS) if began.elapsed() < self.member.patience() => {
                    sleep(CLOCK_WAIT).await;
                    continue;
                }
                Err(UNAUTHORIZED) => {
                    let denial = may_not_read(self.address(), Namespace::parse(target.name.as_bytes()));
                    Err(self.shard.iter().fold(denial, |denial, shard| of_shard(shard, denial)).into())
                }
                Err(COMMAND_NOT_SUPPORTED_ON_VIEW | INVALID_PIPELINE_OPERATOR) => Err(self.gone().await),
                Err(KEY_NOT_FOUND) => Err(Miss::NoAnchor),
                Err(SNAPSHOT_TOO_OLD) => Err(Miss::Expired),
                Err(SNAPSHOT_UNAVAILABLE | STALE_CHUNK_HISTORY | MIGRATION_CONFLICT) => {
                    Err(Miss::Unavailable)
                }
                Err(code) => Err(self.trouble(&format!("refused a read with error {code}")).into()),
            };
        }
    }

    pub(super) async fn describe(&self, target: Target<'_>) -> Result<Collection, Miss> {
        let listed = self.member.collections(target.database(), doc! { "name": target.collection() }).await?;
        match listed.into_iter().find(Collection::holds_documents) {
            Some(collection) => Ok(collection),
            None => Err(self.gone().await),
        }
    }

    async fn gone(&self) -> Miss {
        self.member.pulse().await.map_or_else(Miss::Failed, |pulse| Miss::Gone { by: pulse.last_write })
    }

    /// Fails unless all that it has answered so far came from this process.
    pub(super) async fn confirm_process(&self, process: &str) -> Result<()> {
        let found = self.member.pulse().await?.process;
        if found.is_some_and(|found| found.to_hex() == process) {
            Ok(())
        } else {
            Err(self.trouble("has restarted"))
        }
    }

    /// Waits for a slow disk, but not for a member that is silent, nor beyond `lag_limit` for one to reach `time`.
    pub(super) async fn supervised<T>(
        &self,
        time: Timestamp,
        lag_limit: Duration,
        work: impl Future<Output = Result<T, Miss>>,
    ) -> Result<T, Miss> {
        if self.member.is_router() {
            return work.await;
        }
        let began = Instant::now();
        let trouble = async {
            loop {
                sleep(CHECK_INTERVAL).await;
                match timeout(CHECK_INTERVAL + 8 * self.round_trip, self.member.pulse()).await {
                    Ok(Ok(pulse)) if pulse.last_committed >= time || began.elapsed() < lag_limit => {}
                    Ok(Ok(_)) => return self.trouble("is behind the stream"),
                    Ok(Err(failure)) => return failure,
                    Err(_) => return self.trouble("does not answer"),
                }
            }
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            failure = trouble => Err(failure.into()),
        }
    }

    /// One thing from each document of a reply.
    pub(super) fn each<T>(&self, reply: &Reply, take: impl Fn(Document<'_>) -> Option<T>) -> Result<Vec<T>> {
        let taken = reply.documents().map(|document| take(document?).ok_or(Malformed::Length));
        taken.collect::<Result<_, _>>().map_err(|error| self.member.unexpected_reply(error))
    }

    fn trouble(&self, what: &str) -> Failure {
        Failure::transient(
            Code::SnapshotReadFailed,
            format!("MongoDB at {} {what}", self.address()),
            CHECK_ADDRESS,
        )
    }
}

/// A clustered collection has none: its records go by `_id`.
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
