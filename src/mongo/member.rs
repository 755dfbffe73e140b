//! What the code above the driver asks of a deployment's servers. `driver.rs` answers with the MongoDB driver, and the
//! simulator with its models.

use std::rc::Rc;
use std::time::Duration;

use super::heartbeat::Heartbeat;
use super::replica_set::ReplicaSet;
use crate::event::{Namespace, Timestamp};
use crate::failure::Result;
use crate::raw::{DocumentBuf, Value};
use crate::runtime::RoundTrip;
use crate::state::ShardAddress;

/// One `mongod` of a replica set.
pub trait Member: Clone + Send + Sync + 'static {
    type Router: Router<Self>;

    fn address(&self) -> &str;

    fn heartbeat(&self) -> impl Future<Output = Result<Heartbeat>> + Send;

    /// The first batch of the documents that match, once the member has majority-committed the query's time.
    async fn find(&self, query: Query<'_>) -> Result<Found>;

    /// How long a question that moves little data may take.
    fn timeout(&self) -> Duration;

    fn round_trip(&self) -> RoundTrip;
}

/// The `mongos` of a sharded cluster. It names the shards, and reads documents wherever they are, without orphans.
pub trait Router<M>: Clone + Send + Sync + 'static {
    /// The shards besides the config server. The list is no older than `after`.
    async fn shards(&self, after: Option<Timestamp>) -> Result<Vec<ShardAddress>>;

    /// Returns as soon as one member of the shard answers.
    async fn connect(&self, shard: &ShardAddress) -> Result<ReplicaSet<M>>;

    /// See [`Member::find`].
    async fn find(&self, query: Query<'_>) -> Result<Found>;

    /// The sharded collections whose key has another field than `_id`.
    async fn sharded_beyond_id(&self) -> Result<Vec<String>>;

    /// The name of the collection with this `{uuid: ...}` at `time`, or if that is too long ago, now.
    async fn collection_name(&self, uuid: &DocumentBuf, time: Timestamp) -> Result<Option<String>>;

    fn round_trip(&self) -> RoundTrip;

    /// The latest cluster time that any server has sent.
    fn known_cluster_time(&self) -> Timestamp;

    /// A time no earlier than any write that a shard had made when the call began.
    fn fresh_cluster_time(&self) -> impl Future<Output = Result<Timestamp>> + Send;

    /// Before MongoDB 8.0, `movePrimary` logs a plain drop of each unsharded collection that it has moved.
    fn logs_moves_as_drops(&self) -> bool;
}

#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub namespace: Namespace<'a>,
    /// The UUID that the collection of that name must have.
    pub uuid: Option<Value<'a>>,
    pub filter: &'a DocumentBuf,
    pub time: Timestamp,
}

#[derive(Default)]
pub struct Found {
    pub documents: Vec<Rc<DocumentBuf>>,
    /// More match than one reply holds.
    pub has_more: bool,
    /// If this is set, there are no documents.
    pub mismatch: Option<UuidMismatch>,
}

/// The name in a query is not that of the collection with its UUID.
pub enum UuidMismatch {
    /// The full name that the collection has now.
    Renamed(String),
    /// No collection of the database has that UUID.
    Unknown,
}

impl From<UuidMismatch> for Found {
    fn from(mismatch: UuidMismatch) -> Self {
        Self { mismatch: Some(mismatch), ..Self::default() }
    }
}
