//! How the operations in the oplog change what snapshots owe.
//!
//! A checkpoint may hold such a change before it holds the operation. That is safe, because no copy goes on until the
//! stream has come that far again.

use tracing::{info, warn};

use super::Reader;
use crate::event::{Change, Event, Namespace, Timestamp};
use crate::oplog::Operation;
use crate::snapshot::Wanted;

impl Reader<'_> {
    /// For a drop or a rename.
    #[cold]
    pub(super) fn redirect_snapshots(&mut self, event: &Event<'_>, is_replay: bool) {
        let Event { id, namespace, change, .. } = event;
        let (snapshots, name) = (&mut self.outlet.snapshots, namespace.full_name());
        if snapshots.copies().iter().any(|copy| copy.name == name) {
            info!("the copy of {namespace} ends with its {}", change.operation());
        }
        match change {
            Change::Rename { to, .. } if is_replay && namespace.is_temporary() => warn!(
                "a command such as $out replaced {to} (event {id}), and a replay cannot publish its new documents; \
                 copy them from the server with `optail snapshot`"
            ),
            Change::Rename { to, .. } => self.note_rename([*namespace, *to], id.ts),
            _ if self.doubts_drops => self.note_rename([*namespace; 2], id.ts),
            _ => snapshots.note_drop(&name),
        }
    }

    pub(super) fn note_rename(&mut self, ends @ [_, target]: [Namespace<'_>; 2], at: Timestamp) {
        let [from, to] = ends.map(Namespace::full_name);
        if self.publishes_inserts(target) {
            self.outlet.snapshots.note_rename(&from, &to, at, &self.settings.decoder.filter);
        } else {
            self.outlet.snapshots.note_drop(&from);
            self.outlet.snapshots.note_drop(&to);
        }
    }

    /// `cloneCollectionAsCapped` fills its target with inserts that are marked as a migration, and so give no events.
    /// A cluster does not have that command, and there the mark means that documents are only moving between shards.
    pub(super) fn clone_to_copy(&mut self, shard: usize, operation: &Operation<'_>) -> Option<Wanted> {
        let target = operation.silent_insert().filter(|_| self.outlet.standings[shard].shard.is_none())?;
        let name = self.publishes_inserts(target).then(|| target.full_name())?;
        (!self.outlet.snapshots.awaits_clone(&name)).then_some(Wanted::Capped(name))
    }

    /// Otherwise no copy is owed, and the account need not be able to read the collection.
    fn publishes_inserts(&mut self, namespace: Namespace<'_>) -> bool {
        self.settings.decoder.filter.watches(namespace)
            && self.outlet.route_of(namespace).plan.keeps("insert")
    }
}
