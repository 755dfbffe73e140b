//! Reads single entries and documents from whichever member of a shard answers first.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, try_join_all};
use tokio::time::sleep;
use tracing::warn;

use super::member::OplogMember;
use super::recent_parts::RecentParts;
use crate::code::Code;
use crate::config::Settings;
use crate::event::{Namespace, ShardIndex, Timestamp};
use crate::failure::{Failure, Result};
use crate::mongo::{
    Found, HedgedReader, Member, Query, Router, Shard, Topology, member_behind, no_readable_member,
    unexpected_reply,
};
use crate::oplog::Entry;
use crate::raw::{Document, DocumentBuf, Value};
use crate::runtime::{Backoff, LogThrottle};
use crate::source::lookup::{DocumentReader, KnownDrops};
use crate::source::lost::{LostHistory, OplogError};
use crate::source::reader::{CatalogLookup, ClientWrite, EntryLookup};

pub struct OplogLookup<M: Member> {
    settings: Arc<Settings>,
    pub topology: Arc<Topology<M>>,
    /// One for each shard.
    pub readers: Vec<HedgedReader<M>>,
    pub recent_parts: RecentParts,
    known_drops: KnownDrops,
}

impl<M: OplogMember> OplogLookup<M> {
    pub fn new(settings: Arc<Settings>, topology: Arc<Topology<M>>) -> Self {
        let reader = |shard: &Shard<M>| HedgedReader::new(shard.replica_set.clone(), settings.follow);
        let readers = topology.shards.iter().map(reader).collect();
        Self {
            readers,
            settings,
            topology,
            recent_parts: RecentParts::default(),
            known_drops: KnownDrops::default(),
        }
    }

    /// The member that supplied a shard's latest entries is sure to have come that far, so it is asked first.
    pub fn prefer(&self, suppliers: impl Iterator<Item = Option<Arc<str>>>) {
        self.readers.iter().zip(suppliers).for_each(|(reader, supplier)| reader.prefer(supplier));
    }

    /// Waits for as long as a member that may have the entry does not answer.
    async fn fetch(
        &self,
        shard: ShardIndex,
        ts: Timestamp,
        only_link: bool,
    ) -> Result<(M, Bytes), OplogError> {
        let ask = async |member: &M| match member.committed_entry(ts, only_link).await? {
            Some(entry) => Ok(entry),
            None => match member.oldest_entry().await?.ts {
                oldest if oldest > ts => Err(OplogError::Lost(LostHistory { needed: ts, oldest })),
                _ => Err(member_behind(member.address(), ts).into()),
            },
        };
        let (mut backoff, mut throttle) = (Backoff::default(), LogThrottle::default());
        loop {
            let (mut lost, mut failures) = (Vec::new(), Vec::new());
            match self.readers[shard].ask(ask).await {
                Ok(found) => return Ok(found),
                Err(errors) => errors.into_iter().for_each(|error| match error {
                    OplogError::Lost(it) => lost.push(it),
                    OplogError::Failed(failure) => failures.push(failure),
                }),
            }
            match (lost.into_iter().min_by_key(|it| it.oldest), &failures[..]) {
                (Some(lost), []) => return Err(OplogError::Lost(lost)),
                (None, [first, ..]) if !failures.iter().any(Failure::is_transient) => {
                    return Err(first.clone().into());
                }
                _ if throttle.is_due() => {
                    let why = String::from_iter(failures.iter().flat_map(|failure| ["; ", &failure.cause]));
                    warn!(code = %Code::OplogUnavailable, "waiting for a member that has the transaction entry at {ts}{why}");
                }
                _ => {}
            }
            sleep(backoff.next_pause()).await;
        }
    }

    async fn ask_shard<T>(&self, shard: ShardIndex, question: impl AsyncFn(&M) -> Result<T>) -> Result<T> {
        let answer = self.readers[shard].ask(question).await.map(|(_, answer)| answer).map_err(|failures| {
            failures.into_iter().min_by_key(Failure::is_transient).unwrap_or_else(no_readable_member)
        });
        answer.map_err(|failure| self.topology.shards[shard].explain(failure))
    }
}

impl<M: OplogMember> DocumentReader for OplogLookup<M> {
    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn known_drops(&self) -> Option<&KnownDrops> {
        self.topology.is_cluster().then_some(&self.known_drops)
    }

    /// A document may have migrated from the shard that changed it, and left an orphan there. So a cluster is read
    /// through `mongos`.
    async fn find(&self, query: Query<'_>) -> Result<Found> {
        match &self.topology.router {
            Some(router) => router.find(query).await,
            None => Ok(self.readers[0].answer(async |member| member.find(query).await).await?.1),
        }
    }

    async fn has_dropped(&self, namespace: Namespace<'_>, since: Timestamp) -> Result<bool> {
        let ask = |shard| self.ask_shard(shard, async move |it: &M| it.has_dropped(namespace, since).await);
        Ok(try_join_all((0..self.readers.len()).map(ask)).await?.contains(&true))
    }
}

impl<M: OplogMember> EntryLookup for OplogLookup<M> {
    async fn previous(&self, shard: ShardIndex, ts: Timestamp) -> Result<Option<Timestamp>, OplogError> {
        let kept = self.recent_parts.get(shard, ts).and_then(|entry| Document::new(entry).ok());
        if let Some(Ok(previous)) = kept.map(Entry::previous_of) {
            return Ok(previous);
        }
        let (member, link) = self.fetch(shard, ts, true).await?;
        let previous = Document::new(&link).map_err(Into::into).and_then(Entry::previous_of);
        Ok(previous
            .map_err(|error| unexpected_reply(member.address(), format!("the entry at {ts}: {error}")))?)
    }

    async fn entry(&self, shard: ShardIndex, ts: Timestamp) -> Result<Bytes, OplogError> {
        match self.recent_parts.get(shard, ts) {
            Some(entry) => Ok(entry.clone()),
            None => Ok(self.fetch(shard, ts, false).await?.1),
        }
    }
}

impl<M: OplogMember> CatalogLookup for OplogLookup<M> {
    fn collection_name<'a>(&'a self, write: ClientWrite<'a>) -> LocalBoxFuture<'a, Result<String>> {
        let filter = &self.settings.decoder.filter;
        self.ask_shard(write.shard, async move |member| member.collection_name_at(write, filter).await)
            .boxed_local()
    }

    fn document<'a>(
        &'a self,
        write: ClientWrite<'a>,
        id: Value<'a>,
    ) -> LocalBoxFuture<'a, Result<Option<DocumentBuf>>> {
        self.ask_shard(write.shard, async move |member| member.document_at(write, id).await).boxed_local()
    }
}
