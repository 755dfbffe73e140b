//! One round as the stream sees it: the keys that it has found, and the documents that it has yet to publish again.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;

use super::round::Found;
use super::stale_keys::{StaleKey, StaleKeys};
use crate::failure::Result;
use crate::state::Sweeps;

/// How long after its delete in the old place a document is published in the new one.
const MOVE_DELAY: Duration = Duration::from_secs(1);
/// No further key is deleted while the keys of moved documents take this much memory.
const MAX_MOVED_BYTES: usize = 24 << 20;

/// Repairs are small, and have a round of their own so that they need not wait for the reading of a large topic.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RoundKind {
    Repairs,
    Sweeps,
}

impl RoundKind {
    /// In the order in which their keys are looked up.
    pub const ALL: [Self; 2] = [Self::Repairs, Self::Sweeps];
}

/// Which of the waiting keys a lookup is for.
#[derive(Clone, Copy)]
pub struct Origin {
    pub round: RoundKind,
    /// They are those of documents that the round has deleted in their old place.
    pub are_moved: bool,
}

pub struct RoundProgress {
    /// Of its sweeps or repairs.
    pub numbers: Vec<u32>,
    found: mpsc::Receiver<Result<Found>>,
    has_ended: bool,
    stale: Option<StaleKeys>,
    /// Each with the time at which it is due, and its size.
    moved: VecDeque<(Instant, usize, StaleKeys)>,
    /// Whether it has looked at any topic.
    pub has_topics: bool,
    /// It has left a key that may have been written since its topic was read, so its sweeps need another round.
    pub is_incomplete: bool,
}

impl RoundProgress {
    pub fn new(numbers: Vec<u32>, found: mpsc::Receiver<Result<Found>>) -> Self {
        Self {
            numbers,
            found,
            has_ended: false,
            stale: None,
            moved: VecDeque::new(),
            has_topics: false,
            is_incomplete: false,
        }
    }

    /// Takes in what has been found, as far as the earlier keys have been dealt with.
    pub fn receive(&mut self, sweeps: &mut Sweeps) -> Result<()> {
        self.stale.take_if(|stale| stale.keys.is_empty());
        self.moved.retain(|(.., moved)| !moved.keys.is_empty());
        while self.stale.is_none()
            && let Ok(found) = self.found.try_recv()
        {
            match found? {
                Found::Keys(keys) => self.stale = Some(keys).filter(|stale| !stale.keys.is_empty()),
                Found::EndOfTopic(topic) => {
                    self.has_topics = true;
                    if !self.is_incomplete {
                        sweeps.pass_topic(&self.numbers, &topic);
                    }
                }
                Found::End => self.has_ended = true,
            }
        }
        Ok(())
    }

    pub fn is_finished(&self) -> bool {
        self.has_ended && self.stale.is_none() && self.moved.is_empty()
    }

    /// The keys to look up next, and whether they are those of moved documents.
    pub fn next_keys(&self) -> Option<(&StaleKeys, bool)> {
        let due = self.moved.front().filter(|(due, ..)| *due <= Instant::now());
        let has_room = self.moved.iter().map(|&(_, bytes, _)| bytes).sum::<usize>() < MAX_MOVED_BYTES;
        due.map(|(.., moved)| (moved, true)).or(self
            .stale
            .as_ref()
            .filter(|_| has_room)
            .map(|it| (it, false)))
    }

    pub fn keys_mut(&mut self, are_moved: bool) -> Option<&mut StaleKeys> {
        if are_moved { self.moved.front_mut().map(|(.., moved)| moved) } else { self.stale.as_mut() }
    }

    /// `like` has the keys whose lookup has found these documents.
    pub fn add_moved(&mut self, like: StaleKeys, keys: Vec<StaleKey>) {
        let moved = StaleKeys { keys: keys.into(), publishes_documents: true, ..like };
        self.moved.push_back((Instant::now() + MOVE_DELAY, moved.bytes(), moved));
    }

    pub fn moving(&self) -> impl Iterator<Item = &String> {
        self.moved.iter().filter(|(.., moved)| !moved.keys.is_empty()).map(|(.., moved)| &moved.collection)
    }
}
