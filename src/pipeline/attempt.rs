//! One life of the pipeline: from the durable checkpoint to the end, a signal or a failure.

use std::pin::pin;
use std::sync::Arc;

use tokio::sync::{Mutex, mpsc};
use tracing::{info, warn};

use super::copier::Copier;
use super::follow::follow;
use super::outlet::Outlet;
use super::read::Reader;
use super::shutdown::Shutdown;
use super::{blocking, deliver, queue};
use crate::admin::Progress;
use crate::admin::control::SnapshotRequest;
use crate::checkpoint::{Checkpoint, Store};
use crate::config::{OnHistoryLost, Settings, Start};
use crate::event::{Position, Timestamp};
use crate::failure::Result;
use crate::sink::{Output, Sink};
use crate::snapshot::Snapshots;
use crate::source::{self, OplogQuery, Roster, Tail};

/// What lasts from one attempt to the next.
pub struct Stream {
    pub settings: Settings,
    pub store: Store,
    pub roster: Roster,
    pub output: Output,
    pub until: Option<Timestamp>,
    pub progress: Arc<Progress>,
    pub requests: Mutex<mpsc::Receiver<SnapshotRequest>>,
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
        let reader = Reader::new(settings, &self.progress, outlet, start, self.until);
        let reading = follow(tail, reader, Copier::new(Arc::clone(self)), &self.roster);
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
        if self
            .progress
            .checkpoint()
            .is_some_and(|earlier| checkpoint.snapshots.is_completed_since(&earlier.snapshots))
        {
            info!("the snapshot is complete");
        }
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
        let (start, mut snapshots) = match self.position(stored.as_ref())? {
            Some(position) => (self.resume_at(position), stored.clone().unwrap_or_default().snapshots),
            None => {
                (self.first_position().await?, self.settings.from.map(Start::snapshots).unwrap_or_default())
            }
        };
        for copy in snapshots.watch(&self.settings.decoder.filter) {
            warn!("the copy of {} is given up, as it is no longer watched", copy.namespace());
        }
        let checkpoint = stored.unwrap_or_default().at(&self.roster.identity, start).owing(snapshots);
        let (stream, saved) = (Arc::clone(self), checkpoint.clone());
        let sink = blocking(move || stream.commit(&mut *sink, saved).map(|()| sink)).await?;
        self.announce(start, &checkpoint.snapshots);
        Ok((sink, checkpoint, start))
    }

    fn announce(&self, start: Position, snapshots: &Snapshots) {
        info!("streaming {} {start}", self.roster.identity);
        for copy in snapshots.copies() {
            info!("resuming the copy of {}; documents so far: {}", copy.namespace(), copy.copied);
        }
        if self.until.is_some_and(|until| start.ts() > until) && !snapshots.is_busy() {
            warn!("that is already past --until, so there is nothing to deliver");
        }
        let last_write = self.roster.last_write();
        if start.ts().seconds > last_write.seconds.saturating_add(60) {
            warn!("that is later than the set's last write, {last_write}; nothing is published until then");
        }
    }

    fn position(&self, checkpoint: Option<&Checkpoint>) -> Result<Option<Position>> {
        checkpoint.map_or(Ok(None), |checkpoint| {
            checkpoint.position_in(&self.roster.identity, self.roster.last_write())
        })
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
