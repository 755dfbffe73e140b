//! Orders the writes of a transaction that moves a document between shards, so that a consumer does not see the delete
//! after the insert.
//!
//! Each shard commits its part of the transaction at a time of its own, so the insert may come first. Waiting for the
//! delete could deadlock, because two documents can move in opposite directions. But every part is prepared before any
//! part commits, so the delete is known when the insert commits. The delete is therefore hoisted before the insert,
//! together with its shard's earlier writes to that document.

use std::collections::{HashMap, HashSet, VecDeque};

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Write {
    /// A hash of the document's namespace and `_id`.
    pub document: u64,
    /// The index of the write among the operations of its part.
    pub ordinal: u32,
    pub effect: Effect,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Effect {
    Insert,
    Change,
    Delete,
}

/// How the events of one shard's part of a transaction differ from what that shard logged.
#[derive(Debug, Default)]
pub struct Moves {
    /// The ordinals of the writes that were hoisted into an earlier part.
    pub already_published: HashSet<u32>,
    /// The writes of later parts to publish with this one, in order.
    pub hoisted: Vec<HoistedWrite>,
}

#[derive(Debug, Clone, Copy)]
pub struct HoistedWrite {
    /// The ordinal of the insert that this write goes before.
    pub before: u32,
    pub part: usize,
    pub ordinal: u32,
}

/// The reordering for the part at index `turn`. The parts before it have committed, in that order. Their reorderings
/// are computed again, so that no state has to survive a restart.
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
            // If the document ends up on this shard, every delete on another shard must come before this insert.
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
            // The shard that had the document at first goes before the shards that the document passed through.
            departures.sort_by_key(|(_, writes)| writes[0].effect == Effect::Insert);
            for (part, writes) in departures {
                let ordinals = writes.iter().map(|write| write.ordinal);
                if part == turn {
                    moves.already_published.extend(ordinals);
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
