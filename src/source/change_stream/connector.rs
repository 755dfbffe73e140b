use std::sync::Arc;

use tracing::info;

use super::history::resolve_start;
use super::lookup::StreamLookup;
use super::recovery::StreamRecovery;
use super::servers::unfit;
use super::source::ChangeStreamSource;
use super::streams::ChangeStreams;
use crate::code::Code;
use crate::config::{Settings, Start};
use crate::event::{GlobalPosition, MONGOS, NO_SHARD, Position, Timestamp};
use crate::failure::{Failure, Result};
use crate::mongo::{Deployment, Server, Topology};
use crate::snapshot::{Collections, LiveCollections};
use crate::source::connector::{Connector, Located, OpenedSource, SourceOptions};
use crate::source::lost::LostHistory;
use crate::state::{Checkpoint, ResumePoint, SetIdentity, ShardPosition};

pub struct ChangeStreamConnector {
    settings: Arc<Settings>,
    deployment: Arc<Deployment>,
    recovery: Arc<StreamRecovery>,
}

impl ChangeStreamConnector {
    /// Fails if the account may not watch all that the settings name, or if they ask for what a change stream cannot give.
    pub async fn new(settings: Arc<Settings>, deployment: Arc<Deployment>) -> Result<Self> {
        ChangeStreams::connect(&deployment, &settings).await?;
        let recovery = Arc::new(StreamRecovery::new(Arc::clone(&settings), Arc::clone(&deployment)));
        Ok(Self { settings, deployment, recovery })
    }

    /// The one position of a change stream. A checkpoint with one in each shard gives the time that all have passed.
    fn start_of(topology: &Topology, checkpoint: &Checkpoint) -> Result<ResumePoint> {
        let mut start = checkpoint.resume_point();
        start.shards = match (&topology.shards[..], &start.shards[..]) {
            ([replica_set], [stored]) => vec![replica_set.resume(stored)?],
            (_, [stored]) if stored.is_through_mongos() => vec![stored.clone()],
            _ => {
                let config_server = checkpoint.deployment().unwrap_or_else(SetIdentity::behind_mongos);
                vec![ShardPosition::through_mongos(
                    config_server,
                    Position::Time { ts: start.reached().next() },
                )]
            }
        };
        Ok(start)
    }

    fn collections_of(&self, topology: &Arc<Topology>) -> Arc<dyn Collections> {
        Arc::new(LiveCollections::new(Arc::clone(topology), &self.settings))
    }
}

impl Connector for ChangeStreamConnector {
    type Source = ChangeStreamSource;
    type Member = Server;

    fn deployment(&self) -> &Deployment<Self::Member> {
        &self.deployment
    }

    async fn locate(&self, start: Start) -> Result<Located> {
        let start = resolve_start(&self.deployment, &self.settings, start).await?;
        let shards = match self.deployment.is_cluster() {
            true => vec![ShardPosition::through_mongos(SetIdentity::behind_mongos(), start.in_shard(MONGOS))],
            false => self.deployment.topology().await?.positions_at(start),
        };
        Ok(Located { start, shards, shard_added_by: None })
    }

    async fn check_history(&self, start: GlobalPosition) -> Result<()> {
        if start.position.names_entry() && (start.shard != NO_SHARD) != self.deployment.is_cluster() {
            return Err(Failure::usage(
                Code::StartNotFound,
                "--from names an event of a shard or replica set that is not in this deployment",
                "check the _id; or give a time",
            ));
        }
        let (streams, needed) =
            (ChangeStreams::connect(&self.deployment, &self.settings).await?, start.position.ts());
        if !streams.reaches_back_to(needed).await? {
            return Err(LostHistory { needed, oldest: streams.earliest().await? }.into());
        }
        streams.check_event(start.position, self.deployment.topology().await?.fresh_last_write().await?).await
    }

    /// `mongos` itself refuses to start before the removal of a shard.
    async fn last_shard_removal(&self, _: Timestamp) -> Result<Option<Timestamp>> {
        Ok(None)
    }

    async fn open(
        &self,
        checkpoint: &Checkpoint,
        _: SourceOptions,
    ) -> Result<OpenedSource<ChangeStreamSource>> {
        let topology = Arc::new(self.deployment.topology().await?);
        let start = Self::start_of(&topology, checkpoint)?;
        let streams = self.recovery.streams_from(&start).await?;
        let replica_set = topology.shards.first().map(|shard| shard.replica_set.clone());
        let shards = streams.shards().await?;
        if let Some(mongos) = topology.lone_router() {
            // Nothing else has told the cluster's time yet, which stands for its last write.
            mongos.fresh_cluster_time().await?;
        }
        let removed = checkpoint.shards_missing_from(&shards);
        let lost_shards = streams.loss_of_shards(&removed, start.reached().next()).await?;
        let rolled_back = match &start.last_event {
            Some(last_event) => tokio::select! {
                biased;
                found = streams.find_rollback(last_event) => found?,
                failure = unfit(replica_set, streams.server().clone(), self.settings.follow) => return Err(failure),
            },
            None => None,
        };
        let gap = match (lost_shards, rolled_back) {
            (Some(loss), _) => Some(self.recovery.gap(loss, &start, streams.earliest().await?).await?),
            (None, Some(rolled_back)) => Some(self.recovery.after_rollback(rolled_back, &start).await?),
            (None, None) => None,
        };
        for shard in removed.iter().filter(|_| gap.is_none()) {
            info!(code = %Code::ShardRemoved, shard, "shard {shard:?} was removed, and has been read to its end");
        }
        let description = format!("the change stream of {topology} from {}", streams.server().address());
        let (settings, collections) = (Arc::clone(&self.settings), self.collections_of(&topology));
        let lookup = StreamLookup { settings, topology, streams, known_drops: Default::default() };
        let recovery = Arc::clone(&self.recovery);
        let source = ChangeStreamSource::new(lookup, recovery, start.clone(), shards.clone(), gap);
        Ok(OpenedSource {
            source,
            collections,
            start,
            vanished: Vec::new(),
            shards_behind_mongos: shards,
            description,
        })
    }

    async fn collections(&self) -> Result<Arc<dyn Collections>> {
        Ok(self.collections_of(&Arc::new(self.deployment.topology().await?)))
    }
}
