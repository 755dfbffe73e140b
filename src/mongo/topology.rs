//! The replica sets that one stream reads: a single one, or a cluster's shards and its config server.

use std::fmt;

use futures_util::future::try_join_all;

use super::ReplicaSet;
use super::error::of_shard;
use super::member::{Member, Router};
use super::server::Server;
use crate::code::Code;
use crate::event::{GlobalPosition, NO_SHARD, Position, ShardId, Timestamp};
use crate::failure::{Failure, Result, Severity};
use crate::runtime::RoundTrip;
use crate::state::{ShardAddress, ShardPosition, WAYS_OUT_OF_ANOTHER_DEPLOYMENT};

/// A replica set that the stream reads. It has a shard address only in a sharded cluster.
#[derive(Clone)]
pub struct Shard<M = Server> {
    pub address: Option<ShardAddress>,
    pub id: ShardId,
    pub replica_set: ReplicaSet<M>,
}

impl<M> Shard<M> {
    pub fn new(address: Option<ShardAddress>, replica_set: ReplicaSet<M>) -> Self {
        Self {
            id: address.as_ref().map_or(NO_SHARD, |address| ShardId::of(&address.name)),
            address,
            replica_set,
        }
    }

    pub fn name(&self) -> Option<&str> {
        self.address.as_ref().map(|address| address.name.as_str())
    }

    pub fn is_config(&self) -> bool {
        self.address.as_ref().is_some_and(ShardAddress::is_config)
    }

    fn stored_position(&self, position: Position) -> ShardPosition {
        ShardPosition::new(self.replica_set.identity.clone(), self.address.clone(), position)
    }

    /// The position to resume from. Fails if the stored position belongs to another replica set.
    pub fn resume(&self, ShardPosition { set, position, .. }: &ShardPosition) -> Result<ShardPosition> {
        let live = &self.replica_set.identity;
        if set.is_same_as(live) {
            return Ok(self.stored_position(*position));
        }
        let cause = format!(
            "the replica set was rebuilt: the checkpoint is {position} in {set}, but it is now {live}"
        );
        Err(self.explain(Failure::new(
            Code::DeploymentMismatch,
            Severity::Gap,
            cause,
            WAYS_OUT_OF_ANOTHER_DEPLOYMENT,
        )))
    }

    /// Adds this shard's name to the failure.
    pub fn explain(&self, failure: Failure) -> Failure {
        match &self.address {
            Some(address) => of_shard(address, failure),
            None => failure,
        }
    }
}

pub struct Topology<M: Member = Server> {
    /// Sorted by id. A `ShardIndex` is an index into this list. It is empty for a cluster that is reached through
    /// `mongos` alone.
    pub shards: Vec<Shard<M>>,
    pub router: Option<M::Router>,
    /// In a pool's task, the shard whose changes the task publishes. The only other entry of `shards` is then the
    /// config server, which is read for changes of shards and for chunk migrations.
    pub task_shard: Option<String>,
}

impl<M: Member> Topology<M> {
    pub fn new(mut shards: Vec<Shard<M>>, router: Option<M::Router>) -> Result<Self> {
        shards.sort_by_key(|shard| shard.id);
        if let Some([one, other]) = shards.array_windows().find(|[one, other]| one.id == other.id) {
            let names = [one, other].map(|shard| shard.name().unwrap_or_default());
            return Err(Failure::fatal(
                Code::ShardNameCollision,
                format!(
                    "the shards {names:?} have names with the same hash, so their events' ids would clash"
                ),
                "remove one, and add it under another name",
            ));
        }
        Ok(Self { shards, router, task_shard: None })
    }

    pub fn is_cluster(&self) -> bool {
        self.router.is_some()
    }

    /// The `mongos`, if no other server of the cluster is reached.
    pub fn lone_router(&self) -> Option<&M::Router> {
        self.router.as_ref().filter(|_| self.shards.is_empty())
    }

    /// Whether the changes on this shard are events of the stream.
    #[inline]
    pub fn publishes(&self, shard: &Shard<M>) -> bool {
        self.task_shard.is_none() || self.task_shard.as_deref() == shard.name()
    }

    pub fn positions_at(&self, start: GlobalPosition) -> Vec<ShardPosition> {
        self.shards.iter().map(|shard| shard.stored_position(start.in_shard(shard.id))).collect()
    }

    pub fn has_shard(&self, name: &str) -> bool {
        self.shards.iter().any(|shard| shard.name() == Some(name))
    }

    /// To the `mongos` or else the nearest member, by which lookups and snapshots are sized. A shard's task keeps the
    /// sizes for a near server, as it shares its daemon's memory with tasks that read side by side with it.
    pub fn round_trip(&self) -> RoundTrip {
        let of_members = || {
            let members = self.shards.first()?.replica_set.members();
            members.iter().filter(|it| it.is_readable()).map(|it| it.member.round_trip()).min()
        };
        let measured = self.router.as_ref().map(Router::round_trip).or_else(of_members);
        measured.filter(|_| self.task_shard.is_none()).unwrap_or_default()
    }

    /// The latest write that any member has reported, which may be a second or so old.
    pub fn last_write(&self) -> Timestamp {
        let of_shards = self.shards.iter().map(|shard| shard.replica_set.last_write()).max();
        of_shards.or(self.lone_router().map(Router::known_cluster_time)).unwrap_or_default()
    }

    /// The last write, committed or not, as of a moment after this call began.
    pub async fn fresh_last_write(&self) -> Result<Timestamp> {
        if let Some(router) = self.lone_router() {
            return router.fresh_cluster_time().await;
        }
        let heartbeats = self
            .ask_each(async |shard| shard.replica_set.primary_preferred().await?.heartbeat().await)
            .await?;
        Ok(heartbeats.iter().map(|heartbeat| heartbeat.last_write).max().unwrap_or_default())
    }

    /// A time that no rollback can undo, and that every later write falls after. It needs no privilege.
    pub async fn fresh_last_committed(&self) -> Result<Timestamp> {
        let Some(router) = self.lone_router() else {
            let heartbeats = self
                .ask_each(async |shard| shard.replica_set.primary_preferred().await?.heartbeat().await)
                .await?;
            return Ok(heartbeats.iter().map(|heartbeat| heartbeat.last_committed).max().unwrap_or_default());
        };
        // The first round learns the latest cluster time, and the second tells every shard of it.
        let time = router.fresh_cluster_time().await?;
        router.fresh_cluster_time().await.map(|_| time)
    }

    pub async fn ask_each<'a, T, F: Future<Output = Result<T>>>(
        &'a self,
        question: impl Fn(&'a Shard<M>) -> F,
    ) -> Result<Vec<T>> {
        let mut asked = Vec::new();
        for shard in &self.shards {
            let answer = question(shard);
            asked.push(async move { answer.await.map_err(|failure| shard.explain(failure)) });
        }
        try_join_all(asked).await
    }
}

impl<M: Member> fmt::Display for Topology<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let [Shard { address: None, replica_set, .. }] = &self.shards[..] {
            return replica_set.identity.fmt(f);
        }
        if self.shards.is_empty() {
            return f.write_str("the sharded cluster");
        }
        if let Some(address) = self
            .task_shard
            .as_ref()
            .and_then(|_| self.shards.iter().find(|it| self.publishes(it))?.address.as_ref())
        {
            return address.fmt(f);
        }
        let mut names =
            Vec::from_iter(self.shards.iter().filter(|shard| !shard.is_config()).filter_map(Shard::name));
        names.sort_unstable();
        write!(f, "the shards {names:?} and their config server")
    }
}
