use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::member::OplogMember;
use super::recall::recall_prepared;
use super::source::OplogSource;
use super::start::{check_history, last_removal, resolve_start};
use crate::config::{Settings, Start};
use crate::event::{GlobalPosition, Timestamp};
use crate::failure::Result;
use crate::mongo::{Deployment, Member, Server, Shard, Topology};
use crate::order::BUDGET_BYTES;
use crate::snapshot::Collections;
use crate::source::connector::{Connector, Located, OpenedSource, SourceOptions};
use crate::state::{Checkpoint, ResumePoint};

/// Gives the collections of the part of a deployment that one source reads.
type CollectionsOf<M> = Box<dyn Fn(Arc<Topology<M>>) -> Arc<dyn Collections> + Send + Sync>;

pub struct OplogConnector<M: Member = Server> {
    settings: Arc<Settings>,
    deployment: Arc<Deployment<M>>,
    collections_of: CollectionsOf<M>,
    /// For the replies of all shards. With little, the simulator's few writes make a backlog.
    pub budget_bytes: usize,
    /// Those of the sources that are open.
    topologies: Mutex<Vec<Weak<Topology<M>>>>,
}

impl<M: OplogMember> OplogConnector<M> {
    pub fn new(
        settings: Arc<Settings>,
        deployment: Arc<Deployment<M>>,
        collections_of: impl Fn(Arc<Topology<M>>) -> Arc<dyn Collections> + Send + Sync + 'static,
    ) -> Self {
        Self {
            settings,
            deployment,
            collections_of: Box::new(collections_of),
            budget_bytes: BUDGET_BYTES,
            topologies: Mutex::default(),
        }
    }

    /// The shards that are being read, whose connections the status can share.
    pub fn open_shards(&self) -> Vec<Shard<M>> {
        self.topologies()
            .iter()
            .filter_map(Weak::upgrade)
            .flat_map(|topology| topology.shards.clone())
            .collect()
    }

    fn topologies(&self) -> MutexGuard<'_, Vec<Weak<Topology<M>>>> {
        let mut topologies = self.topologies.lock().unwrap_or_else(PoisonError::into_inner);
        topologies.retain(|topology| topology.strong_count() > 0);
        topologies
    }
}

impl<M: OplogMember> Connector for OplogConnector<M> {
    type Source = OplogSource<M>;
    type Member = M;

    fn deployment(&self) -> &Deployment<Self::Member> {
        &self.deployment
    }

    async fn locate(&self, start: Start) -> Result<Located> {
        let topology = self.deployment.topology().await?;
        let start = resolve_start(&topology, start).await?;
        Ok(Located { start, shards: topology.positions_at(start), shard_added_by: None })
    }

    async fn check_history(&self, start: GlobalPosition) -> Result<()> {
        check_history(&self.deployment.topology().await?, start).await
    }

    async fn last_shard_removal(&self, since: Timestamp) -> Result<Option<Timestamp>> {
        last_removal(&self.deployment.with_shards(Vec::new())?, since).await
    }

    async fn open(
        &self,
        checkpoint: &Checkpoint,
        options: SourceOptions,
    ) -> Result<OpenedSource<OplogSource<M>>> {
        let stored = checkpoint.positions();
        let (mut topology, vanished) = self.deployment.topology_of(&stored).await?;
        topology.task_shard = checkpoint.task.as_ref().map(|task| task.shard.clone());
        let resume = |shard: &Shard<M>| Some(shard.resume(stored.iter().find(|it| it.shard_id == shard.id)?));
        let shards = topology.shards.iter().filter_map(resume).collect::<Result<_>>()?;
        let start = ResumePoint::new(shards, checkpoint.prepared_since);

        let topology = Arc::new(topology);
        self.topologies().push(Arc::downgrade(&topology));
        let mut prepared = match topology.is_cluster() {
            true => Some(recall_prepared(&topology, &start, checkpoint.split_through()).await?),
            false => None,
        };
        prepared.iter_mut().for_each(|it| it.recall_removed(&checkpoint.removed_parts));
        let (settings, deployment) = (Arc::clone(&self.settings), Arc::clone(&self.deployment));
        Ok(OpenedSource {
            description: topology.to_string(),
            collections: (self.collections_of)(Arc::clone(&topology)),
            source: OplogSource::new(
                settings,
                deployment,
                topology,
                start.clone(),
                prepared,
                options,
                self.budget_bytes,
            ),
            start,
            vanished,
            shards_behind_mongos: BTreeSet::new(),
        })
    }

    async fn collections(&self) -> Result<Arc<dyn Collections>> {
        Ok((self.collections_of)(Arc::new(self.deployment.with_shards(Vec::new())?)))
    }
}
