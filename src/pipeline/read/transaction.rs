//! Publishes a transaction that spans entries, when its commit is reached.

use std::collections::HashSet;

use super::links::{Links, parse_part};
use super::prepared::{Detours, Prepared};
use super::{Reader, Sources, Waiting};
use crate::event::{EventId, Timestamp};
use crate::failure::Result;
use crate::oplog::{Entry, Operation};
use crate::pipeline::stop::unreadable_entry;
use crate::raw::Document;
use crate::source::{Archive, Chain, Origin, TailError};

/// A stream with no checkpoint knows of the transactions that were prepared this long before its start.
const FIRST_LOOK_BACK_SECONDS: u32 = 15;

/// How far the reading of one shard's part has come.
struct Walk<'t> {
    shard: usize,
    last: Entry<'t>,
    detours: &'t Detours,
    /// Of the next operation that this shard logged.
    ordinal: u32,
    /// Of the next event's id. It also counts the operations that are pulled in.
    index: u32,
}

impl Reader<'_> {
    /// Finds the cross-shard transactions that are open where the stream starts.
    pub async fn recall_prepared(&mut self, archive: &Archive<'_>) -> Result<()> {
        let first = Timestamp::new(self.reached.seconds.saturating_sub(FIRST_LOOK_BACK_SECONDS), 0);
        let steps =
            archive.commit_steps(self.outlet.prepared_since.unwrap_or(first), &self.outlet.standings).await?;
        let mut entries = Vec::new();
        for (shard, steps) in steps.iter().enumerate() {
            let parsed =
                steps.iter().filter_map(|raw| Entry::parse(Document::new(raw.as_bytes()).ok()?).ok());
            entries.extend(parsed.map(|entry| (shard, entry)));
        }
        entries.sort_by_key(|(shard, entry)| (entry.commit.ts, *shard));
        let prepared = self.prepared.insert(Prepared::new(self.outlet.divided_through()));
        entries.iter().for_each(|(shard, entry)| prepared.note(*shard, entry, None));
        Ok(())
    }

    pub fn oldest_prepared(&self) -> Option<Timestamp> {
        self.prepared.as_ref()?.oldest()
    }

    /// The hashes of the documents that open transactions write to.
    pub async fn unsettled_documents(&mut self, archive: &Archive<'_>) -> Result<HashSet<u64>> {
        let Some(prepared) = &mut self.prepared else { return Ok(HashSet::new()) };
        match prepared.unsettled_documents(&archive.panels).await {
            Ok(documents) => Ok(documents),
            // Its commit will meet the same loss, and the policy for it.
            Err(TailError::Lost(_)) => Ok(HashSet::new()),
            Err(TailError::Failed(failure)) => Err(failure),
        }
    }

    pub(super) async fn read_transaction(
        &mut self,
        shard: usize,
        last: &Entry<'_>,
        previous: Timestamp,
        earlier_operations: Option<usize>,
        sources: &Sources<'_, impl Chain>,
    ) -> Result<(), TailError> {
        let (commit, mut none) = (last.commit, Default::default());
        let prepared = self.prepared.as_mut().unwrap_or(&mut none);
        let detours = prepared.detours(shard, commit.transaction, sources.chains).await?;
        let shelf = prepared.shelf(shard, commit.transaction, sources.chains);

        if shelf.kept.is_none() {
            // The events before it need not wait for its entries.
            self.outlet.flush().await;
        }
        let mut walk = Walk { shard, last: *last, detours: &detours, ordinal: 0, index: 0 };
        let mut links = match earlier_operations {
            Some(count) => Links::holding(count, previous, &shelf).await?,
            None => Links::up_to(previous, &shelf).await?,
        };
        while let Some((_, raw)) = links.next().await? {
            let part = parse_part(&raw).map_err(|error| self.unreadable(shard, commit.ts, &error))?;
            self.read_part(&part, &mut walk, sources.archive).await?;
        }
        Ok(self.read_part(last, &mut walk, sources.archive).await?)
    }

    async fn read_part(
        &mut self,
        part: &Entry<'_>,
        walk: &mut Walk<'_>,
        archive: Option<&Archive<'_>>,
    ) -> Result<()> {
        let mut waiting = Waiting::default();
        let walked = self.walk_part(part, walk, &mut waiting, archive).await;
        self.release(&mut waiting, archive).await.and(walked)
    }

    async fn walk_part<'e, 't: 'e>(
        &mut self,
        part: &Entry<'e>,
        walk: &mut Walk<'t>,
        waiting: &mut Waiting<'e>,
        archive: Option<&Archive<'_>>,
    ) -> Result<()> {
        let Walk { shard, last, detours, ordinal: first, .. } = *walk;
        let (commit, number) = (last.commit, self.outlet.standings[shard].number);
        let unreadable = |error| unreadable_entry(commit.ts, Some(number), &error);
        let mut operations = part.operations_committed_by(&last).map_err(unreadable)?;
        while let Some(own) = operations.next().map_err(unreadable)? {
            let mut turn = Vec::new();
            for pulled in detours.pulled.get(&walk.ordinal).into_iter().flatten() {
                turn.push((
                    Operation::read(pulled.operation.view()).map_err(unreadable)?,
                    (pulled.shard, pulled.origin),
                ));
            }
            let origin = Origin { entry: part.commit.ts, index: walk.ordinal - first };
            let own = (!detours.taken.contains(&walk.ordinal)).then_some((own, (shard, origin)));
            for (operation, origin) in turn.into_iter().chain(own) {
                let id = EventId::of_change(commit.ts, number, walk.index);
                self.read_operation(shard, id, commit, &operation, origin, waiting, archive).await?;
                walk.index += 1;
            }
            walk.ordinal += 1;
        }
        Ok(())
    }
}
