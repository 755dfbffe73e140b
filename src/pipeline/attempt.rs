//! One life of the pipeline: from the durable checkpoint to the end, a signal or a failure.

use std::pin::pin;
use std::sync::Arc;

use tracing::{info, warn};

use super::outlet::Outlet;
use super::read::{Reader, Sources};
use super::shutdown::Shutdown;
use super::stop::unreadable_next;
use super::{blocking, deliver, queue};
use crate::admin::Progress;
use crate::checkpoint::{Checkpoint, Store};
use crate::config::{OnHistoryLost, Settings, Start};
use crate::event::{Position, Timestamp};
use crate::failure::Result;
use crate::sink::{Output, Sink};
use crate::source::{self, OplogQuery, Roster, Tail, TailError};

/// What lasts from one attempt to the next.
pub struct Stream {
    pub settings: Settings,
    pub store: Store,
    pub roster: Roster,
    pub output: Output,
    pub until: Option<Timestamp>,
    pub progress: Arc<Progress>,
}

impl Stream {
    pub async fn attempt(self: &Arc<Self>, shutdown: &Shutdown) -> Result<()> {
        let Some((sink, checkpoint, start)) = shutdown.unless_requested(self.recover()).await.transpose()?
        else {
            return Ok(());
        };
        let (sender, receiver) = queue::bounded();
        let stream = Arc::clone(self);
        let mut delivery = pin!(blocking(move || deliver::deliver(
            sink,
            &receiver,
            &stream.progress,
            |sink, checkpoint| stream.commit(sink, checkpoint)
        )));

        let settings = &self.settings;
        let query = OplogQuery::new(&settings.decoder, self.until);
        let tail = Tail::new(self.roster.clone(), query, settings.follow, start);
        let outlet = Outlet::new(settings, &self.progress, sender, self.roster.identity.clone(), checkpoint);
        // Dropping the reader at any await is safe: each queued batch carries its own checkpoint.
        let reading = follow(tail, Reader::new(settings, &self.progress, outlet, start, self.until));
        let read = tokio::select! {
            read = shutdown.unless_requested(reading) => read.unwrap_or(Ok(())),
            delivered = &mut delivery => return delivered,
        };
        tokio::select! {
            delivered = delivery => delivered.and(read),
            () = shutdown.out_of_patience() => {
                warn!("stopping before the output has confirmed the last events; they will be sent again");
                read
            }
        }
    }

    /// Commits `checkpoint` with all that was sent before it: in the sink first, then on disk.
    fn commit(&self, sink: &mut dyn Sink, checkpoint: Checkpoint) -> Result<()> {
        sink.commit(Some(&checkpoint))?;
        self.store.save(&self.settings.name, &checkpoint)?;
        self.progress.set_checkpoint(Some(checkpoint));
        Ok(())
    }

    /// Opens the sink, and makes the start position durable before any event is read.
    async fn recover(self: &Arc<Self>) -> Result<(Box<dyn Sink>, Checkpoint, Position)> {
        let local = self.store.load(&self.settings.name)?;
        let (stream, vetted) = (Arc::clone(self), local.clone());
        let open = move || {
            stream.output.open(|copy| stream.position(Checkpoint::choose(vetted, copy).as_ref()).map(drop))
        };
        let (mut sink, copy) = blocking(open).await?;

        let stored = Checkpoint::choose(local, copy);
        let start = match self.position(stored.as_ref())? {
            Some(position) => self.resume_at(position),
            None => self.first_position().await?,
        };
        let checkpoint = stored.unwrap_or_default().at(&self.roster.identity, start);
        let stream = Arc::clone(self);
        blocking(move || stream.commit(&mut *sink, checkpoint.clone()).map(|()| (sink, checkpoint, start)))
            .await
            .inspect(|_| {
                info!("streaming {} {start}", self.roster.identity);
                if self.until.is_some_and(|until| start.ts() > until) {
                    warn!("that is already past --until, so there is nothing to deliver");
                }
                if start.ts().seconds > self.last_write().seconds.saturating_add(60) {
                    warn!(
                        "that is later than the set's last write, {}; nothing is published until then",
                        self.last_write()
                    );
                }
            })
    }

    fn position(&self, checkpoint: Option<&Checkpoint>) -> Result<Option<Position>> {
        checkpoint
            .map_or(Ok(None), |checkpoint| checkpoint.position_in(&self.roster.identity, self.last_write()))
    }

    fn last_write(&self) -> Timestamp {
        self.roster.seats().iter().map(|seat| seat.last_write).max().unwrap_or_default()
    }

    fn resume_at(&self, position: Position) -> Position {
        if self.settings.from.is_some() {
            info!("--from is ignored because there is a checkpoint; `optail checkpoint set` moves it");
        }
        position
    }

    /// A start that is out of reach is not saved, or the corrected `--from` would be ignored.
    async fn first_position(&self) -> Result<Position> {
        let name = &self.settings.name;
        let others: Vec<_> = self.store.names()?.into_iter().filter(|other| other != name).collect();
        if !others.is_empty() {
            warn!("starting the new stream {name:?} in a state folder that has checkpoints for {others:?}");
        }
        let from = self.settings.from.unwrap_or(Start::Now);
        let position = source::resolve_start(&self.roster, from).await?;
        if matches!(from, Start::At(_)) && self.settings.on_history_lost == OnHistoryLost::Stop {
            source::check_history(&self.roster, position).await?;
        }
        Ok(position)
    }
}

/// Returns at `--until`, or with a failure after queueing all that came before it.
async fn follow(mut tail: Tail, mut reader: Reader<'_>) -> Result<()> {
    while !reader.is_done() {
        match tail.next().await {
            Ok(span) => {
                let entries = span.entries().map_err(|error| unreadable_next(reader.position(), &error))?;
                let panel = tail.panel();
                reader.read(entries, span.through(), &Sources { chain: &panel, panel: Some(&panel) }).await?;
            }
            Err(TailError::Lost(lost)) => {
                reader.skip_history(lost).await?;
                tail.jump_to(reader.position());
            }
            Err(TailError::Failed(failure)) => return Err(failure),
        }
    }
    Ok(())
}
