//! Notices that a topic has got more partitions since documents were placed in it, also while no daemon ran.

use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tracing::debug;

use super::context::SweepContext;
use super::earlier_topics::{name_collections, note_earlier_topics};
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
    of_mirrors(notes_of_grown_topics(topics)?, settings, topics)
}

fn notes_of_grown_topics(topics: &dyn PublishedTopics) -> Result<Vec<PlacementNote>> {
    let notes = topics.placement_notes()?;
    if notes.is_empty() {
        return Ok(Vec::new());
    }
    let counts = topics.partition_counts()?;
    Ok(notes.into_iter().filter(|note| counts.get(&note.topic) > Some(&note.partitions)).collect())
}

fn of_mirrors(
    notes: Vec<PlacementNote>,
    settings: &Settings,
    topics: &dyn PublishedTopics,
) -> Result<Vec<PlacementNote>> {
    let mut wanted = Vec::new();
    for note in notes.into_iter().filter(|note| !note.is_of_whole_topic()) {
        let namespace = Namespace::parse(note.collection.as_bytes());
        let route = Route::new(settings, namespace);
        if settings.decoder.filter.watches(namespace)
            && route.is_mirror()
            && topics.topic_of(&route.destination)?.as_ref() == Some(&note.topic)
        {
            wanted.push(note);
        }
    }
    Ok(wanted)
}

/// Like [`outdated_placements`], but it also sees to the topics that have no note of their collections.
fn look(settings: &Settings, topics: &dyn PublishedTopics, is_first: bool) -> Result<Vec<PlacementNote>> {
    if is_first {
        note_earlier_topics(settings, topics)?;
    }
    let grown = notes_of_grown_topics(topics)?;
    if !grown.iter().any(PlacementNote::is_of_whole_topic) {
        return of_mirrors(grown, settings, topics);
    }
    for note in grown.iter().filter(|note| note.is_of_whole_topic()) {
        name_collections(settings, topics, note)?;
    }
    outdated_placements(settings, topics)
}

/// Gives the outcome of its first look, and then of each that finds something. It ends when the receiver is dropped.
pub fn watch_partitions(context: SweepContext) -> mpsc::Receiver<Result<Vec<PlacementNote>>> {
    let (sender, receiver) = mpsc::channel(1);
    on_own_thread(move || async move {
        let looks = async {
            let (topics, mut is_first) = (context.read_back.reader()?, true);
            loop {
                let began = Instant::now();
                let pause = match look(&context.settings, &*topics, is_first) {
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
