//! Walks the oplog, commit by commit, and queues what it finds with the position reached.

use std::ops::ControlFlow;

use tracing::warn;

use super::attempt::Stream;
use super::encode::{Encoded, Encoder};
use super::queue::Sender;
use crate::checkpoint::Checkpoint;
use crate::config::OnHistoryLost;
use crate::event::{Commit, Event, EventId, Position, Timestamp};
use crate::failure::{Failure, Result};
use crate::oplog::{DecodeError, Entry, Operation, Role};
use crate::raw::Document;
use crate::source::{LostHistory, Span, Tail, TailError};

pub struct Reader<'a> {
    stream: &'a Stream,
    tail: Tail,
    encoder: Encoder<'a>,
    queue: Sender,
    /// All before it is in the queue or in the encoder's batch.
    position: Position,
    queued: Checkpoint,
}

impl<'a> Reader<'a> {
    pub fn new(
        stream: &'a Stream,
        tail: Tail,
        encoder: Encoder<'a>,
        queue: Sender,
        queued: Checkpoint,
        position: Position,
    ) -> Self {
        Self { stream, tail, encoder, queue, position, queued }
    }

    /// Returns at `--until`, or with a failure after queueing all that came before it.
    pub async fn run(mut self) -> Result<()> {
        while !self.stream.until.is_some_and(|until| self.position.has_passed(until)) {
            let read = match self.tail.next().await {
                Ok(span) => self.read_span(&span).await,
                Err(TailError::Lost(lost)) => self.skip_history(lost),
                Err(TailError::Failed(failure)) => Err(failure),
            };
            self.flush().await;
            read?;
        }
        Ok(())
    }

    async fn read_span(&mut self, span: &Span) -> Result<()> {
        let entries = span.entries().map_err(|error| self.unreadable_entry(None, &error))?;
        for raw in entries {
            let raw = raw.map_err(|error| self.unreadable_entry(None, &error))?;
            if self.read_entry(raw).await?.is_break() {
                return Ok(());
            }
        }
        self.position.pass(span.through());
        Ok(())
    }

    #[inline]
    async fn read_entry(&mut self, raw: Document<'_>) -> Result<ControlFlow<()>> {
        let parsed = Entry::parse(raw);
        let ts = parsed.as_ref().map(|entry| entry.commit.ts).or_else(|_| Entry::ts_of(raw));
        let ts = ts.map_err(|error| self.unreadable_entry(None, &error))?;
        if self.position.has_passed(ts) {
            return Ok(ControlFlow::Continue(()));
        }
        if self.stream.until.is_some_and(|until| ts > until) {
            self.position = Position::Within { ts, index: 0 };
            return Ok(ControlFlow::Break(()));
        }
        let entry = parsed.map_err(|error| self.unreadable_entry(Some(ts), &error))?;
        match entry.role {
            Role::Whole => self.read_operations(&entry, entry.commit, &mut 0).await?,
            Role::Part => {}
            Role::Last { previous } => match Box::pin(self.read_transaction(&entry, previous)).await {
                Ok(()) => {}
                Err(TailError::Lost(lost)) => {
                    self.accept_gap(lost, &format!("the transaction that committed at {ts}"))?
                }
                Err(TailError::Failed(failure)) => return Err(failure),
            },
        }
        self.position = Position::After { ts };
        Ok(ControlFlow::Continue(()))
    }

    async fn read_transaction(&mut self, last: &Entry<'_>, previous: Timestamp) -> Result<(), TailError> {
        // The events before it need not wait for these reads.
        self.flush().await;
        let mut chain = self.tail.chain();
        let mut index = 0;
        for ts in chain.links(previous).await? {
            let raw = chain.entry(ts).await?;
            let part = Document::new(raw.as_bytes()).map_err(DecodeError::from).and_then(Entry::parse);
            let part = part.and_then(|part| {
                if part.role == Role::Part { Ok(part) } else { Err(DecodeError::Field("prevOpTime")) }
            });
            let part = part.map_err(|error| self.unreadable_entry(Some(last.commit.ts), &error))?;
            self.read_operations(&part, last.commit, &mut index).await?;
        }
        Ok(self.read_operations(last, last.commit, &mut index).await?)
    }

    /// `index` runs on across the entries of a transaction.
    #[inline]
    async fn read_operations(
        &mut self,
        entry: &Entry<'_>,
        commit: Commit<'_>,
        index: &mut u32,
    ) -> Result<()> {
        let decoder = &self.stream.settings.decoder;
        let first_pending = self.position.first_pending(commit.ts).unwrap_or(u32::MAX);
        let mut operations = entry.operations();
        while let Some(operation) =
            operations.next().map_err(|error| self.unreadable_entry(Some(commit.ts), &error))?
        {
            let id = EventId { ts: commit.ts, shard: 0, index: *index };
            *index += 1;
            if id.index < first_pending {
                continue;
            }
            self.position = id.before();
            let not_understood = |error: DecodeError| not_understood(id, &operation, &error);
            if let Some((namespace, change)) = decoder.decode(&operation).map_err(not_understood)? {
                let event = Event { id, commit, namespace, change };
                while self
                    .encoder
                    .encode(&event, &decoder.filter)
                    .map_err(|error| not_understood(error.into()))?
                    == Encoded::NeedsNewBatch
                {
                    self.flush().await;
                }
            }
            self.position = id.after();
        }
        Ok(())
    }

    async fn flush(&mut self) {
        let checkpoint = self.queued.at(&self.stream.roster.identity, self.position);
        if checkpoint != self.queued {
            self.queued = checkpoint.clone();
            self.queue.send(self.encoder.take(), checkpoint).await;
        }
    }

    fn skip_history(&mut self, lost: LostHistory) -> Result<()> {
        self.accept_gap(lost, &format!("all changes from {} to {}", lost.needed, lost.oldest))?;
        self.position = Position::Within { ts: lost.oldest, index: 0 };
        self.tail.jump_to(self.position);
        Ok(())
    }

    fn accept_gap(&self, lost: LostHistory, what: &str) -> Result<()> {
        match self.stream.settings.on_history_lost {
            OnHistoryLost::Stop => Err(lost.into()),
            OnHistoryLost::Skip => {
                let total = self.stream.progress.gaps.add(1);
                warn!("history is lost: skipping {what}, as --on-history-lost allows (gaps so far: {total})");
                Ok(())
            }
        }
    }

    #[cold]
    fn unreadable_entry(&self, ts: Option<Timestamp>, error: &DecodeError) -> Failure {
        match ts {
            Some(ts) => stop(&format!("the oplog entry at {ts}"), error, Position::After { ts }),
            None => Failure::lasting(
                format!("the oplog entry that comes next, {}, is not understood: {error}", self.position),
                "check that the server is MongoDB itself, and a version that this optail supports",
            ),
        }
    }
}

#[cold]
fn not_understood(id: EventId, operation: &Operation<'_>, error: &DecodeError) -> Failure {
    stop(
        &format!("operation {} of the oplog entry at {}, on {},", id.index, id.ts, operation.namespace()),
        error,
        id.after(),
    )
}

fn stop(what: &str, error: &DecodeError, beyond: Position) -> Failure {
    Failure::lasting(
        format!("{what} is not understood: {error}"),
        format!(
            "use a newer optail, or --exclude that collection, or pass over it with `optail checkpoint set {}`; all \
             that came before it is delivered",
            beyond.argument()
        ),
    )
}
