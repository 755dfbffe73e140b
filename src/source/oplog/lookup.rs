//! Reads single entries and documents from whichever member of a shard answers first.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::time::sleep;
use tracing::warn;

use super::member::OplogMember;
use crate::code::Code;
use crate::config::Settings;
use crate::event::{ShardIndex, Timestamp};
use crate::failure::{Failure, Result};
use crate::mongo::{
    HedgedReader, Member, Shard, Topology, member_behind, no_readable_member, unexpected_reply,
};
use crate::oplog::Entry;
use crate::raw::{Document, DocumentBuf, Value};
use crate::runtime::{Backoff, LogThrottle};
use crate::source::lost::{LostHistory, OplogError};
use crate::source::reader::{CatalogLookup, ClientWrite, EntryLookup};

pub struct OplogLookup<M: Member> {
    pub settings: Arc<Settings>,
    pub topology: Arc<Topology<M>>,
    /// One for each shard.
    pub readers: Vec<HedgedReader<M>>,
    /// For each UUID that the cluster no longer has: whether its collection was dropped, and not resharded or moved.
    pub was_dropped: RefCell<HashMap<Vec<u8>, bool>>,
}

impl<M: OplogMember> OplogLookup<M> {
    pub fn new(settings: Arc<Settings>, topology: Arc<Topology<M>>) -> Self {
        let reader = |shard: &Shard<M>| HedgedReader::new(shard.replica_set.clone(), settings.follow);
        let readers = topology.shards.iter().map(reader).collect();
        Self { readers, settings, topology, was_dropped: RefCell::default() }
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

    pub async fn ask_shard<T>(
        &self,
        shard: ShardIndex,
        question: impl AsyncFn(&M) -> Result<T>,
    ) -> Result<T> {
        let answer = self.readers[shard].ask(question).await.map(|(_, answer)| answer).map_err(|failures| {
            failures.into_iter().min_by_key(Failure::is_transient).unwrap_or_else(no_readable_member)
        });
        answer.map_err(|failure| self.topology.shards[shard].explain(failure))
    }
}

impl<M: OplogMember> EntryLookup for OplogLookup<M> {
    async fn previous(&self, shard: ShardIndex, ts: Timestamp) -> Result<Option<Timestamp>, OplogError> {
        let (member, link) = self.fetch(shard, ts, true).await?;
        let previous = Document::new(&link).map_err(Into::into).and_then(Entry::previous_of);
        Ok(previous
            .map_err(|error| unexpected_reply(member.address(), format!("the entry at {ts}: {error}")))?)
    }

    async fn entry(&self, shard: ShardIndex, ts: Timestamp) -> Result<Bytes, OplogError> {
        Ok(self.fetch(shard, ts, false).await?.1)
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
