//! The replica set or sharded cluster that `--uri` names, and how to connect to each of its replica sets.

use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::Instant;

use super::error::of_shard;
use super::member::{Member, Router};
use super::restore::has_replaced;
use super::server::Server;
use super::topology::{Shard, Topology};
use crate::code::Code;
use crate::config::OnHistoryLost;
use crate::event::Timestamp;
use crate::failure::{Failure, Result, Severity};
use crate::raw::DocumentBuf;
use crate::runtime::Retries;
use crate::state::{Checkpoint, SetIdentity, ShardAddress, ShardPosition, WAYS_OUT_OF_ANOTHER_DEPLOYMENT};

/// How long a shard that has been removed gets to answer, before its unread changes count as lost.
const REMOVED_SHARD_WAIT: Duration = Duration::from_secs(10);

pub struct Deployment<M: Member = Server> {
    /// `None` for a cluster that is reached through `mongos` alone.
    identity_shard: Option<Shard<M>>,
    router: Option<M::Router>,
    /// Otherwise only the hosts in the URI are used, and no privilege beyond the watched databases.
    reads_oplog: bool,
}

impl<M: Member> Deployment<M> {
    pub fn new(identity_shard: Shard<M>, router: Option<M::Router>) -> Self {
        Self { identity_shard: Some(identity_shard), router, reads_oplog: true }
    }

    pub(super) fn without_oplog(replica_set: Option<Shard<M>>, router: Option<M::Router>) -> Self {
        Self { identity_shard: replica_set, router, reads_oplog: false }
    }

    pub fn reads_oplog(&self) -> bool {
        self.reads_oplog
    }

    pub fn router(&self) -> Option<&M::Router> {
        self.router.as_ref()
    }

    pub fn is_cluster(&self) -> bool {
        self.router.is_some()
    }

    /// The replica set that tells this deployment from others: the only one, or a cluster's config server.
    pub fn identity_shard(&self) -> Option<&Shard<M>> {
        self.identity_shard.as_ref()
    }

    pub fn identity(&self) -> SetIdentity {
        self.identity_shard().map_or_else(SetIdentity::behind_mongos, |it| it.replica_set.latest_identity())
    }

    /// Fails if the checkpoint is another deployment's.
    pub fn check_identity(&self, checkpoint: &Checkpoint) -> Result<()> {
        let last_write = self.with_shards(Vec::new())?.last_write();
        checkpoint.check_belongs_to(&self.identity(), self.is_cluster(), last_write)
    }

    /// Like [`check_identity`](Self::check_identity), but accepts a deployment that was restored from a backup if
    /// `policy` allows a gap, and then returns the failure that the policy overruled. A stream that is split by shard
    /// is never accepted, because the checkpoints of its other tasks would still name the old deployment.
    pub fn check_identity_or_restore(
        &self,
        checkpoint: &Checkpoint,
        policy: OnHistoryLost,
    ) -> Result<Option<Failure>> {
        let Err(mut mismatch) = self.check_identity(checkpoint) else { return Ok(None) };
        let is_restored = |stored: &ShardPosition| {
            stored.identifies_deployment()
                && stored.shard.is_some() == self.is_cluster()
                && has_replaced(&self.identity(), &stored.set, stored.position.ts().seconds)
        };
        if checkpoint.task.is_some() || !checkpoint.positions().iter().any(is_restored) {
            return Err(mismatch);
        }
        if policy != OnHistoryLost::Stop {
            return Ok(Some(mismatch));
        }
        mismatch.fix.insert_str(
            0,
            "if the replica set was restored, run with --on-history-lost snapshot. Otherwise ",
        );
        Err(mismatch)
    }

    /// The shards besides the config server, if their oplogs are read. A replica set has none.
    pub async fn listed_shards(&self) -> Result<Vec<ShardAddress>> {
        let Some(router) = self.router().filter(|_| self.reads_oplog) else { return Ok(Vec::new()) };
        router.shards(None).await
    }

    /// The full names of the collections whose shard key has another field than `_id`.
    pub async fn collections_sharded_beyond_id(&self) -> Result<Vec<String>> {
        let Some(router) = &self.router else { return Ok(Vec::new()) };
        router.sharded_beyond_id().await
    }

    /// The full name that the sharded collection with this `{uuid: ...}` had at `time`.
    pub async fn collection_name(&self, uuid: &DocumentBuf, time: Timestamp) -> Result<Option<String>> {
        let Some(router) = &self.router else { return Ok(None) };
        router.collection_name(uuid, time).await
    }

    /// The topology with the shards that the cluster lists now.
    pub async fn topology(&self) -> Result<Topology<M>> {
        let shards = try_join_all(self.listed_shards().await?.into_iter().map(|address| self.shard(address)));
        self.with_shards(shards.await?)
    }

    /// The topology with the shards that a checkpoint names. The call waits for unreachable shards without a limit,
    /// unless they have been removed. The second result holds the positions in removed shards that can no longer be
    /// read.
    pub async fn topology_of(
        &self,
        positions: &[ShardPosition],
    ) -> Result<(Topology<M>, Vec<ShardPosition>)> {
        let others = || positions.iter().filter(|stored| !stored.identifies_deployment());
        let listed = self.listed_shards().await?;
        let found = try_join_all(others().map(|stored| self.find_shard(stored, listed.clone()))).await?;
        let vanished =
            others().zip(&found).filter(|(_, shard)| shard.is_none()).map(|(stored, _)| stored.clone());
        let vanished = vanished.collect();
        Ok((self.with_shards(found.into_iter().flatten().collect())?, vanished))
    }

    async fn find_shard(
        &self,
        position: &ShardPosition,
        mut listed: Vec<ShardAddress>,
    ) -> Result<Option<Shard<M>>> {
        let Some(stored) = &position.shard else { return Ok(None) };
        let (began, mut retries) = (Instant::now(), Retries::default());
        loop {
            let current =
                listed.into_iter().find(|it| it.name == stored.name && it.set_name() == stored.set_name());
            let is_removed = current.is_none();
            match self.shard(current.unwrap_or_else(|| stored.clone())).await {
                Ok(shard) => {
                    return Ok(Some(shard)
                        .filter(|it| !is_removed || it.replica_set.identity.is_same_as(&position.set)));
                }
                Err(failure) if failure.severity == Severity::Denied => return Err(failure),
                Err(_) if is_removed && began.elapsed() >= REMOVED_SHARD_WAIT => return Ok(None),
                Err(failure) if is_removed || failure.is_transient() => retries.pause_after(&failure).await,
                Err(failure) => return Err(failure),
            }
            listed = self.listed_shards().await?;
        }
    }

    pub async fn shard(&self, address: ShardAddress) -> Result<Shard<M>> {
        let Some(router) = &self.router else {
            let cause =
                format!("the checkpoint names {address}, but --uri does not lead to a sharded cluster");
            return Err(Failure::new(
                Code::DeploymentMismatch,
                Severity::Gap,
                cause,
                WAYS_OUT_OF_ANOTHER_DEPLOYMENT,
            ));
        };
        let replica_set = router.connect(&address).await.map_err(|failure| of_shard(&address, failure))?;
        Ok(Shard::new(Some(address), replica_set))
    }

    pub fn with_shards(&self, mut shards: Vec<Shard<M>>) -> Result<Topology<M>> {
        if let Some(mut identity_shard) = self.identity_shard.clone() {
            identity_shard.replica_set.identity = self.identity();
            shards.push(identity_shard);
        }
        Topology::new(shards, self.router.clone())
    }
}
