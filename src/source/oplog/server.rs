//! The commands by which the oplog of a real member is read.

use std::ops::RangeInclusive;
use std::time::Duration;

use bson::doc;
use bytes::Bytes;
use futures_util::StreamExt;
use mongodb::raw_batch_cursor::RawBatchCursor;

use super::member::OplogMember;
use super::query::OplogQuery;
use crate::event::{Filter, Namespace, Timestamp};
use crate::failure::Result;
use crate::mongo::{Oldest, Reply, Server, document_at, name_at};
use crate::oplog::SHARDS_NAMESPACE;
use crate::raw::{DocumentBuf, Value};
use crate::source::reader::ClientWrite;
use crate::state::{CONFIG_SHARD, SetIdentity};

/// An entry can be 16 MB.
const ENTRY_REPLY_LIMIT: Duration = Duration::from_secs(60);

impl OplogMember for Server {
    type Cursor = RawBatchCursor;

    async fn identity(&self) -> Result<SetIdentity> {
        Ok(self.describe(None).await?.identity)
    }

    async fn oldest_entry(&self) -> Result<Oldest> {
        self.oldest().await
    }

    async fn newest_committed(&self) -> Result<Timestamp> {
        Server::newest_committed(self).await
    }

    async fn has_entry(&self, ts: Timestamp) -> Result<bool> {
        let find = doc! { "filter": { "ts": ts }, "projection": { "ts": 1 } };
        Ok(self.find_entry(self.timeout(), find).await?.is_some())
    }

    async fn entry_after(&self, ts: Timestamp) -> Result<Option<Timestamp>> {
        Server::entry_after(self, ts).await
    }

    async fn committed_entry(&self, ts: Timestamp, only_link: bool) -> Result<Option<Bytes>> {
        let projection = if only_link {
            doc! { "ts": 1, "prevOpTime": 1 }
        } else {
            doc! {}
        };
        let find =
            doc! { "filter": { "ts": ts }, "projection": projection, "readConcern": { "level": "majority" } };
        Ok(self.find_entry(ENTRY_REPLY_LIMIT, find).await?.map(|entry| entry.into_bytes().into()))
    }

    async fn open_cursor(
        &self,
        query: &OplogQuery,
        from: Timestamp,
        batch_size: u32,
        limit: Duration,
    ) -> Result<RawBatchCursor> {
        let (command, wait) = (query.command(from, batch_size, limit), query.idle_wait);
        self.call(limit, |client| async move {
            let local = client.database("local");
            local.run_cursor_command(command).batch_size(batch_size).max_time(wait).batch().await
        })
        .await
    }

    async fn next_reply(
        &self,
        mut cursor: RawBatchCursor,
        limit: Duration,
    ) -> Result<Option<(RawBatchCursor, Bytes)>> {
        let fetched =
            self.call(limit, |_| async move { Ok(cursor.next().await.transpose()?.map(|it| (cursor, it))) });
        let Some((cursor, reply)) = fetched.await? else { return Ok(None) };
        let reply = Reply::from(reply).into_bytes();
        self.clock().advance_by_reply(&reply);
        Ok(Some((cursor, reply)))
    }

    async fn read_span(
        &self,
        query: &OplogQuery,
        span: RangeInclusive<Timestamp>,
        batch_size: u32,
        limit: Duration,
    ) -> Result<Bytes> {
        let command = query.span_command(span, batch_size, limit);
        // Unlike a plain command, a cursor hands over its reply without a copy. The driver kills it if it has more.
        let first = self.call(limit, |client| async move {
            client.database("local").run_cursor_command(command).batch().await?.next().await.transpose()
        });
        let reply =
            Reply::from(first.await?.ok_or_else(|| self.unexpected_reply("it has no batch"))?).into_bytes();
        self.clock().advance_by_reply(&reply);
        Ok(reply)
    }

    async fn transaction_steps(&self, since: Timestamp, through: Timestamp) -> Result<Vec<Bytes>> {
        let steps = ["o.prepare", "o.commitTransaction", "o.abortTransaction"];
        let mut projection = doc! { "o.applyOps": { "$slice": 0 } };
        let fields = ["ts", "op", "ns", "lsid", "txnNumber", "prevOpTime"].into_iter().chain(steps);
        projection.extend(fields.map(|field| (field.to_owned(), 1.into())));
        let any_step = steps.map(|step| doc! { step: { "$exists": true } }).to_vec();
        let filter = doc! { "ts": { "$gte": since, "$lte": through }, "op": "c", "$or": any_step };
        Ok(self
            .scan_oplog(filter, projection)
            .await?
            .into_iter()
            .map(|entry| entry.into_bytes().into())
            .collect())
    }

    async fn last_shard_removal(&self, since: Timestamp) -> Result<Option<Timestamp>> {
        let removal = doc! { "op": "d", "ns": SHARDS_NAMESPACE, "o._id": { "$ne": CONFIG_SHARD } };
        let filter =
            doc! { "ts": { "$gte": since }, "$or": [&removal, { "o.applyOps": { "$elemMatch": &removal } }] };
        let removals = self.scan_oplog(filter, doc! { "ts": 1 }).await?;
        let time = removals.last().map(|entry| entry.get_timestamp("ts")).transpose();
        Ok(time.map_err(|error| self.unexpected_reply(error))?.map(Timestamp::from))
    }

    async fn has_dropped(&self, namespace: Namespace<'_>, since: Timestamp) -> Result<bool> {
        let (name, database) = (namespace.full_name(), namespace.database().full_name());
        let collection = String::from_utf8_lossy(namespace.coll.unwrap_or_default());
        let of_resharding = doc! { "$regex": r"^[^.]*\.system\.resharding\." };
        let changes = [
            doc! { "ns": format!("{database}.$cmd"), "o.drop": &*collection },
            doc! { "o.renameCollection": &name },
            doc! { "o.to": name, "o.renameCollection": { "$not": of_resharding } },
        ];
        let filter = doc! { "ts": { "$gte": since }, "op": "c", "fromMigrate": { "$ne": true }, "$or": changes.to_vec() };
        Ok(!self.scan_oplog(filter, doc! { "ts": 1 }).await?.is_empty())
    }

    async fn exchange_cluster_time(&self) -> Result<()> {
        Server::exchange_cluster_time(self).await
    }

    /// A shard that is asked to read after a time that it has not reached writes the noop itself.
    async fn advance_to(&self, time: Timestamp) -> Result<()> {
        let find = doc! { "projection": { "ts": 1 }, "readConcern": { "level": "majority", "afterClusterTime": time } };
        self.find_entry(self.timeout(), find).await.map(drop)
    }

    async fn collection_name_at(&self, write: ClientWrite<'_>, filter: &Filter) -> Result<String> {
        name_at(self, write.uuid, write.namespace, filter, write.time).await
    }

    async fn document_at(&self, write: ClientWrite<'_>, id: Value<'_>) -> Result<Option<DocumentBuf>> {
        document_at(self, write.uuid, write.namespace, id, write.time).await
    }
}
