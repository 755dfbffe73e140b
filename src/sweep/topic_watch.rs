//! Notices that documents are no longer where they were placed, because their topic has got more partitions, or was
//! deleted and created again. Either may have happened while no daemon ran.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};
use tracing::debug;

use super::context::SweepContext;
use super::earlier_topics::{name_collections, note_earlier_topics};
use super::lost_checkpoint_topic::recreation_failure;
use super::topic_ages::TopicAges;
use crate::config::Settings;
use crate::event::Namespace;
use crate::failure::Result;
use crate::runtime::on_own_thread;
use crate::sink::{AgeNote, PartitionCounts, PlacementNote, PublishedTopics, Route};

const INTERVAL: Duration = Duration::from_secs(3);
/// Where listing all topics is slow, the pause between two looks is this many times as long as one look.
const TIME_PER_LOOK: u32 = 20;
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);

/// Its collection needs a snapshot.
pub struct OutdatedPlacement {
    pub note: PlacementNote,
    pub change: TopicChange,
}

pub enum TopicChange {
    PartitionsAdded,
    Recreated { disproved: Vec<AgeNote> },
}

/// Looks at the topics every few seconds, on a thread of its own, until it is dropped.
pub struct TopicWatch {
    findings: mpsc::Receiver<Result<Vec<OutdatedPlacement>>>,
    /// A finding that [`has_found`](Self::has_found) has received.
    found: Option<Result<Vec<OutdatedPlacement>>>,
    requests: mpsc::UnboundedSender<oneshot::Sender<()>>,
}

impl TopicWatch {
    pub fn start(context: SweepContext) -> Self {
        let ((sender, findings), (requests, requested)) = (mpsc::channel(1), mpsc::unbounded_channel());
        on_own_thread(move || async move {
            tokio::select! {
                biased;
                () = sender.closed() => {}
                found = look_until_found(&context, requested) => drop(sender.send(found).await),
            }
        });
        Self { findings, found: None, requests }
    }

    /// Returns false only if the watch has ended. It is cancel safe.
    pub async fn has_found(&mut self) -> bool {
        if self.found.is_none() {
            self.found = self.findings.recv().await;
        }
        self.found.is_some()
    }

    /// Returns after a look that began after this call, or with an earlier finding.
    pub async fn look_again(&mut self) {
        let (request, found_nothing) = oneshot::channel();
        drop(self.requests.send(request));
        if found_nothing.await.is_err() {
            self.has_found().await;
        }
    }

    /// The watch ends with its first finding, as the session does.
    pub fn take_finding(&mut self) -> Result<Vec<OutdatedPlacement>> {
        self.found.take().or_else(|| self.findings.try_recv().ok()).unwrap_or(Ok(Vec::new()))
    }
}

/// A request cuts the pause short, and is answered if the next look finds nothing.
async fn look_until_found(
    context: &SweepContext,
    mut requests: mpsc::UnboundedReceiver<oneshot::Sender<()>>,
) -> Result<Vec<OutdatedPlacement>> {
    let (topics, mut is_first, mut request) =
        (context.read_back.reader()?, true, None::<oneshot::Sender<()>>);
    loop {
        let began = Instant::now();
        let found = match recreation_failure(context, &*topics) {
            Ok(Some(failure)) => return Err(failure),
            asked => asked.and_then(|_| look(&context.settings, &*topics, is_first)),
        };
        let pause = match found {
            Ok(outdated) if outdated.is_empty() => {
                is_first = false;
                if let Some(request) = request.take() {
                    _ = request.send(());
                }
                (began.elapsed() * TIME_PER_LOOK).clamp(INTERVAL, LONGEST_INTERVAL)
            }
            // The sink reports an outage.
            Err(failure) if failure.is_transient() => {
                debug!("cannot look for changed topics now: {}", failure.cause);
                INTERVAL
            }
            found => return found,
        };
        tokio::select! {
            biased;
            Some(next) = requests.recv() => request = Some(next),
            () = sleep(pause) => {}
        }
    }
}

