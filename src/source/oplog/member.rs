use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::Bytes;

use super::query::OplogQuery;
use crate::event::{Filter, Namespace, Timestamp};
use crate::failure::Result;
use crate::mongo::{Member, Oldest};
use crate::raw::{DocumentBuf, Value};
use crate::source::reader::ClientWrite;
use crate::state::SetIdentity;

/// The oplog of one member. `server.rs` answers with the MongoDB driver, and the simulator with its models.
pub trait OplogMember: Member {
    type Cursor: Send + 'static;

    /// The replica set that the member is in at this moment.
    fn identity(&self) -> impl Future<Output = Result<SetIdentity>> + Send;

    fn oldest_entry(&self) -> impl Future<Output = Result<Oldest>> + Send;

    async fn newest_committed(&self) -> Result<Timestamp>;

    /// Whether it has an entry at this time, committed or not.
    fn has_entry(&self, ts: Timestamp) -> impl Future<Output = Result<bool>> + Send;

    /// The time of the first committed entry after `ts`.
    fn entry_after(&self, ts: Timestamp) -> impl Future<Output = Result<Option<Timestamp>>> + Send;

    /// The committed entry at `ts`: whole, or with `only_link` its `ts` and `prevOpTime` alone.
    async fn committed_entry(&self, ts: Timestamp, only_link: bool) -> Result<Option<Bytes>>;

    /// A tailable cursor over the committed entries from `from` on. If the oplog no longer reaches back that far, the
    /// cursor begins at the oldest entry without complaint. `limit` bounds the wait for a reply.
    fn open_cursor(
        &self,
        query: &OplogQuery,
        from: Timestamp,
        batch_size: u32,
        limit: Duration,
    ) -> impl Future<Output = Result<Self::Cursor>> + Send;

    /// The cursor's next reply, whole, as the server sent it. `None` if the server has closed the cursor.
    fn next_reply(
        &self,
        cursor: Self::Cursor,
        limit: Duration,
    ) -> impl Future<Output = Result<Option<(Self::Cursor, Bytes)>>> + Send;

    /// One reply with the first `batch_size` or fewer entries of a span of time, once the member has committed all of
    /// the span. Like a cursor, it leaves out entries that have expired without complaint.
    fn read_span(
        &self,
        query: &OplogQuery,
        span: RangeInclusive<Timestamp>,
        batch_size: u32,
        limit: Duration,
    ) -> impl Future<Output = Result<Bytes>> + Send;

    /// The prepare, commit and abort entries in this span of time, which need not have their operations.
    async fn transaction_steps(&self, since: Timestamp, through: Timestamp) -> Result<Vec<Bytes>>;

    /// For a config server: when it last logged the removal of a shard, if that was at `since` or later.
    async fn last_shard_removal(&self, since: Timestamp) -> Result<Option<Timestamp>>;

    /// Whether a client has dropped the collection of this name, or renamed another over it, at `since` or later.
    async fn has_dropped(&self, namespace: Namespace<'_>, since: Timestamp) -> Result<bool>;

    /// Afterwards both the member and this daemon know the later of their cluster times. It writes nothing.
    fn exchange_cluster_time(&self) -> impl Future<Output = Result<()>> + Send;

    /// Returns once the member has committed an entry at `time` or later. An idle shard logs a noop to get there.
    fn advance_to(&self, time: Timestamp) -> impl Future<Output = Result<()>> + Send;

    /// See [`CatalogLookup::collection_name`]. A database that `filter` does not watch need not be readable.
    async fn collection_name_at(&self, write: ClientWrite<'_>, filter: &Filter) -> Result<String>;

    /// See [`CatalogLookup::document`].
    async fn document_at(&self, write: ClientWrite<'_>, id: Value<'_>) -> Result<Option<DocumentBuf>>;
}
