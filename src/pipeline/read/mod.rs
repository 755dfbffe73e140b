//! Walks the oplog, commit by commit, and queues what it finds with the position reached.

mod client_ops;
mod division;
mod dumped;
mod links;
mod prepared;
mod snapshots;
mod transaction;

use std::ops::ControlFlow;

use tracing::warn;

use self::client_ops::ClientOps;
use self::prepared::Prepared;
use super::encode::Publication;
use super::images::{Held, ImageReader};
use super::membership::GapPolicy;
use super::outlet::Outlet;
use super::stop::{Stopped, not_understood, unreadable_entry, unreadable_next};
use crate::admin::Progress;
use crate::code::Code;
use crate::config::Settings;
use crate::dump::{Arrival, TemporaryCollections};
use crate::event::{Change, Commit, Event, EventId, Position, Timestamp};
use crate::failure::{Failure, Result};
use crate::oplog::{DecodeError, Entry, Operation, Role};
use crate::raw::Document;
use crate::source::{Archive, Chain, Origin, TailError};

/// One entry can hold a hundred thousand events, and the paths of an update can outgrow its entry.
const MAX_HELD_EVENTS: usize = 8192;
const MAX_HELD_PATH_BYTES: usize = 8 << 20;

/// What the reader can ask for besides the entries that it is given.
pub struct Sources<'a, C> {
    /// One for each shard.
    pub chains: &'a [C],
    /// `None` in a replay, whose settings ask for no image.
    pub archive: Option<&'a Archive<'a>>,
}

/// Events that are gathered, to get their images and be encoded together. They borrow from the entries being read.
#[derive(Default)]
struct Waiting<'e> {
    events: Vec<Held<'e>>,
    path_bytes: usize,
}

impl<'e> Waiting<'e> {
    #[inline]
    fn add(&mut self, held: Held<'e>) {
        if let Change::Update { description, .. } = &held.event.change {
            self.path_bytes += description.path_bytes();
        }
        self.events.push(held);
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.events.len() >= MAX_HELD_EVENTS || self.path_bytes >= MAX_HELD_PATH_BYTES
    }
}

pub struct Reader<'a> {
    settings: &'a Settings,
    progress: &'a Progress,
    until: Option<Timestamp>,
    images: ImageReader<'a>,
    /// All before its standings is in it, or waiting.
    outlet: Outlet<'a>,
    /// Between two reads, all up to this time is in the outlet.
    reached: Timestamp,
    /// No shard had published beyond this time at the start.
    began_through: Timestamp,
    /// Only on a cluster.
    prepared: Option<Prepared>,
    client_ops: ClientOps,
    /// Only in a replay.
    pub temporary: Option<TemporaryCollections>,
    /// A `drop` may only mean that the collection has moved to another shard.
    pub doubts_drops: bool,
}

impl<'a> Reader<'a> {
    pub fn new(
        settings: &'a Settings,
        progress: &'a Progress,
        outlet: Outlet<'a>,
        until: Option<Timestamp>,
    ) -> Self {
        Self {
            settings,
            progress,
            until,
            images: ImageReader::new(settings, progress),
            reached: outlet.standings.iter().map(|it| it.position.reached()).min().unwrap_or_default(),
            began_through: outlet.standings.iter().map(|it| it.position.touched()).max().unwrap_or_default(),
            outlet,
            prepared: None,
            client_ops: ClientOps::default(),
            temporary: None,
            doubts_drops: false,
        }
    }

    pub fn reached(&self) -> Timestamp {
        self.reached
    }

