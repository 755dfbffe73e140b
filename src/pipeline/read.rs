//! Walks the oplog, commit by commit, and queues what it finds with the position reached.

use std::ops::ControlFlow;

use tracing::{info, warn};

use super::images::{Held, ImageReader};
use super::outlet::Outlet;
use super::stop::{not_understood, unreadable_entry, unreadable_next};
use crate::admin::Progress;
use crate::config::{OnHistoryLost, Settings};
use crate::event::{Change, Commit, Event, EventId, Images, Position, Timestamp};
use crate::failure::{Failure, Result};
use crate::oplog::{DecodeError, Entry, Role};
use crate::raw::Document;
use crate::source::{Chain, LostHistory, Origin, Panel, TailError};

/// One entry can hold a hundred thousand events, and the paths of an update can outgrow its entry.
const MAX_HELD_EVENTS: usize = 8192;
const MAX_HELD_PATH_BYTES: usize = 8 << 20;

/// What the reader can ask for besides the entries that it is given.
pub struct Sources<'a, C> {
    pub chain: &'a C,
    /// `None` in a replay, whose settings ask for no image.
    pub panel: Option<&'a Panel>,
}

/// Events that wait for images, and those behind them. They borrow from the entries being read.
#[derive(Default)]
struct Waiting<'e> {
    events: Vec<Held<'e>>,
    path_bytes: usize,
}

pub struct Reader<'a> {
    settings: &'a Settings,
    progress: &'a Progress,
    until: Option<Timestamp>,
    images: ImageReader<'a>,
    outlet: Outlet<'a>,
    /// All before it is in the outlet, or waiting for images.
    position: Position,
}

impl<'a> Reader<'a> {
    pub fn new(
        settings: &'a Settings,
        progress: &'a Progress,
        outlet: Outlet<'a>,
        position: Position,
        until: Option<Timestamp>,
    ) -> Self {
        Self {
            settings,
            progress,
            until,
            images: ImageReader::new(settings.images, progress),
            outlet,
            position,
        }
    }

    pub fn position(&self) -> Position {
        self.position
    }

    pub fn settings(&self) -> &Settings {
        self.settings
    }

