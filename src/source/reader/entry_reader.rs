//! Reads a window of entries, batch by batch.
//!
//! Decoding never waits. A batch ends wherever the next operation needs a server, as the commit of a transaction does
//! for its earlier entries. The reader fetches that in a step of its own, and decodes the next batch from the result.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;

use super::client_ops::ClientOperations;
use super::dumped::DumpedDocuments;
use super::gather::{Gatherer, SilentWrites, Stop};
use super::lookup::{CatalogLookup, EntryLookup, parse_entry};
use super::prepared::PreparedTransactions;
use super::transaction::Transaction;
use crate::config::Settings;
use crate::event::{EventBatch, ShardIndex, Timestamp};
use crate::failure::{Failure, Result};
use crate::oplog::Entry;
use crate::raw::Document;
use crate::source::item::{ChangeBatch, Gap, Item, OpenTransactions};
use crate::source::lost::OplogError;
use crate::state::{RemovedPart, ResumePoint};

/// All the entries that matter in a span of time, in stream order.
pub struct Window {
    pub entries: Arc<[Bytes]>,
    /// The shard of each entry.
    pub shards: Vec<ShardIndex>,
    /// No shard has another entry up to this time.
    pub through: Timestamp,
    /// Shards that are known to have nothing more of interest up to a later entry, with the time of that entry.
    pub scanned: Vec<(ShardIndex, Timestamp)>,
}

pub struct EntryReader {
    gatherer: Gatherer,
    /// Only on a cluster.
    prepared: Option<PreparedTransactions>,
    client_ops: ClientOperations,
    window: Option<Window>,
    /// The entry of the window that is being read.
    place: usize,
    next_step: Step,
    ready: VecDeque<Item>,
    dumped: Option<DumpedDocuments>,
    /// Where the last batch ended.
    start: Arc<ResumePoint>,
    watermark: Timestamp,
}

enum Step {
    /// The window is finished.
    None,
    Entries,
    ClientOperations,
    BeginTransaction,
    Transaction(Box<Transaction>),
    /// It is reported after the batch of all that came before it.
    Fail(Failure),
}

impl EntryReader {
    pub fn new(
        settings: Arc<Settings>,
        start: ResumePoint,
        silent_writes: SilentWrites,
        prepared: Option<PreparedTransactions>,
    ) -> Self {
        Self {
            gatherer: Gatherer::new(Arc::clone(&settings), start.shards.clone(), silent_writes),
            prepared,
            client_ops: ClientOperations::new(settings),
            window: None,
            place: 0,
            next_step: Step::None,
            ready: VecDeque::new(),
            dumped: None,
            watermark: start.reached(),
            start: Arc::new(start),
        }
    }

    /// Where the last batch ended.
    pub fn resume_point(&self) -> &ResumePoint {
        &self.start
    }

    pub fn open_transactions(&self) -> OpenTransactions {
        self.prepared.as_ref().map(PreparedTransactions::summary).unwrap_or_default()
    }

    pub async fn unsettled_documents(&mut self, lookup: &impl EntryLookup) -> Result<HashSet<u64>> {
        let Some(prepared) = &mut self.prepared else { return Ok(HashSet::new()) };
        match prepared.unsettled_documents(lookup).await {
            Ok(documents) => Ok(documents),
            // The transaction's commit will meet the same loss, and report it as a gap.
            Err(OplogError::Lost(_)) => Ok(HashSet::new()),
            Err(OplogError::Failed(failure)) => Err(failure),
        }
    }

    /// See [`PreparedTransactions::parts_on`].
    pub async fn open_parts_on(
        &mut self,
        shard: ShardIndex,
        lookup: &impl EntryLookup,
    ) -> Result<Vec<RemovedPart>> {
        let Some(prepared) = &mut self.prepared else { return Ok(Vec::new()) };
        match prepared.parts_on(shard, lookup).await {
            Ok(parts) => Ok(parts),
            // Such a transaction has been reported as a gap, or will be at its commit.
            Err(OplogError::Lost(_)) => Ok(Vec::new()),
            Err(OplogError::Failed(failure)) => Err(failure),
        }
    }