    pub fn outlet(&mut self) -> &mut Outlet<'a> {
        &mut self.outlet
    }

    pub fn is_done(&self) -> bool {
        self.until().is_some_and(|until| until <= self.reached)
    }

    /// An unfinished snapshot puts it off.
    #[inline]
    fn until(&self) -> Option<Timestamp> {
        self.until.filter(|_| !self.outlet.snapshots.is_busy())
    }

    /// `entries`, each with its shard, are all that matter up to `through`; and on some shards, up to the entries in
    /// `scanned`. What comes before a failure is queued all the same.
    pub async fn read<'e>(
        &mut self,
        entries: impl Iterator<Item = (usize, Result<Document<'e>, DecodeError>)>,
        through: Timestamp,
        scanned: impl IntoIterator<Item = (usize, Timestamp)>,
        sources: &Sources<'_, impl Chain>,
    ) -> Result<()> {
        // As of before these entries, since a failure can take the checkpoint back to any of them.
        self.outlet.prepared_since = self.prepared.as_ref().map(|it| it.oldest().unwrap_or(self.reached));
        let mut waiting = Waiting::default();
        let walked = self.walk(entries, &mut waiting, sources).await;
        if walked == Ok(ControlFlow::Continue(())) {
            scanned.into_iter().for_each(|(shard, ts)| self.position(shard).pass(ts));
            self.reach(through);
        }
        let released = self.release(&mut waiting, sources.archive).await;
        self.outlet.flush().await;
        released.and(walked.map(drop))
    }

    /// No shard has anything more up to `time`.
    fn reach(&mut self, time: Timestamp) {
        self.reached = self.reached.max(time);
        let behind = self.outlet.standings.iter_mut().filter(|standing| standing.position.reached() < time);
        behind.for_each(|standing| standing.position = Position::Time { ts: time.next() });
    }

    #[inline]
    fn position(&mut self, shard: usize) -> &mut Position {
        &mut self.outlet.standings[shard].position
    }

    /// False for what an earlier run has published.
    #[inline]
    fn is_pending(&mut self, shard: usize, id: EventId) -> bool {
        self.position(shard).first_pending(id.ts).is_some_and(|first| first <= id.index)
    }

    async fn walk<'e>(
        &mut self,
        entries: impl Iterator<Item = (usize, Result<Document<'e>, DecodeError>)>,
        waiting: &mut Waiting<'e>,
        sources: &Sources<'_, impl Chain>,
    ) -> Result<ControlFlow<()>> {
        for (shard, raw) in entries {
            let raw = raw.map_err(|error| unreadable_next(*self.position(shard), &error))?;
            if self.read_entry(shard, raw, waiting, sources).await?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    #[inline]
    async fn read_entry<'e>(
        &mut self,
        shard: usize,
        raw: Document<'e>,
        waiting: &mut Waiting<'e>,
        sources: &Sources<'_, impl Chain>,
    ) -> Result<ControlFlow<()>> {
        let parsed = Entry::parse(raw);
        let ts = parsed.as_ref().map(|entry| entry.commit.ts).or_else(|_| Entry::ts_of(raw));
        let ts = ts.map_err(|error| unreadable_next(*self.position(shard), &error))?;
        if self.position(shard).has_passed(ts) {
            parsed.iter().try_for_each(|entry| self.note_passed(entry))?;
            return Ok(ControlFlow::Continue(()));
        }
        if let Some(until) = self.until().filter(|&until| ts > until) {
            let position = self.position(shard);
            *position = Position::Within { ts, index: position.first_pending(ts).unwrap_or(0) };
            self.reach(until);
            return Ok(ControlFlow::Break(()));
        }
        let entry = parsed.map_err(|error| self.unreadable(shard, ts, &error))?;
        match entry.role {
            Role::Whole => {
                let (mut operations, mut index) = (entry.operations(), 0);
                while let Some(operation) =
                    operations.next().map_err(|error| self.unreadable(shard, ts, &error))?
                {
                    let id = EventId::of_change(ts, self.outlet.standings[shard].number, index);
                    let origin = (shard, Origin { entry: ts, index });
                    let (commit, archive) = (entry.commit, sources.archive);
                    // A replay has no server to ask, so there a client's operations are taken at their word.
                    if let Some((uuid, archive)) = operation.client_target().zip(archive) {
                        Box::pin(self.release(waiting, Some(archive))).await?;
                        Box::pin(self.read_client_operation(id, commit, (&operation, uuid), origin, archive))
                            .await?;
                    } else {
                        self.read_operation(shard, id, commit, &operation, origin, waiting, archive).await?;
                    }
                    index += 1;
                }
            }
            Role::Part => {}
            Role::Last { previous, earlier_operations } => {
                self.release(waiting, sources.archive).await?;
                match Box::pin(self.read_transaction(shard, &entry, previous, earlier_operations, sources))
                    .await
                {
                    Ok(()) => {}
                    Err(TailError::Lost(lost)) => {
                        GapPolicy { settings: self.settings, progress: self.progress }.accept(
                            lost.into(),
                            &format!("the transaction that committed at {ts}"),
                            &mut self.outlet.snapshots,
                        )?
                    }
                    Err(TailError::Failed(failure)) => return Err(failure),
                }
            }
        }
        if let Some(prepared) = self.prepared.as_mut().filter(|_| entry.commit.transaction.is_some()) {
            prepared.note(shard, &entry, Some(raw));
        }
        *self.position(shard) = Position::After { ts };
        Ok(ControlFlow::Continue(()))
    }

    /// `origin` begins with the shard that logged it, which need not be the one whose commit publishes it.
    #[inline]
    #[expect(clippy::too_many_arguments, reason = "all but two vary with each operation")]
    async fn read_operation<'e>(
        &mut self,
        shard: usize,
        id: EventId,
        commit: Commit<'e>,
        operation: &Operation<'e>,
        origin: (usize, Origin),
        waiting: &mut Waiting<'e>,
        archive: Option<&Archive<'_>>,
    ) -> Result<()> {
        let arrival = self.note_dumped(operation)?;
        if !self.is_pending(shard, id) {
            return Ok(());
        }
        *self.position(shard) = id.before().position;
        let (mut operation, mut copies) = (operation, None);
        let cloned;
        match arrival {
            Some(Arrival::Cloned) => {
                cloned = operation.unmarked();
                operation = &cloned;
            }
            Some(Arrival::Renamed { to, contents }) if self.outlet.publishes_inserts(to) => match contents {
                Some(contents) => copies = Some((to, contents)),
                None => self.accept_unknown_contents(id, to)?,
            },
            _ => {}
        }
        if operation.is_command() {
            self.client_ops.forget_names();
        }
        let decoded = self.settings.decoder.decode(operation);
        if let Some((namespace, change)) =
            decoded.map_err(|error| not_understood(id, self.settings.decoder.subject(operation), &error))?
        {
            let event = Event { id, commit, namespace, change };
            if matches!(event.change, Change::Drop | Change::Rename { .. }) {
                Box::pin(self.queue_all(waiting, archive)).await?;
                self.redirect_snapshots(&event)?;
            } else if self.outlet.snapshots.note_change(namespace, &event.change) {
                warn!(
                    code = %Code::SnapshotRestarted,
                    ns = namespace.full_name(),
                    "too many shard keys in {namespace} have changed under its copy, which starts again"
                );
            }
            if let Some(route) = self.outlet.route(&event) {
                waiting.add(Held { event, route, collection: operation.collection, origin });
            }
        } else if self.outlet.unit.is_some()
            && let Some(ends) = operation.silent_rename()
        {
            // Every shard renames its part of a collection, but only one of them gives the event.
            Box::pin(self.queue_all(waiting, archive)).await?;
            self.note_rename(ends, id.ts)?;
        } else if archive.is_some()
            && let Some(clone) = self.clone_to_copy(shard, operation)
        {
            Box::pin(self.queue_all(waiting, archive)).await?;
            self.outlet.snapshots.add(clone);
        }
        *self.position(shard) = id.after().position;
        if let Some((target, contents)) = copies {
            Box::pin(self.queue_all(waiting, archive)).await?;
            Box::pin(self.publish_contents(id, target, contents)).await?;
        } else if waiting.is_full() {
            Box::pin(self.release(waiting, archive)).await?;
        }
        Ok(())
    }

    #[cold]
    fn unreadable(&self, shard: usize, ts: Timestamp, error: &DecodeError) -> Failure {
        unreadable_entry(ts, Some(self.outlet.standings[shard].number), error)
    }

    /// Publishes the events that wait. After a failure, the standings are back at the first that was not.
    async fn release(&mut self, waiting: &mut Waiting<'_>, archive: Option<&Archive<'_>>) -> Result<()> {
        self.publish(&std::mem::take(waiting).events, archive).await.map_err(|(id, failure)| {
            self.outlet.rewind_to(id.before());
            failure
        })
    }

    async fn publish(&mut self, events: &[Held<'_>], archive: Option<&Archive<'_>>) -> Result<(), Stopped> {
        let (ready, others) =
            events.split_at(events.iter().take_while(|it| !self.images.must_wait(it)).count());
        self.outlet
            .publish(ready.iter().map(|held| Publication::new(&held.event, &held.route)).collect())
            .await?;
        let Some(first) = others.first() else { return Ok(()) };
        // The settings are checked rule by rule, and several rules can add up to a need.
        let archive = archive.ok_or_else(|| {
            (
                first.event.id,
                Failure::usage(
                    Code::ReplayUnsupported,
                    "the rules need pre-images, and a replay has none",
                    "remove partition-by",
                ),
            )
        })?;
        Box::pin(self.images.release(others, archive, &mut self.outlet)).await
    }

    /// Before a change to what snapshots owe. A checkpoint's positions can be rewound, but not that.
    async fn queue_all(&mut self, waiting: &mut Waiting<'_>, archive: Option<&Archive<'_>>) -> Result<()> {
        self.release(waiting, archive).await?;
        self.outlet.flush().await;
        Ok(())
    }
}
