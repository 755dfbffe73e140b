//! Notices that a topic has got more partitions since documents were placed in it, also while no daemon ran.

use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tracing::debug;

use super::context::SweepContext;
use crate::config::Settings;
use crate::event::Namespace;
use crate::failure::Result;
use crate::runtime::on_own_thread;
use crate::sink::{PlacementNote, PublishedTopics, Route};

const INTERVAL: Duration = Duration::from_secs(3);
/// Where listing all topics is slow, the pause between two looks is this many times as long as one look.
const TIME_PER_LOOK: u32 = 20;
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);

/// The notes of the watched collections whose keys no longer belong where they are.
pub fn outdated_placements(settings: &Settings, topics: &dyn PublishedTopics) -> Result<Vec<PlacementNote>> {
    let notes = topics.placement_notes()?;
    if notes.is_empty() {
        return Ok(Vec::new());
    }
    let (counts, mut outdated) = (topics.partition_counts()?, Vec::new());
    for note in notes.into_iter().filter(|note| counts.get(&note.topic) > Some(&note.partitions)) {
        let namespace = Namespace::parse(note.collection.as_bytes());
        let route = Route::new(settings, namespace);
        if settings.decoder.filter.watches(namespace)
            && route.is_mirror()
            && topics.topic_of(&route.destination)?.as_ref() == Some(&note.topic)
        {
            outdated.push(note);
        }
    }
    Ok(outdated)
}

/// Gives the outcome of its first look, and then of each that finds something. It ends when the receiver is dropped.
pub fn watch_partitions(context: SweepContext) -> mpsc::Receiver<Result<Vec<PlacementNote>>> {
    let (sender, receiver) = mpsc::channel(1);
    on_own_thread(move || async move {
        let looks = async {
            let (topics, mut is_first) = (context.read_back.reader()?, true);
            loop {
                let began = Instant::now();
                let pause = match outdated_placements(&context.settings, &*topics) {
                    Ok(outdated) => {
                        let took = began.elapsed();
                        if std::mem::take(&mut is_first) || !outdated.is_empty() {
                            drop(sender.send(Ok(outdated)).await);
                        }
                        (took * TIME_PER_LOOK).clamp(INTERVAL, LONGEST_INTERVAL)
                    }
                    // The sink reports an outage.
                    Err(failure) if failure.is_transient() => {
                        debug!("cannot look for new partitions now: {}", failure.cause);
                        INTERVAL
                    }
                    Err(failure) => return Err(failure),
                };
                sleep(pause).await;
            }
        };
        tokio::select! {
            biased;
            () = sender.closed() => {}
            failed = looks => drop(sender.send(failed).await),
        }
    });
    receiver
}
