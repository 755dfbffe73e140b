//! How the changes in the stream start, end and extend snapshots.

use tracing::{info, warn};

use crate::code::Code;
use crate::config::Settings;
use crate::event::{CatalogChange, Event, Namespace, Pattern, SourceEvent, Timestamp};
use crate::failure::{Failure, Result};
use crate::route::{Duty, Rule};
use crate::state::{CollectionSelector, Snapshots};

/// A failure leaves `snapshots` as they were, so the next run comes to the same decision unless its settings differ.
pub fn apply_catalog_change(
    change: &CatalogChange,
    settings: &Settings,
    snapshots: &mut Snapshots,
) -> Result<()> {
    let (name, operation) = match change {
        CatalogChange::Clone { name } => {
            if settings.publishes_inserts(Namespace::parse(name.as_bytes())) && !snapshots.awaits_clone(name)
            {
                snapshots.add(CollectionSelector::Capped(name.clone()));
            }
            return Ok(());
        }
        // Its snapshot is one of every shard, which only the coordinator can ask for.
        CatalogChange::ShardKey { .. } => return Ok(()),
        CatalogChange::Drop { name, .. } | CatalogChange::DropOrMove { name, .. } => (name, "drop"),
        CatalogChange::Rename { from, .. } => (from, "rename"),
    };
    let was_running = snapshots.running().iter().any(|snapshot| snapshot.name == *name);
    match change {
        CatalogChange::Rename { to, at, .. } => apply_rename([name, to], *at, settings, snapshots)?,
        // If the collection has only moved, consumers that were told of a drop need its documents again.
        CatalogChange::DropOrMove { at, .. } => apply_rename([name, name], *at, settings, snapshots)?,
        _ => snapshots.note_drop(name),
    }
    if was_running {
        let namespace = Namespace::parse(name.as_bytes());
        info!(code = %Code::SnapshotCollectionEnded, ns = name, "the snapshot of {namespace} ends with its {operation}");
    }
    Ok(())
}

/// Notes the documents that must be read again, because a change of their shard key may carry them behind a scan.
///
/// A checkpoint may hold such a note before it holds the change. That only makes the snapshot read more.
pub fn note_key_changes(events: &[SourceEvent<'_>], snapshots: &mut Snapshots) {
    if !snapshots.is_busy() {
        return;
    }
    for SourceEvent { event: Event { namespace, change, .. }, .. } in events {
        if snapshots.note_change(*namespace, change) {
            warn!(
                code = %Code::SnapshotRestarted,
                ns = namespace.full_name(),
                "too many shard keys in {namespace} have changed under its snapshot, which starts again"
            );
        }
    }
}

fn apply_rename(
    [from, to]: [&str; 2],
    at: Timestamp,
    settings: &Settings,
    snapshots: &mut Snapshots,
) -> Result<()> {
    let ends @ [_, target] = [from, to].map(|name| Namespace::parse(name.as_bytes()));
    if !settings.publishes_inserts(target) {
        snapshots.note_drop(from);
        snapshots.note_drop(to);
        return Ok(());
    }
    if let Some(rule) = rule_left_behind(&settings.rules.list, ends) {
        return Err(rename_escapes_rule(ends, at, &rule.collections));
    }
    snapshots.note_rename(from, to, at);
    Ok(())
}

/// A rule that hides fields or documents under the old name, unless the new name has a rule of that kind too, or a bare one.
fn rule_left_behind<'r>(rules: &'r [Rule], [from, to]: [Namespace<'_>; 2]) -> Option<&'r Rule> {
    let of = |namespace| rules.iter().filter(move |rule| rule.collections.matches(namespace));
    // A pattern matches the name of a temporary collection only by chance.
    Duty::HIDING.into_iter().filter(|_| !from.is_temporary()).find_map(|duty| {
        let hiding = of(from).find(|rule| rule.has(duty))?;
        (!of(to).any(|rule| rule.has(duty) || rule.is_bare())).then_some(hiding)
    })
}

fn rename_escapes_rule([from, to]: [Namespace<'_>; 2], at: Timestamp, rule: &Pattern) -> Failure {
    Failure::usage(
        Code::RenameEscapesRule,
        format!(
            "{from} was renamed to {to} at {at}, and a snapshot under that name would publish what the rule \
             for {:?} hides",
            rule.as_str()
        ),
        format!(
            "give {to} a [[rule]] that hides it too, or --exclude it, or publish it as it is by adding a [[rule]] with \
             nothing but collection = {to}; all that came before the rename is delivered"
        ),
    )
    .with_ns(from.full_name())
}
