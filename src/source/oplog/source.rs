use std::collections::HashSet;
use std::sync::Arc;

use super::config_server::ConfigChange;
use super::gap::gap_after;
use super::lookup::OplogLookup;
use super::member::OplogMember;
use super::merge::{Merged, MergedOplog, Notice};
use super::pre_images::pre_images;
use crate::config::Settings;
use crate::event::{CollectionId, DocumentKey, PreImageId, Timestamp};
use crate::failure::{Failure, Result};
use crate::mongo::{Deployment, Router, Topology};
use crate::oplog::ShardChange;
use crate::runtime::RoundTrip;
use crate::source::connector::SourceOptions;
use crate::source::item::{Documents, Item, OpenTransactions, ReadDocuments, Ready, Source};
use crate::source::lookup::look_up;
use crate::source::reader::{EntryReader, PreparedTransactions, SilentWrites};
use crate::state::{ResumePoint, ShardPosition};

pub struct OplogSource<M: OplogMember> {
    settings: Arc<Settings>,
    deployment: Arc<Deployment<M>>,
    topology: Arc<Topology<M>>,
    merged: MergedOplog<M>,
    reader: EntryReader,
    lookup: OplogLookup<M>,
    /// What the last wait has found, unless that is a window.
    notice: Option<Notice>,
}

impl<M: OplogMember> OplogSource<M> {
    pub fn new(
        settings: Arc<Settings>,
        deployment: Arc<Deployment<M>>,
        topology: Arc<Topology<M>>,
        start: ResumePoint,
        prepared: Option<PreparedTransactions>,
        options: SourceOptions,
        budget_bytes: usize,
    ) -> Self {
        let silent_writes = SilentWrites::Snapshot {
            drop_may_be_move: topology.router.as_ref().is_some_and(|router| router.logs_moves_as_drops()),
            reads_one_shard: topology.task_shard.is_some(),
        };
        Self {
            merged: MergedOplog::new(
                Arc::clone(&settings),
                Arc::clone(&topology),
                &start.shards,
                options,
                budget_bytes,
            ),
            lookup: OplogLookup::new(Arc::clone(&settings), Arc::clone(&topology)),
            reader: EntryReader::new(Arc::clone(&settings), start, silent_writes, prepared),
            notice: None,
            settings,
            deployment,
            topology,
        }
    }

    /// See [`EntryReader::take_failure`].
    pub fn take_failure(&mut self) -> Option<(Timestamp, Failure)> {
        self.reader.take_failure()
    }
}

impl<M: OplogMember> Source for OplogSource<M> {
    async fn wait(&mut self, goal: Option<Timestamp>) -> Result<Ready> {
        match self.merged.next(goal).await? {
            Merged::Window { window, is_backlog } => {
                let ready = if is_backlog { Ready::Other } else { Ready::UpTo(window.through) };
                self.lookup.prefer(self.merged.suppliers());
                self.lookup.recent_parts.keep_from(&window);
                self.reader.begin(window);
                Ok(ready)
            }
            Merged::Notice(notice) => {
                self.notice = Some(notice);
                Ok(Ready::Other)
            }
        }
    }

    async fn read(&mut self, until: Option<Timestamp>) -> Result<Option<Item>> {
        Ok(Some(match self.notice.take() {
            None => return self.reader.read(until, &self.lookup, Some(&self.lookup)).await,
            Some(Notice::Config(time, ConfigChange::Shard(change))) => {
                let is_removed =
                    |it: &ShardPosition| matches!(&change, ShardChange::Removed { name } if it.is_in(name));
                let parts = match self.reader.resume_point().shards.iter().position(is_removed) {
                    Some(shard) => self.reader.open_parts_on(shard, &self.lookup).await?,
                    None => Vec::new(),
                };
                Item::ShardChange(time, change, parts)
            }
            Some(Notice::Config(time, ConfigChange::Migrations(migrations))) => {
                Item::Migrations(time, migrations)
            }
            Some(Notice::Lost { shard, loss }) => {
                let (policy, task_shard) =
                    (self.settings.on_history_lost, self.topology.task_shard.as_deref());
                let at = self.reader.resume_point();
                Item::Gap(gap_after(&self.deployment, policy, task_shard, at, shard, loss).await?)
            }
        }))
    }

    async fn look_up(
        &self,
        keys: &[(CollectionId<'_>, DocumentKey<'_>)],
        time: Timestamp,
        unique: bool,
    ) -> Result<Documents> {
        look_up(&self.lookup, keys, time, unique).await
    }

    async fn pre_images(&self, ids: &[PreImageId<'_>], time: Timestamp) -> Result<Documents> {
        pre_images(&self.lookup, ids, time).await
    }

    fn round_trip(&self) -> RoundTrip {
        self.topology.round_trip()
    }

    fn open_transactions(&self) -> OpenTransactions {
        self.reader.open_transactions()
    }

    async fn unsettled_documents<'a>(&mut self, _: impl ReadDocuments<'a>) -> Result<HashSet<u64>> {
        self.reader.unsettled_documents(&self.lookup).await
    }
}
