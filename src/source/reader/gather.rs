//! Decodes operations into the events of a batch, and keeps the position reached in each shard. It does not wait.
//!
//! A batch can end within an entry. The next batch then walks that entry again, and skips the operations that have
//! been visited, so that no borrowed iterator has to outlive a batch.

use std::ops::{ControlFlow, RangeInclusive};
use std::sync::Arc;

use super::dumped::DumpedDocuments;
use super::lookup::parse_entry;
use super::prepared::PreparedTransactions;
use super::temporary::{Arrival, TemporaryCollections};
use crate::config::Settings;
use crate::event::{
    CatalogChange, Change, Commit, Event, EventId, Namespace, OperationId, Position, PreImageId, ShardIndex,
    SourceEvent, Timestamp,
};
use crate::failure::Result;
use crate::format::key::RecordKey;
use crate::oplog::{Entry, EntryRole, Operation, not_understood, unreadable_entry, unreadable_next};
use crate::raw::Document;
use crate::source::item::Gap;
use crate::state::ShardPosition;

/// The paths of an update can outgrow its entry.
const MAX_PATH_BYTES: usize = 8 << 20;
/// A large window has larger batches, since each batch walks a large entry anew, and waits for a distant server's lookups.
const EVENTS_A_BATCH: RangeInclusive<usize> = 8192..=65_536;

/// How documents that arrive without events, as through `$out` or a rename, reach the consumers.
pub enum SilentWrites {
    /// Each is reported as a [`CatalogChange`], and a snapshot reads them from the server.
    Snapshot {
        /// See [`CatalogChange::DropOrMove`].
        drop_may_be_move: bool,
        /// Every shard renames its part of a collection, but only one gives the event. A source that reads one shard
        /// of several must therefore report the rename that has no event too.
        reads_one_shard: bool,
    },
    /// There is no server, so they are taken from the entries that wrote them.
    FromEntries(TemporaryCollections),
}

/// Why a batch ends before its window does.
pub enum Stop {
    EndOfBatch,
    /// The next entry is later than this time, at which the stream is to end.
    Until(Timestamp),
    /// The next operation is a client's own, and the server must be asked what it did.
    ClientOperation,
    /// The next entry commits earlier ones, which must be fetched.
    Transaction,
}

/// One operation, at its place in the stream.
pub struct PlacedOperation<'a, 'o> {
    /// The shard whose commit publishes it.
    pub shard: ShardIndex,
    pub commit: Commit<'a>,
    /// Its place in that commit.
    pub index: u32,
    pub operation: &'o Operation<'a>,
    /// The shard that logged it, and where.
    pub logged: (ShardIndex, OperationId),
}

pub struct Gatherer {
    settings: Arc<Settings>,
    /// Invariant: every event before these positions is in this batch or in an earlier one.
    shards: Vec<ShardPosition>,
    /// The index of the first operation in the current commit that has not been visited.
    unvisited: u32,
    /// For each batch of this window. One entry can hold a hundred thousand events.
    max_events: usize,
    /// Of the events in this batch.
    path_bytes: usize,
    silent_writes: SilentWrites,
    /// The target of the last [`CatalogChange::Clone`] in this window, since the last command.
    clone_target: Option<Vec<u8>>,
    has_seen_command: bool,
    catalog_change: Option<CatalogChange>,
    dumped: Option<Result<DumpedDocuments, Box<Gap>>>,
}

impl Gatherer {
    pub fn new(settings: Arc<Settings>, shards: Vec<ShardPosition>, silent_writes: SilentWrites) -> Self {
        Self {
            settings,
            shards,
            unvisited: 0,
            max_events: *EVENTS_A_BATCH.start(),
            path_bytes: 0,
            silent_writes,
            clone_target: None,
            has_seen_command: false,
            catalog_change: None,
            dumped: None,
        }
    }

