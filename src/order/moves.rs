//! Keeps a document that a transaction moves between shards from being deleted after it has arrived.
//!
//! Each shard commits its part at a time of its own, so the insert may come first. To wait for the delete could
//! deadlock, as moves can cross. But every part is prepared before any commits, so the delete is known by then: it is
//! pulled forward, with whatever its shard did to the document before it.

use std::collections::{HashMap, HashSet, VecDeque};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Write {
    /// A hash of its namespace and `_id`.
    pub document: u64,
    /// Its place among the operations of its part.
    pub ordinal: u32,
    pub effect: Effect,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    Insert,
    Change,
    Delete,
}

/// How one part differs from what its shard logged.
#[derive(Debug, Default)]
pub struct Moves {
    /// The ordinals that went with an earlier part.
    pub already_emitted: HashSet<u32>,
    /// In the order to publish them.
    pub hoisted: Vec<HoistedWrite>,
}

#[derive(Debug, Clone, Copy)]
pub struct HoistedWrite {
    /// The ordinal of the insert that it goes before.
    pub before: u32,
    pub part: usize,
    pub ordinal: u32,
}

/// The parts before `turn` have committed, in that order. Their turns are played again, so that no state is needed.
pub fn moves(parts: &[&[Write]], turn: usize) -> Moves {
    let those = |effect| parts.iter().flat_map(|part| *part).filter(move |write| write.effect == effect);
    let deleted: HashSet<_> = those(Effect::Delete).map(|write| write.document).collect();
    let moved: HashSet<_> =
        those(Effect::Insert).map(|write| write.document).filter(|it| deleted.contains(it)).collect();
    let mut left: HashMap<_, VecDeque<Write>> = HashMap::new();
    for (part, writes) in parts.iter().enumerate() {
        for write in writes.iter().filter(|write| moved.contains(&write.document)) {
            left.entry((part, write.document)).or_default().push_back(*write);
        }
    }

    let mut moves = Moves::default();
    let is_delete = |write: &Write| write.effect == Effect::Delete;
    for (current, writes) in parts.iter().enumerate().take(turn + 1) {
        for write in *writes {
            let Some(own) = left.get_mut(&(current, write.document)) else { continue };
            if own.pop_front_if(|next| next == write).is_none() || write.effect != Effect::Insert {
                continue;
            }
            // Where the document stays, no delete may be left to follow.
            let stays = !own.iter().any(is_delete);
            let mut departures = Vec::from_iter((current + 1..parts.len()).filter_map(|part| {
                let theirs = left.get_mut(&(part, write.document))?;
                let last = if stays {
                    theirs.iter().rposition(is_delete)
                } else {
                    theirs.iter().position(is_delete)
                }?;
                Some((part, Vec::from_iter(theirs.drain(..=last))))
            }));
            // The shard that had it at first goes before those that it passed through.
            departures.sort_by_key(|(_, writes)| writes[0].effect == Effect::Insert);
            for (part, writes) in departures {
                let ordinals = writes.iter().map(|write| write.ordinal);
                if part == turn {
                    moves.already_emitted.extend(ordinals);
                } else if current == turn {
                    moves.hoisted.extend(ordinals.map(|ordinal| HoistedWrite {
                        before: write.ordinal,
                        part,
                        ordinal,
                    }));
                }
            }
        }
    }
    moves
}
