//! Which changes in the stream, and which requests, make a sweep or a repair owed, and when a sweep is due.

use std::collections::BTreeMap;

use crate::code::Code;
use crate::config::{Format, OnDrop, Settings};
use crate::event::{CatalogChange, Change, DocumentKey, Event, Namespace, SourceEvent, Timestamp};
use crate::failure::{Failure, Result};
use crate::format::KeySchema;
use crate::format::key::RecordKey;
use crate::raw::Value;
use crate::sink::Route;
use crate::state::{
    Checkpoint, CollectionSelector, RecordKeyBytes, Repair, RepairKey, Snapshots, Sweep, SweepCause, Sweeps,
};

/// A checkpoint may hold what these changes owe before it holds the changes, since a sweep waits for the commit of the
/// whole batch.
pub fn owe_for_changes(
    settings: &Settings,
    events: &[SourceEvent<'_>],
    catalog_change: Option<&CatalogChange>,
    checkpoint: &mut Checkpoint,
) {
    match catalog_change {
        Some(CatalogChange::Drop { name, at } | CatalogChange::DropOrMove { name, at }) => {
            owe_unless_told(settings, name, SweepCause::Drop, *at, &mut checkpoint.sweeps);
        }
        Some(CatalogChange::Rename { from, at, .. }) => {
            owe_unless_told(settings, from, SweepCause::Rename, *at, &mut checkpoint.sweeps);
        }
        Some(CatalogChange::Clone { .. } | CatalogChange::ShardKey { .. }) | None => {}
    }
    let mut rekeyed = BTreeMap::<String, (Route, Repair)>::new();
    for SourceEvent { event, .. } in events {
        if matches!(event.change, Change::DropDatabase) {
            owe_for_database(settings, event, &mut checkpoint.sweeps);
        } else if settings.format != Format::Row && may_change_record_key(&event.change, settings.key) {
            let (route, repair) = rekeyed.entry(event.namespace.full_name()).or_insert_with_key(|name| {
                (
                    Route::new(settings, event.namespace),
                    Repair { since: event.id.ts, ..Repair::new(name.clone()) },
                )
            });
            repair.keys.extend(old_key(settings, route, event));
        }
    }
    for (name, (_, repair)) in
        rekeyed.into_iter().filter(|(_, (route, it))| route.is_mirror() && !it.keys.is_empty())
    {
        owe_repair(repair, checkpoint, name);
    }
}

/// A sweep follows the snapshots into its topics, so that the keys which survive are replaced, and not deleted first. In a
/// shared topic that takes in those of other collections, such as the new name after a rename.
pub fn waits_for_snapshots(sweep: &Sweep, settings: &Settings, snapshots: &Snapshots) -> bool {
    let may_share_topic = |name: Option<&str>| {
        name.zip(sweep.selector.name()).is_none_or(|(name, swept)| settings.share_topic(name, swept))
    };
    snapshots.precedes_sweep_of(&sweep.selector)
        || (settings.may_share_topics() && snapshots.pending_names().any(may_share_topic))
}

/// Too many keys for the checkpoint are mended by a snapshot and its sweep instead.
fn owe_repair(repair: Repair, checkpoint: &mut Checkpoint, name: String) {
    let bytes: usize = repair.keys.iter().map(RepairKey::stored_bytes).sum();
    if bytes <= Repair::MAX_BYTES && checkpoint.sweeps.has_room_for_repair() {
        checkpoint.sweeps.add_repair(repair);
    } else {
        checkpoint.snapshots.add_once(CollectionSelector::Named(name), None);
    }
}

/// For `optail verify --repair`.
pub fn request_repair(settings: &Settings, repair: Repair, sweeps: &mut Sweeps) -> Result<()> {
    let namespace = Namespace::parse(repair.collection.as_bytes());
    if !settings.decoder.filter.watches(namespace) || !Route::new(settings, namespace).is_mirror() {
        let cause = format!("the daemon does not publish both the inserts and the deletes of {namespace}");
        let failure = Failure::usage(Code::VerifyUnsupported, cause, "give verify the daemon's own settings");
        return Err(failure.with_ns(namespace.full_name()));
    }
    if !sweeps.has_room_for_repair() {
        return Err(Failure::transient(
            Code::DaemonBusy,
            "the daemon is busy with earlier repairs",
            "try again",
        ));
    }
    sweeps.add_repair(repair);
    Ok(())
}

/// A topic that gets partial updates cannot be compacted. Of any other, only the sweep itself can tell.
fn owe_unless_told(settings: &Settings, name: &str, cause: SweepCause, time: Timestamp, sweeps: &mut Sweeps) {
    let route = Route::new(settings, Namespace::parse(name.as_bytes()));
    let operation = if cause == SweepCause::Drop { "drop" } else { "rename" };
    if settings.on_drop == OnDrop::Mirror
        && settings.decoder.filter.watches(route.namespace())
        && route.is_mirror()
        && !(route.tells_of(operation) && route.destination.gets_partial_updates)
    {
        sweeps.owe(CollectionSelector::Named(name.to_owned()), cause, time);
    }
}

/// Each of the database's collections has had a drop of its own, unless that lay before the stream's start or in a gap.
#[cold]
fn owe_for_database(settings: &Settings, event: &Event<'_>, sweeps: &mut Sweeps) {
    let is_told = settings.tells_of_every_drop() && settings.images.leaves_partial_updates();
    if let Ok(all) = event.namespace.full_name().parse()
        && settings.on_drop == OnDrop::Mirror
        && !is_told
    {
        sweeps.owe(CollectionSelector::Matching(vec![all]), SweepCause::Drop, event.id.ts);
    }
}

/// MongoDB lets an `_id` become an equal value of another type, such as `7.0` for `7`, and lets a shard key change.
/// Neither changes the key of a row.
#[inline]
fn may_change_record_key(change: &Change<'_>, kind: RecordKey) -> bool {
    let (Change::Replace { key, .. } | Change::Update { key, .. }) = *change else { return false };
    let changes = |field: &[u8]| match change {
        Change::Update { description, .. } => {
            let mut paths = description.updated().map(|(path, _)| path).chain(description.removed());
            paths.any(|path| lies_within(path, field) || lies_within(field, path))
        }
        _ => change.document().and_then(|document| document.at(field)) != value_in(key, field),
    };
    match key {
        DocumentKey::Fields(fields) if kind == RecordKey::DocumentKey => {
            fields.fields().flatten().any(|(name, _)| changes(name))
        }
        _ => changes(b"_id"),
    }
}

fn value_in<'a>(key: DocumentKey<'a>, field: &[u8]) -> Option<Value<'a>> {
    match key {
        DocumentKey::Fields(fields) => {
            fields.fields().flatten().find(|(name, _)| *name == field).map(|(_, it)| it)
        }
        DocumentKey::Id(id) => Some(id),
    }
}

#[inline]
fn lies_within(path: &[u8], outer: &[u8]) -> bool {
    matches!(path.strip_prefix(outer), Some([] | [b'.', ..]))
}

/// `None` if the record key is known to stay as it is, as when a 32-bit `_id` becomes a 64-bit one.
fn old_key(settings: &Settings, route: &Route, event: &Event<'_>) -> Option<RepairKey> {
    let written = |event: &Event<'_>| {
        let mut key = Vec::new();
        route.key.write(&mut key, event, KeySchema::default()).ok().map(|()| key)
    };
    let id = event.change.document().filter(|_| settings.key == RecordKey::Id).and_then(|it| it.at(b"_id"));
    let renamed = id.map(|id| Event { change: Change::Delete { key: DocumentKey::Id(id) }, ..*event });
    let old = written(event).filter(|old| renamed.as_ref().and_then(written).as_ref() != Some(old))?;
    Some(RepairKey { key: RecordKeyBytes(old), partitions: None, is_shared: false })
}
