//! What the code above the driver asks of a deployment's servers. `driver.rs` answers with the MongoDB driver, and the
//! simulator with its models.

use std::rc::Rc;
use std::time::Duration;

use super::heartbeat::Heartbeat;
use super::replica_set::ReplicaSet;
use crate::event::{Namespace, Timestamp};
use crate::failure::Result;
use crate::raw::DocumentBuf;
use crate::state::ShardAddress;

/// One `mongod` of a replica set.
pub trait Member: Clone + Send + Sync + 'static {
    type Router: Router<Self>;

    fn address(&self) -> &str;

    fn heartbeat(&self) -> impl Future<Output = Result<Heartbeat>> + Send;

    /// The first batch of the documents that match, once the member has majority-committed `time`.
    async fn find(&self, namespace: Namespace<'_>, filter: &DocumentBuf, time: Timestamp) -> Result<Found>;

    /// How long a question that moves little data may take.
    fn timeout(&self) -> Duration;
}

/// The `mongos` of a sharded cluster. It names the shards, and reads documents wherever they are, without orphans.
pub trait Router<M>: Clone + Send + Sync + 'static {
    /// The shards besides the config server. The list is no older than `after`.
    async fn shards(&self, after: Option<Timestamp>) -> Result<Vec<ShardAddress>>;

    /// Returns as soon as one member of the shard answers.
    async fn connect(&self, shard: &ShardAddress) -> Result<ReplicaSet<M>>;

    /// See [`Member::find`].
    async fn find(&self, namespace: Namespace<'_>, filter: &DocumentBuf, time: Timestamp) -> Result<Found>;

    /// The sharded collections whose key has another field than `_id`.
    async fn sharded_beyond_id(&self) -> Result<Vec<String>>;

    /// The name of the collection with this `{uuid: ...}` at `time`, or if that is too long ago, now.
    async fn collection_name(&self, uuid: &DocumentBuf, time: Timestamp) -> Result<Option<String>>;

    /// Before MongoDB 8.0, `movePrimary` logs a plain drop of each unsharded collection that it has moved.
    fn logs_moves_as_drops(&self) -> bool;
}

pub struct Found {
    pub documents: Vec<Rc<DocumentBuf>>,
    /// More match than one reply holds.
    pub has_more: bool,
}