    pub fn outlet(&mut self) -> &mut Outlet<'a> {
        &mut self.outlet
    }

    pub fn is_done(&self) -> bool {
        self.until().is_some_and(|until| self.position.has_passed(until))
    }

    /// An unfinished snapshot puts it off.
    #[inline]
    fn until(&self) -> Option<Timestamp> {
        self.until.filter(|_| !self.outlet.snapshots.is_busy())
    }

    /// `entries` are all that matter up to `through`. What comes before a failure is queued all the same.
    pub async fn read<'e>(
        &mut self,
        entries: impl Iterator<Item = Result<Document<'e>, DecodeError>>,
        through: Timestamp,
        sources: &Sources<'_, impl Chain>,
    ) -> Result<()> {
        let mut waiting = Waiting::default();
        let walked = self.walk(entries, through, &mut waiting, sources).await;
        let released = self.release(&mut waiting, sources.panel).await;
        self.outlet.flush(self.position).await;
        released.and(walked)
    }

    /// Goes on from `resumption`, if the settings allow it.
    pub async fn skip_history(&mut self, lost: LostHistory, resumption: Position) -> Result<()> {
        self.accept_gap(lost, &format!("all changes from {} to {}", lost.needed, resumption.ts()))?;
        self.position = resumption;
        self.outlet.flush(self.position).await;
        Ok(())
    }

    async fn walk<'e>(
        &mut self,
        entries: impl Iterator<Item = Result<Document<'e>, DecodeError>>,
        through: Timestamp,
        waiting: &mut Waiting<'e>,
        sources: &Sources<'_, impl Chain>,
    ) -> Result<()> {
        for raw in entries {
            let raw = raw.map_err(|error| unreadable_next(self.position, &error))?;
            if self.read_entry(raw, waiting, sources).await?.is_break() {
                return Ok(());
            }
        }
        self.position.pass(through);
        Ok(())
    }

    #[inline]
    async fn read_entry<'e>(
        &mut self,
        raw: Document<'e>,
        waiting: &mut Waiting<'e>,
        sources: &Sources<'_, impl Chain>,
    ) -> Result<ControlFlow<()>> {
        let parsed = Entry::parse(raw);
        let ts = parsed.as_ref().map(|entry| entry.commit.ts).or_else(|_| Entry::ts_of(raw));
        let ts = ts.map_err(|error| unreadable_next(self.position, &error))?;
        if self.position.has_passed(ts) {
            return Ok(ControlFlow::Continue(()));
        }
        if self.until().is_some_and(|until| ts > until) {
            self.position = Position::Within { ts, index: 0 };
            return Ok(ControlFlow::Break(()));
        }
        let entry = parsed.map_err(|error| unreadable_entry(ts, &error))?;
        match entry.role {
            Role::Whole => self.read_operations(&entry, entry.commit, &mut 0, waiting, sources.panel).await?,
            Role::Part => {}
            Role::Last { previous } => {
                // The events before it need not wait for its entries.
                self.release(waiting, sources.panel).await?;
                self.outlet.flush(self.position).await;
                match Box::pin(self.read_transaction(&entry, previous, sources)).await {
                    Ok(()) => {}
                    Err(TailError::Lost(lost)) => {
                        self.accept_gap(lost, &format!("the transaction that committed at {ts}"))?
                    }
                    Err(TailError::Failed(failure)) => return Err(failure),
                }
            }
        }
        self.position = Position::After { ts };
        Ok(ControlFlow::Continue(()))
    }

    async fn read_transaction(
        &mut self,
        last: &Entry<'_>,
        previous: Timestamp,
        sources: &Sources<'_, impl Chain>,
    ) -> Result<(), TailError> {
        let (mut links, mut next) = (Vec::new(), Some(previous));
        while let Some(ts) = next {
            links.push(ts);
            next = sources.chain.previous(ts).await?;
        }
        let mut index = 0;
        for &ts in links.iter().rev() {
            let raw = sources.chain.entry(ts).await?;
            let part = Document::new(&raw).map_err(DecodeError::from).and_then(Entry::parse);
            let part = part.and_then(|part| {
                if part.role == Role::Part { Ok(part) } else { Err(DecodeError::Field("prevOpTime")) }
            });
            let part = part.map_err(|error| unreadable_entry(last.commit.ts, &error))?;
            self.read_part(&part, last.commit, &mut index, sources.panel).await?;
        }
        Ok(self.read_part(last, last.commit, &mut index, sources.panel).await?)
    }

    async fn read_part(
        &mut self,
        part: &Entry<'_>,
        commit: Commit<'_>,
        index: &mut u32,
        panel: Option<&Panel>,
    ) -> Result<()> {
        let mut waiting = Waiting::default();
        let walked = self.read_operations(part, commit, index, &mut waiting, panel).await;
        self.release(&mut waiting, panel).await.and(walked)
    }

    /// `index` runs on across the entries of a transaction.
    #[inline]
    async fn read_operations<'e>(
        &mut self,
        entry: &Entry<'e>,
        commit: Commit<'e>,
        index: &mut u32,
        waiting: &mut Waiting<'e>,
        panel: Option<&Panel>,
    ) -> Result<()> {
        let (first, first_pending) = (*index, self.position.first_pending(commit.ts).unwrap_or(u32::MAX));
        let mut operations = entry.operations();
        while let Some(operation) = operations.next().map_err(|error| unreadable_entry(commit.ts, &error))? {
            let id = EventId::of_change(commit.ts, *index);
            *index += 1;
            if id.index < first_pending {
                continue;
            }
            self.position = id.before();
            let decoded = self.settings.decoder.decode(&operation);
            if let Some((namespace, change)) =
                decoded.map_err(|error| not_understood(id, operation.namespace(), &error))?
            {
                let event = Event { id, commit, namespace, change };
                if matches!(event.change, Change::Drop | Change::Rename { .. }) {
                    self.redirect_snapshots(&event);
                }
                if let Some(route) = self.outlet.route(&event) {
                    let origin = Origin { entry: entry.commit.ts, index: id.index - first };
                    self.offer(
                        Held { event, route, collection: operation.collection, origin },
                        waiting,
                        panel,
                    )
                    .await?;
                }
            }
            self.position = id.after();
        }
        Ok(())
    }

    #[inline]
    async fn offer<'e>(
        &mut self,
        held: Held<'e>,
        waiting: &mut Waiting<'e>,
        panel: Option<&Panel>,
    ) -> Result<()> {
        if waiting.events.is_empty() && !self.images.must_wait(&held) {
            return self.outlet.publish(&held.event, Images::default(), Images::default(), &held.route).await;
        }
        if let Change::Update { description, .. } = &held.event.change {
            waiting.path_bytes += description.path_bytes();
        }
        waiting.events.push(held);
        if waiting.events.len() >= MAX_HELD_EVENTS || waiting.path_bytes >= MAX_HELD_PATH_BYTES {
            self.release(waiting, panel).await?;
        }
        Ok(())
    }

    async fn release(&mut self, waiting: &mut Waiting<'_>, panel: Option<&Panel>) -> Result<()> {
        let events = std::mem::take(waiting).events;
        if events.is_empty() {
            return Ok(());
        }
        // The settings are checked rule by rule, and several rules can add up to a need.
        let panel = panel.ok_or_else(|| {
            Failure::usage("the rules need pre-images, and a replay has none", "remove partition-by")
        })?;
        Box::pin(self.images.release(&events, panel, &mut self.outlet)).await.map_err(|(id, failure)| {
            self.position = id.before();
            failure
        })
    }

    /// A checkpoint may hold this before it holds the event. That is safe: no copy goes on until the stream is here again.
    #[cold]
    fn redirect_snapshots(&mut self, Event { namespace, change, .. }: &Event<'_>) {
        let (snapshots, name) = (&mut self.outlet.snapshots, namespace.full_name());
        if snapshots.copies().iter().any(|copy| copy.name == name) {
            info!("the copy of {namespace} ends with its {}", change.operation());
        }
        match change {
            Change::Rename { to, .. } => {
                snapshots.note_rename(&name, &to.full_name(), &self.settings.decoder.filter)
            }
            _ => snapshots.note_drop(&name),
        }
    }

    fn accept_gap(&mut self, lost: LostHistory, what: &str) -> Result<()> {
        let remedy = match self.settings.on_history_lost {
            OnHistoryLost::Stop => return Err(lost.into()),
            OnHistoryLost::Skip => "",
            OnHistoryLost::Snapshot => {
                self.outlet.snapshots.start_over(&self.settings.decoder.filter);
                " and copying every watched collection again"
            }
        };
        let total = self.progress.gaps.add(1);
        warn!("history is lost: skipping {what}{remedy}, as --on-history-lost allows (gaps so far: {total})");
        Ok(())
    }
}
