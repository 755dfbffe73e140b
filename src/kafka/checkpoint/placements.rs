//! Notes in the checkpoint topic of how many partitions a topic had when a collection's documents were placed in it.
//!
//! Adding partitions moves keys, also while no daemon runs, and nothing in the topic itself says what the count was. A
//! note's key says everything, so writing one again changes nothing, and a sink need not know which exist.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use rdkafka::Message;

use super::records::apply_note;
use crate::sink::{Destination, PlacementNote, Record, TopicUse};

const KEY_PREFIX: &str = "/placement/";

/// Beyond this, a sink forgets which notes it has written, and writes them again.
const MAX_KNOWN_COLLECTIONS: usize = 100_000;

/// A topic's name has no slash, so the collection's may.
pub fn placement_key(PlacementNote { topic, partitions, collection }: &PlacementNote) -> String {
    format!("{KEY_PREFIX}{partitions}/{topic}/{collection}")
}

/// Adds or removes the note in this record of the checkpoint topic, if it has one.
pub fn apply_placement(notes: &mut BTreeSet<PlacementNote>, record: &impl Message) {
    apply_note(notes, record, KEY_PREFIX, |key| {
        let (partitions, rest) = key.split_once('/')?;
        let (topic, collection) = rest.split_once('/')?;
        let (topic, collection) = (topic.to_owned(), collection.to_owned());
        Some(PlacementNote { topic, partitions: partitions.parse().ok()?, collection })
    });
}

/// The notes that one sink has to write: one for each collection, at its first document.
#[derive(Default)]
pub struct NewPlacements {
    known: HashSet<String>,
    /// Most records are for the same collection as the one before.
    latest: Option<Arc<Destination>>,
    pub unwritten: Vec<PlacementNote>,
}

impl NewPlacements {
    #[inline]
    pub fn note(&mut self, Record { destination, operation, .. }: &Record, topic: &str, partitions: i32) {
        if self.latest.as_ref().is_some_and(|latest| Arc::ptr_eq(latest, destination))
            || destination.topic_use != TopicUse::Documents
            || !matches!(*operation, "insert" | "update" | "replace")
        {
            return;
        }
        self.latest = Some(Arc::clone(destination));
        if !self.known.contains(&destination.namespace) {
            if self.known.len() >= MAX_KNOWN_COLLECTIONS {
                self.known.clear();
            }
            let collection = destination.namespace.clone();
            self.known.insert(collection.clone());
            self.unwritten.push(PlacementNote { topic: topic.to_owned(), partitions, collection });
        }
    }
}