    /// The failure that the next read would give, if there is one, and the time of the entry that causes it.
    pub fn take_failure(&mut self) -> Option<(Timestamp, Failure)> {
        let Step::Fail(failure) = &self.next_step else { return None };
        let taken = (self.time_of_next_entry().filter(|_| self.ready.is_empty())?, failure.clone());
        self.next_step = Step::None;
        Some(taken)
    }

    /// The last window must have been read to its end.
    pub fn begin(&mut self, window: Window) {
        self.gatherer.begin_window(window.entries.iter().map(Bytes::len).sum());
        (self.window, self.place, self.next_step) = (Some(window), 0, Step::Entries);
    }

    /// See [`Source::read`](crate::source::Source::read). Without a `server` to ask, the operations of a client's
    /// `applyOps` are published as they were logged.
    pub async fn read(
        &mut self,
        until: Option<Timestamp>,
        lookup: &impl EntryLookup,
        server: Option<&dyn CatalogLookup>,
    ) -> Result<Option<Item>> {
        loop {
            if let Some(item) = self.ready.pop_front() {
                return Ok(Some(item));
            }
            if let Some(batch) = self.dumped.as_mut().map(DumpedDocuments::next_batch).transpose()?.flatten()
            {
                return Ok(Some(Item::Documents(batch)));
            }
            self.dumped = None;
            match (std::mem::replace(&mut self.next_step, Step::None), server) {
                (Step::None, _) => {
                    // It holds the server's replies, whose memory the next window needs.
                    self.window = None;
                    return Ok(None);
                }
                (Step::ClientOperations, Some(server)) => self.read_client_operations(server).await?,
                (Step::Entries | Step::ClientOperations, _) => self.read_entries(until, server.is_some()),
                (Step::BeginTransaction, _) => {
                    let (shard, commit) = self.current_entry();
                    match Transaction::begin(shard, commit, self.prepared.as_mut(), lookup).await {
                        Ok(transaction) => self.next_step = Step::Transaction(Box::new(transaction)),
                        Err(error) => self.skip_transaction(error)?,
                    }
                }
                (Step::Transaction(mut transaction), _) => match transaction.buffers(lookup).await {
                    Ok(buffers) => self.read_transaction(transaction, buffers),
                    Err(error) => self.skip_transaction(error)?,
                },
                (Step::Fail(failure), _) => return Err(failure),
            }
        }
    }

    fn read_entries(&mut self, until: Option<Timestamp>, has_server: bool) {
        let Some(window) = self.window.take() else { return };
        let (events, outcome) = EventBatch::decode(Arc::clone(&window.entries), |entries, events| {
            events.reserve((entries.len() - self.place).min(self.gatherer.max_events()));
            for (raw, &shard) in entries.iter().zip(&window.shards).skip(self.place) {
                let stop =
                    self.gatherer.gather_entry(shard, raw, until, has_server, &mut self.prepared, events)?;
                if stop.is_some() {
                    return Ok(stop);
                }
                self.place += 1;
            }
            Ok(None)
        });
        let (watermark, next_step) = match outcome {
            Ok(None) => {
                window.scanned.iter().for_each(|&(shard, ts)| self.gatherer.position(shard).pass(ts));
                (Some(window.through), Step::None)
            }
            Ok(Some(Stop::Until(until))) => (Some(until), Step::None),
            Ok(Some(Stop::EndOfBatch)) => (None, Step::Entries),
            Ok(Some(Stop::ClientOperation)) => (None, Step::ClientOperations),
            Ok(Some(Stop::Transaction)) => (None, Step::BeginTransaction),
            Err(failure) => (None, Step::Fail(failure)),
        };
        self.window = Some(window);
        self.end_batch(events, watermark, next_step);
    }