    pub fn begin_window(&mut self, bytes: usize) {
        // A snapshot can begin between two windows, and would then miss the rest of a clone that was reported before.
        self.clone_target = None;
        // The events then take no more memory than their entries do.
        self.max_events =
            (bytes / size_of::<SourceEvent<'_>>()).clamp(*EVENTS_A_BATCH.start(), *EVENTS_A_BATCH.end());
    }

    pub fn max_events(&self) -> usize {
        self.max_events
    }

    pub fn positions(&self) -> &[ShardPosition] {
        &self.shards
    }

    #[inline]
    pub fn position(&mut self, shard: ShardIndex) -> &mut Position {
        &mut self.shards[shard].position
    }

    /// The id of the operation that the shard's position stands before.
    pub fn next_id(&self, shard: ShardIndex) -> EventId {
        self.id(shard, self.shards[shard].position.ts(), self.unvisited)
    }

    #[inline]
    pub fn id(&self, shard: ShardIndex, commit: Timestamp, index: u32) -> EventId {
        EventId::of_change(commit, self.shards[shard].shard_id, index)
    }

    /// For a time up to which no shard has anything more.
    pub fn pass_time(&mut self, time: Timestamp) {
        let behind = self.shards.iter_mut().filter(|shard| shard.position.reached() < time);
        behind.for_each(|shard| shard.position = Position::Time { ts: time.next() });
    }

    pub fn take_catalog_change(&mut self) -> Option<CatalogChange> {
        self.catalog_change.take()
    }

    pub fn take_dumped(&mut self) -> Option<Result<DumpedDocuments, Box<Gap>>> {
        self.dumped.take()
    }

    pub fn take_has_seen_command(&mut self) -> bool {
        std::mem::take(&mut self.has_seen_command)
    }

    /// Returns `None` once the entry has been passed.
    #[inline]
    pub fn gather_entry<'a>(
        &mut self,
        shard: ShardIndex,
        raw: &'a [u8],
        until: Option<Timestamp>,
        has_server: bool,
        prepared: &mut Option<PreparedTransactions>,
        events: &mut Vec<SourceEvent<'a>>,
    ) -> Result<Option<Stop>> {
        let (position, parsed) = (*self.position(shard), parse_entry(raw));
        let ts = parsed.as_ref().map(|entry| entry.commit.ts).or_else(|_| Entry::ts_of(Document::new(raw)?));
        let ts = ts.map_err(|error| unreadable_next(position, &error))?;
        if position.has_passed(ts) {
            parsed.iter().try_for_each(|entry| self.note_passed(entry))?;
            return Ok(None);
        }
        if let Some(until) = until.filter(|&until| ts > until) {
            *self.position(shard) = Position::Within { ts, index: position.first_pending(ts).unwrap_or(0) };
            return Ok(Some(Stop::Until(until)));
        }
        let number = self.shards[shard].shard_id;
        let unreadable = |error| unreadable_entry(ts, Some(number), &error);
        let entry = parsed.map_err(unreadable)?;
        match entry.role {
            EntryRole::SelfContained => {
                let (mut operations, mut index) = (entry.operations(), 0);
                while let Some(operation) = operations.next().map_err(unreadable)? {
                    if has_server
                        && operation.client_target().is_some()
                        && self.stand_before(shard, ts, index)
                    {
                        return Ok(Some(Stop::ClientOperation));
                    }
                    let (commit, logged) = (entry.commit, (shard, OperationId { entry: ts, index }));
                    let placed = PlacedOperation { shard, commit, index, operation: &operation, logged };
                    if self.gather(placed, events)?.is_break() {
                        return Ok(Some(Stop::EndOfBatch));
                    }
                    index += 1;
                }
            }
            EntryRole::Part => {}
            EntryRole::Last { .. } => return Ok(Some(Stop::Transaction)),
        }
        self.pass_entry(shard, &entry, raw, prepared);
        Ok(None)
    }

    #[inline]
    pub fn pass_entry(
        &mut self,
        shard: ShardIndex,
        entry: &Entry<'_>,
        raw: &[u8],
        prepared: &mut Option<PreparedTransactions>,
    ) {
        if let Some(prepared) = prepared.as_mut().filter(|_| entry.commit.transaction.is_some()) {
            prepared.note(shard, entry, Some(raw));
        }
        (*self.position(shard), self.unvisited) = (Position::After { ts: entry.commit.ts }, 0);
    }

    /// For an operation that is known to give no event.
    pub fn pass_operation(&mut self, shard: ShardIndex, id: EventId) {
        (*self.position(shard), self.unvisited) = (id.after().position, id.index + 1);
    }

