//! The snapshots that make up for a shard whose joining the stream has not seen, as no change stream shows that.
//!
//! The databases that the shard has brought along have no events. And a stream that resumes from before the joining also
//! reads what the shard did until then, under names that the cluster may use too. MongoDB adds no shard that has a
//! database of the cluster's, so any such events end in a drop.

use std::collections::BTreeSet;

use tracing::info;

use crate::code::Code;
use crate::event::{Change, SourceEvent, Timestamp};
use crate::state::{Checkpoint, CollectionSelector};

/// The `checkpoint` has the shards as they are `now`, and had those that were `known`.
pub fn note_added_shards(checkpoint: &mut Checkpoint, known: &BTreeSet<String>, now: Timestamp) {
    for added in checkpoint.shard_names().unwrap_or_default().difference(known) {
        info!(code = %Code::ShardAdded, shard = added, "shard {added:?} was added; its own databases get a snapshot");
        checkpoint.snapshots.add(CollectionSelector::OfShard(added.clone()));
        checkpoint.shard_added_by = Some(now);
    }
}

/// A drop or a rename that may be such a shard's has its database published again.
pub fn note_doubtful_drops(checkpoint: &mut Checkpoint, events: &[SourceEvent<'_>]) {
    let Some(added_by) = checkpoint.shard_added_by else { return };
    for SourceEvent { event, .. } in events.iter().take_while(|it| it.event.id.ts <= added_by) {
        if matches!(event.change, Change::Drop | Change::DropDatabase | Change::Rename { .. })
            && let Ok(database) = event.namespace.database().full_name().parse()
        {
            checkpoint.snapshots.add_once(CollectionSelector::Matching(vec![database]), None);
        }
    }
    if checkpoint.reached() >= added_by {
        checkpoint.shard_added_by = None;
    }
}
