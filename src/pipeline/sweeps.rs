//! The loop's part in sweeps: it begins their rounds, lets their lookups run as of its watermark, and publishes the pages.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use tracing::{info, warn};

use super::coordinator::Coordinator;
use super::stream_loop::{Exit, StreamLoop, encode_snapshot};
use crate::code::Code;
use crate::event::Timestamp;
use crate::failure::Result;
use crate::sink::PlacementNote;
use crate::source::Source;
use crate::sweep::{Lookup, OutdatedPlacement, SweepPage, TopicChange};

impl<S: Source, K: Coordinator> StreamLoop<'_, S, K> {
    /// An earlier session has deleted documents in their old place, and ended before it had published them again.
    pub(super) async fn finish_interrupted_moves(&mut self) -> Result<()> {
        let names = Vec::from_iter(self.checkpoint.sweeps.moving.iter().cloned());
        if self.sweeper.is_some() && !names.is_empty() {
            info!(code = %Code::SnapshotScheduled, "a sweep was interrupted while it moved documents, so {names:?} gets a snapshot");
            self.coordinator.request_snapshot(&names, false, &mut self.checkpoint).await?;
            self.checkpoint.sweeps.moving.clear();
        }
        Ok(())
    }

    /// With every change up to the watermark queued. A break asks for a new session.
    pub(super) async fn serve_sweeps(&mut self) -> Result<ControlFlow<Exit>> {
        let Self { sweeper: Some(sweeper), coordinator, checkpoint, queue, .. } = self else {
            return Ok(ControlFlow::Continue(()));
        };
        let has_changed = coordinator.share_sweeps(checkpoint)?;
        let actions = sweeper.poll(checkpoint, self.watermark, |sweep| coordinator.allows_sweep(sweep))?;
        if has_changed || !actions.is_empty() {
            queue.send_and_commit(checkpoint, || actions.into_iter().for_each(|action| action())).await;
        }
        let outdated = sweeper.take_outdated_placements()?;
        let needs_new_session =
            checkpoint.task.as_mut().is_some_and(|it| std::mem::take(&mut it.needs_new_session));
        if outdated.is_empty() && !needs_new_session {
            return Ok(ControlFlow::Continue(()));
        }
        // A producer learns of new partitions only after minutes, and a new one knows of them at once.
        self.place_again(outdated).await.map(|()| ControlFlow::Break(Exit::Restart))
    }

    /// For a stream that has reached `--until`, which may be before it has had a look at its topics.
    pub(super) async fn stop_unless_topics_have_changed(&mut self) -> Result<Exit> {
        let Some(sweeper) = &mut self.sweeper else { return Ok(Exit::Stopped) };
        // The look must find the topics that the last records create.
        self.queue.commit(&self.checkpoint).await;
        sweeper.look_at_topics().await;
        match sweeper.take_outdated_placements()? {
            outdated if outdated.is_empty() => Ok(Exit::Stopped),
            outdated => self.place_again(outdated).await.map(|()| Exit::Restart),
        }
    }

    /// A snapshot puts each document where it now belongs, and its sweep deletes any copy in another partition. The notes
    /// are removed only once the snapshot is durable, so a crash in between only repeats it.
    async fn place_again(&mut self, outdated: Vec<OutdatedPlacement>) -> Result<()> {
        let mut names = Vec::new();
        // A collection has a note for each number of partitions that its topic has had.
        for (name, placement) in BTreeMap::from_iter(outdated.iter().map(|it| (&it.note.collection, it))) {
            log_topic_change(placement);
            names.push(name.clone());
        }
        if !names.is_empty() {
            self.coordinator.request_snapshot(&names, true, &mut self.checkpoint).await?;
        }
        match (self.queue.commit(&self.checkpoint).await, &self.sweeper) {
            (true, Some(sweeper)) if !outdated.is_empty() => sweeper.remove_outdated_notes(outdated).await,
            _ => Ok(()),
        }
    }

    /// `time` is the watermark that the stream will stand at next, if that is known.
    pub(super) async fn start_sweep_lookup(&mut self, time: Option<Timestamp>) -> Result<Option<Lookup>> {
        let Self { sweeper: Some(sweeper), snapshotter: Some(snapshotter), coordinator, checkpoint, .. } =
            self
        else {
            return Ok(None);
        };
        if !sweeper.runs_sweeps() {
            return Ok(None);
        }
        let (collection, before) =
            (time.and_then(|time| sweeper.next_collection(time)), checkpoint.hold().cloned());
        let is_held = coordinator.hold(collection, self.watermark, checkpoint)?;
        if checkpoint.hold() != before.as_ref() {
            self.queue.send_and_commit(checkpoint, || ()).await;
        }
        Ok(time.filter(|_| is_held).and_then(|time| sweeper.start_lookup(time, snapshotter.rate_limit())))
    }

    pub(super) async fn finish_sweep_lookup(&mut self, lookup: Lookup) -> Result<()> {
        let Self { sweeper: Some(sweeper), snapshotter: Some(snapshotter), checkpoint, .. } = self else {
            return Ok(());
        };
        // A barrier ends the hold that the lookup began under.
        if lookup.time() != self.watermark || (checkpoint.task.is_some() && checkpoint.hold().is_none()) {
            return Ok(());
        }
        // The sweep learns from the topic itself which keys other collections have taken.
        if lookup.is_in_shared_topic() && !self.queue.commit(checkpoint).await {
            return Ok(());
        }
        let slot = self.progress.totals.collections.slot_of(lookup.collection());
        let lookup = lookup.finish().await;
        let unsettled = self.source.unsettled_documents(lookup.documents()).await?;
        let page = sweeper
            .finish_lookup(lookup, &unsettled, snapshotter.rate_limit(), &mut checkpoint.sweeps)
            .await?;
        if let Some(SweepPage { mut deletes, documents }) = page {
            deletes.counts.note_swept_keys(slot, deletes.swept_keys);
            let mut records = Vec::from_iter(Some(deletes).filter(|it| it.events > 0));
            self.resolver.note_hold(checkpoint.hold().is_some());
            records.extend(
                encode_snapshot(&mut self.router, &mut self.resolver, &self.encoder, documents).await?,
            );
            self.queue.send_if_new(records, checkpoint).await;
        }
        Ok(())
    }
}

fn log_topic_change(OutdatedPlacement { note, change }: &OutdatedPlacement) {
    let PlacementNote { topic, partitions, collection } = note;
    match change {
        TopicChange::PartitionsAdded => info!(
            code = %Code::TopicPartitionsAdded,
            ns = collection,
            topic,
            "topic {topic} has more partitions than the {partitions} that the keys of {collection:?} were placed by, so \
             they are moved by a snapshot and a sweep"
        ),
        TopicChange::Recreated { .. } => warn!(
            code = %Code::TopicRecreated,
            ns = collection,
            topic,
            "topic {topic} was deleted and created again, so {collection:?} gets a snapshot"
        ),
    }
}
