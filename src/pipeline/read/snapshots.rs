//! How the operations in the oplog change what snapshots owe.
//!
//! A checkpoint may hold such a change before it holds the operation. That is safe, because no copy goes on until the
//! stream has come that far again.

use tracing::info;

use super::Reader;
use crate::code::Code;
use crate::event::{Change, Event, Namespace, Timestamp};
use crate::failure::Result;
use crate::oplog::Operation;
use crate::pipeline::stop::rename_escapes_rule;
use crate::route::Rule;
use crate::snapshot::Wanted;

impl Reader<'_> {
    /// For a drop or a rename.
    #[cold]
    pub(super) fn redirect_snapshots(&mut self, event: &Event<'_>) -> Result<()> {
        let Event { id, namespace, change, .. } = event;
        let name = namespace.full_name();
        let was_being_copied = self.outlet.snapshots.copies().iter().any(|copy| copy.name == name);
        match change {
            // A replay owes no copy: it finds the documents in its dump.
            Change::Rename { .. } if self.temporary.is_some() => {}
            Change::Rename { to, .. } => self.note_rename([*namespace, *to], id.ts)?,
            _ if self.doubts_drops => self.note_rename([*namespace; 2], id.ts)?,
            _ => self.outlet.snapshots.note_drop(&name),
        }
        if was_being_copied {
            info!(
                code = %Code::SnapshotCollectionEnded,
                ns = namespace.full_name(),
                "the copy of {namespace} ends with its {}",
                change.operation()
            );
        }
        Ok(())
    }

    /// A failure leaves what is owed as it was, so the next run comes to the same decision unless its settings differ.
    pub(super) fn note_rename(
        &mut self,
        ends @ [_, target]: [Namespace<'_>; 2],
        at: Timestamp,
    ) -> Result<()> {
        let [from, to] = ends.map(Namespace::full_name);
        if self.outlet.publishes_inserts(target) {
            let filter = &self.settings.decoder.filter;
            if let Some(rule) = rule_left_behind(&self.settings.rules.list, ends)
                && self.outlet.snapshots.would_copy_after_rename(&from, &to, filter)
            {
                return Err(rename_escapes_rule(ends, at, &rule.collections));
            }
            self.outlet.snapshots.note_rename(&from, &to, at, filter);
        } else {
            self.outlet.snapshots.note_drop(&from);
            self.outlet.snapshots.note_drop(&to);
        }
        Ok(())
    }

    /// `cloneCollectionAsCapped` fills its target with inserts that are marked as a migration, and so give no events.
    /// A cluster does not have that command, and there the mark means that documents are only moving between shards.
    pub(super) fn clone_to_copy(&mut self, shard: usize, operation: &Operation<'_>) -> Option<Wanted> {
        let target = operation.silent_insert().filter(|_| self.outlet.standings[shard].shard.is_none())?;
        let name = self.outlet.publishes_inserts(target).then(|| target.full_name())?;
        (!self.outlet.snapshots.awaits_clone(&name)).then_some(Wanted::Capped(name))
    }
}

/// The rule that hides fields under the old name, unless the new name has such a rule too, or a bare one.
fn rule_left_behind<'r>(rules: &'r [Rule], [from, to]: [Namespace<'_>; 2]) -> Option<&'r Rule> {
    let of = |namespace| rules.iter().filter(move |rule| rule.collections.matches(namespace));
    // A pattern matches the name of a temporary collection only by chance.
    let hiding = of(from).find(|rule| rule.redacts() && !from.is_temporary())?;
    (!of(to).any(|rule| rule.redacts() || rule.is_bare())).then_some(hiding)
}