/// Those of the watched collections. It writes nothing.
pub fn outdated_placements(
    settings: &Settings,
    topics: &dyn PublishedTopics,
) -> Result<Vec<OutdatedPlacement>> {
    of_mirrors(NotedTopics::read(topics)?.outdated(), settings, topics)
}

/// Removes the notes that these findings rest on.
pub fn remove_outdated_notes(topics: &dyn PublishedTopics, outdated: Vec<OutdatedPlacement>) -> Result<()> {
    let (counts, mut placements, mut ages) = (topics.partition_counts()?, Vec::new(), BTreeSet::new());
    for OutdatedPlacement { note, change } in outdated {
        if let TopicChange::Recreated { disproved } = change {
            ages.extend(disproved);
        }
        // One that holds for the new topic stays, as another task of a pool may have just written it again.
        if counts.get(&note.topic) != Some(&note.partitions) {
            placements.push(note);
        }
    }
    topics.remove_placement_notes(&placements)?;
    topics.remove_age_notes(&Vec::from_iter(ages))
}

/// Like [`outdated_placements`], but it also writes the notes that no sink does.
fn look(settings: &Settings, topics: &dyn PublishedTopics, is_first: bool) -> Result<Vec<OutdatedPlacement>> {
    if is_first {
        note_earlier_topics(settings, topics)?;
    }
    let noted = NotedTopics::read(topics)?;
    noted.ages.keep_one_each(topics, &noted.counts)?;
    let (unnamed, named): (Vec<_>, _) =
        noted.outdated().into_iter().partition(|it| it.note.is_of_whole_topic());
    if unnamed.is_empty() {
        return of_mirrors(named, settings, topics);
    }
    for OutdatedPlacement { note, change } in unnamed {
        match change {
            TopicChange::PartitionsAdded => name_collections(settings, topics, &note)?,
            // The records that would name its collections are gone. Each names itself with its next change.
            TopicChange::Recreated { .. } => topics.remove_placement_notes(&[note])?,
        }
    }
    outdated_placements(settings, topics)
}

/// A topic that is missing is left out, and so is left alone until a record or its owner creates it again.
struct NotedTopics {
    notes: Vec<PlacementNote>,
    counts: PartitionCounts,
    ages: TopicAges,
}

impl NotedTopics {
    fn read(topics: &dyn PublishedTopics) -> Result<Self> {
        let (mut notes, ages) = (Vec::from_iter(topics.placement_notes()?), topics.age_notes()?);
        let all = if notes.is_empty() { PartitionCounts::new() } else { topics.partition_counts()? };
        notes.retain(|note| all.contains_key(&note.topic));
        let counts = notes.iter().map(|note| (note.topic.clone(), all[&note.topic])).collect();
        Ok(Self { notes, ages: TopicAges::check(topics, ages, &counts)?, counts })
    }

    fn outdated(self) -> Vec<OutdatedPlacement> {
        let outdated = |note: PlacementNote| {
            let (partitions, disproved) = (self.counts[&note.topic], self.ages.disproved_of(&note.topic));
            let change = match disproved.is_empty() {
                true => (partitions > note.partitions).then_some(TopicChange::PartitionsAdded)?,
                false => TopicChange::Recreated { disproved },
            };
            Some(OutdatedPlacement { note, change })
        };
        self.notes.into_iter().filter_map(outdated).collect()
    }
}

fn of_mirrors(
    outdated: Vec<OutdatedPlacement>,
    settings: &Settings,
    topics: &dyn PublishedTopics,
) -> Result<Vec<OutdatedPlacement>> {
    let mut wanted = Vec::new();
    for placement in outdated.into_iter().filter(|it| !it.note.is_of_whole_topic()) {
        let namespace = Namespace::parse(placement.note.collection.as_bytes());
        let route = Route::new(settings, namespace);
        if settings.decoder.filter.watches(namespace)
            && route.is_mirror()
            && topics.topic_of(&route.destination)?.as_ref() == Some(&placement.note.topic)
        {
            wanted.push(placement);
        }
    }
    Ok(wanted)
}