    async fn read_client_operations(&mut self, server: &dyn CatalogLookup) -> Result<()> {
        let (shard, entry) = self.current_entry();
        if self.gatherer.take_has_seen_command() {
            self.client_ops.forget_names();
        }
        let first = self.gatherer.next_id(shard);
        let rewritten = self.client_ops.rewrite(shard, &entry, first, server).await?;
        let (events, outcome) = EventBatch::decode(rewritten.buffers(entry), |buffers, events| {
            rewritten.gather(buffers, &mut self.gatherer, events)
        });
        self.end_batch(events, None, outcome.map_or_else(Step::Fail, |()| Step::Entries));
        Ok(())
    }

    fn read_transaction(&mut self, mut transaction: Box<Transaction>, buffers: Arc<[Bytes]>) {
        let (events, outcome) = EventBatch::decode(buffers, |buffers, events| {
            transaction.gather(buffers, &mut self.gatherer, events)
        });
        let next_step = match outcome {
            Ok(()) if transaction.is_finished() => {
                self.pass_commit();
                Step::Entries
            }
            Ok(()) => Step::Transaction(transaction),
            Err(failure) => Step::Fail(failure),
        };
        self.end_batch(events, None, next_step);
    }

    /// The commit is passed in memory only. No batch carries that position unless the pipeline accepts the gap.
    fn skip_transaction(&mut self, error: OplogError) -> Result<()> {
        let lost = match error {
            OplogError::Lost(lost) => lost,
            OplogError::Failed(failure) => return Err(failure),
        };
        let skipped = format!("the transaction that committed at {}", self.pass_commit());
        self.ready.push_back(Item::Gap(Gap { failure: lost.into(), skipped, resume_at: None }));
        self.next_step = Step::Entries;
        Ok(())
    }

    /// Moves past the entry that commits a transaction, and returns its time.
    fn pass_commit(&mut self) -> Timestamp {
        let (shard, raw) = self.current_entry();
        let commit = parse_entry(&raw).expect("the entry was parsed before its transaction was read");
        self.gatherer.pass_entry(shard, &commit, &raw, &mut self.prepared);
        self.place += 1;
        commit.commit.ts
    }

    fn current_entry(&self) -> (ShardIndex, Bytes) {
        let window = self.window.as_ref().expect("a step is taken only within a window");
        (window.shards[self.place], window.entries[self.place].clone())
    }

    fn time_of_next_entry(&self) -> Option<Timestamp> {
        Entry::ts_of(Document::new(self.window.as_ref()?.entries.get(self.place)?).ok()?).ok()
    }

    fn end_batch(&mut self, events: EventBatch, watermark: Option<Timestamp>, next_step: Step) {
        let catalog_change = self.gatherer.take_catalog_change();
        let is_last = watermark.is_some() || matches!(next_step, Step::Fail(_));
        self.next_step = next_step;
        match self.gatherer.take_dumped() {
            Some(Ok(documents)) => self.dumped = Some(documents),
            // It goes before the rename, which would leave consumers with an empty collection.
            Some(Err(gap)) => self.ready.push_back(Item::Gap(*gap)),
            None => {}
        }
        if events.events().is_empty() && catalog_change.is_none() && !is_last {
            return;
        }
        if let Some(time) = watermark {
            self.watermark = self.watermark.max(time);
            self.gatherer.pass_time(time);
        } else if let Some(next) = self.time_of_next_entry().filter(|_| self.prepared.is_some()) {
            // A change stream that takes over has one position for all shards, and starts at the earliest of theirs.
            self.gatherer.pass_time(next.previous());
        }
        let prepared_since = self.prepared.as_ref().map(|it| it.summary().oldest.unwrap_or(self.watermark));
        let end = Arc::new(ResumePoint::new(self.gatherer.positions().to_vec(), prepared_since));
        let start = std::mem::replace(&mut self.start, Arc::clone(&end));
        let watermark = watermark.map(|_| self.watermark);
        self.ready.push_back(Item::Changes(ChangeBatch { events, catalog_change, start, end, watermark }));
    }
}