    /// Adds the operation's event, if it has one. A break ends the batch, either before the operation or after it.
    #[inline]
    pub fn gather<'a>(
        &mut self,
        placed: PlacedOperation<'a, '_>,
        events: &mut Vec<SourceEvent<'a>>,
    ) -> Result<ControlFlow<()>> {
        let PlacedOperation { shard, commit, index, mut operation, logged } = placed;
        if index < self.unvisited {
            return Ok(ControlFlow::Continue(()));
        }
        let (id, is_pending) = (self.id(shard, commit.ts, index), self.stand_before(shard, commit.ts, index));
        let clone_target = self.unreported_clone(shard, operation);
        if events.is_empty() {
            self.path_bytes = 0;
        } else if operation.is_command()
            || clone_target.is_some()
            || events.len() >= self.max_events
            || self.path_bytes >= MAX_PATH_BYTES
        {
            return Ok(ControlFlow::Break(()));
        }
        self.unvisited = index + 1;
        let arrival = self.note_temporary(operation)?;
        if !is_pending {
            return Ok(ControlFlow::Continue(()));
        }
        let cloned;
        match arrival {
            Some(Arrival::Cloned) => {
                cloned = operation.unmarked();
                operation = &cloned;
            }
            Some(Arrival::Renamed { to, contents }) if self.settings.publishes_inserts(to) => {
                self.dumped = Some(DumpedDocuments::new(id, to, contents, self.settings.snapshot.markers));
            }
            _ => {}
        }

        let decoder = &self.settings.decoder;
        let decoded = decoder.decode(operation).map_err(|error| {
            self.dumped = None;
            not_understood(id, decoder.subject(operation), &error)
        })?;
        let event = decoded.map(|(namespace, change)| Event { id, commit, namespace, change });
        if operation.is_command() {
            (self.has_seen_command, self.clone_target) = (true, None);
            self.catalog_change = self.catalog_change_of(operation, event.as_ref(), commit.ts);
        } else if let Some(target) = clone_target {
            target.write_full_name(self.clone_target.insert(Vec::new()));
            self.catalog_change = Some(CatalogChange::Clone { name: target.full_name() });
        } else if self.settings.key == RecordKey::DocumentKey
            && matches!(self.silent_writes, SilentWrites::Snapshot { .. })
            && let Some(namespace) = operation.new_shard_key(&decoder.filter)
        {
            self.catalog_change = Some(CatalogChange::ShardKey { name: namespace.full_name() });
        }
        if let Some(event) = event {
            if let Change::Update { description, .. } = &event.change {
                self.path_bytes += description.path_bytes();
            }
            let (collection, (shard, operation)) = (operation.collection, logged);
            let pre_image = PreImageId { shard, collection, operation, ..PreImageId::default() };
            events.push(SourceEvent { event, pre_image });
        }
        *self.position(shard) = id.after().position;
        let ends_batch = self.catalog_change.is_some() || self.dumped.is_some();
        Ok(if ends_batch { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    }

    /// Moves the position to just before an operation. Returns false, and does not move it, if the position is already
    /// beyond the operation, because this run or an earlier one has published it.
    #[inline]
    fn stand_before(&mut self, shard: ShardIndex, commit: Timestamp, index: u32) -> bool {
        let is_pending = self.position(shard).first_pending(commit).is_some_and(|first| first <= index);
        if is_pending {
            (*self.position(shard), self.unvisited) = (Position::Within { ts: commit, index }, index);
        }
        is_pending
    }

    #[cold]
    fn catalog_change_of(
        &self,
        command: &Operation<'_>,
        event: Option<&Event<'_>>,
        at: Timestamp,
    ) -> Option<CatalogChange> {
        let SilentWrites::Snapshot { drop_may_be_move, reads_one_shard } = self.silent_writes else {
            return None;
        };
        let rename = |[from, to]: [Namespace<'_>; 2]| CatalogChange::Rename {
            from: from.full_name(),
            to: to.full_name(),
            at,
        };
        match event {
            Some(event) => CatalogChange::of(event, drop_may_be_move),
            None => command.silent_rename().filter(|_| reads_one_shard).map(rename),
        }
    }

    /// `cloneCollectionAsCapped` fills its target with inserts that are marked as a migration. A cluster does not have
    /// that command, and there the mark means that documents are only moving between shards.
    #[inline]
    fn unreported_clone<'a>(&self, shard: ShardIndex, operation: &Operation<'a>) -> Option<Namespace<'a>> {
        operation.silent_insert().filter(|&target| {
            matches!(self.silent_writes, SilentWrites::Snapshot { .. })
                && self.shards[shard].shard.is_none()
                && self.clone_target.as_deref().map(Namespace::parse) != Some(target)
                && self.settings.decoder.filter.watches(target)
        })
    }

    #[inline]
    fn note_temporary<'a>(&mut self, operation: &Operation<'a>) -> Result<Option<Arrival<'a>>> {
        match &mut self.silent_writes {
            SilentWrites::FromEntries(temporary) => temporary.note(operation, &self.settings.decoder.filter),
            SilentWrites::Snapshot { .. } => Ok(None),
        }
    }

    /// A command such as `$out` can have begun before `--from`. Nothing that is unreadable there may stop a replay.
    fn note_passed(&mut self, entry: &Entry<'_>) -> Result<()> {
        let mut operations = entry.operations();
        while matches!(self.silent_writes, SilentWrites::FromEntries(_))
            && let Ok(Some(operation)) = operations.next()
        {
            self.note_temporary(&operation)?;
        }
        Ok(())
    }
}
