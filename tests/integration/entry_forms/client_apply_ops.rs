//! Before 7.0 the server logs a client's `applyOps` as it was sent. The consumer must get what was stored.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use bson::{Bson, Document, doc};
use futures_util::TryStreamExt;
use optail::{ChangeEvent, apply_update};
use xtask::Wait;
use xtask::servers::{MONGODB_VERSIONS, ReplicaSet, ReplicaSetPlan};

use crate::fixtures::{Stream, operations};

/// Documents by `_id`, for each collection that has any.
type Database = BTreeMap<String, BTreeMap<String, Document>>;

fn uuid(replica_set: &ReplicaSet, database: &str, collection: &str) -> Result<Bson> {
    replica_set.command(database, doc! { "create": collection })?;
    let listing =
        replica_set.client.database(database).list_collections().filter(doc! { "name": collection }).wait();
    Ok(listing?.try_next().wait()?.and_then(|it| it.info.uuid).context("it has no UUID")?.into())
}

fn apply_ops(replica_set: &ReplicaSet, operations: &[Document]) -> Result<()> {
    replica_set.admin(doc! { "applyOps": operations, "writeConcern": { "w": "majority" } }).map(drop)
}

fn stored(replica_set: &ReplicaSet, database: &str) -> Result<Database> {
    let mut stored = Database::new();
    for name in replica_set.client.database(database).list_collection_names().wait()? {
        for document in
            replica_set.collection(database, &name).find(doc! {}).wait()?.try_collect::<Vec<_>>().wait()?
        {
            let key = doc! { "_id": document.get("_id") }.to_string();
            stored.entry(name.clone()).or_default().insert(key, document);
        }
    }
    Ok(stored)
}

fn consume(output: &str) -> Result<Database> {
    let mut held = Database::new();
    for line in output.lines() {
        let event: ChangeEvent = serde_json::from_str(line)?;
        let (name, key) =
            (event.change().ns.coll.clone().unwrap_or_default(), event.change().document_key.to_string());
        let collection = held.entry(name).or_default();
        match event {
            ChangeEvent::Insert(change) | ChangeEvent::Replace(change) => {
                collection.insert(key, change.full_document.context("it has no document")?);
            }
            ChangeEvent::Update(_, update) => apply_update(
                collection.get_mut(&key).with_context(|| format!("a bare update: {line}"))?,
                &update,
            )?,
            ChangeEvent::Delete(_) => drop(collection.remove(&key)),
            ChangeEvent::Drop(_) => collection.clear(),
            ChangeEvent::Rename(_, to) => {
                let documents = std::mem::take(collection);
                held.insert(to.coll.unwrap_or_default(), documents);
            }
            _ => bail!("no such write was made: {line}"),
        }
    }
    held.retain(|_, documents| !documents.is_empty());
    Ok(held)
}

fn updates_that_create_their_document(replica_set: &ReplicaSet) -> Result<()> {
    let stream = Stream::on(replica_set)?;
    let ns = stream.namespace();
    let update = |id: i32, change| doc! { "op": "u", "ns": &ns, "o2": { "_id": id }, "o": change };
    let diff = || doc! { "$v": 2, "diff": { "i": { "a": { "b": 1 } } } };
    stream.items.insert_one(doc! { "_id": 0, "kept": true }).wait()?;
    apply_ops(replica_set, &[update(0, diff()), update(1, diff())])?;
    // These fit only the document as it was then.
    stream.items.update_one(doc! { "_id": 1 }, doc! { "$set": { "a.b": 2 } }).wait()?;
    stream.items.update_one(doc! { "_id": 1 }, doc! { "$set": { "a": 3 } }).wait()?;
    apply_ops(replica_set, &[update(2, doc! { "$inc": { "n": 1 } }), update(3, doc! { "_id": 4 })])?;
    apply_ops(replica_set, &[update(5, diff()), doc! { "op": "d", "ns": &ns, "o": { "_id": 5 } }])?;
    apply_ops(replica_set, &[doc! { "op": "d", "ns": &ns, "o": { "_id": 4, "ignored": 1 } }])?;
    apply_ops(
        replica_set,
        &[doc! { "op": "i", "ns": &ns, "o": { "_id": 6 }, "o2": { "_id": 7 }, "fromMigrate": true }],
    )?;
    let nested = |operation| doc! { "op": "c", "ns": "admin.$cmd", "o": { "applyOps": [operation] } };
    apply_ops(
        replica_set,
        &[nested(update(8, diff())), nested(nested(update(9, doc! { "$inc": { "n": 1 } })))],
    )?;

    assert_eq!(consume(&stream.optail.catch_up(&[])?.output()?)?, stored(replica_set, &stream.name)?);
    Ok(())
}

fn updates_under_a_rule_without_replacements(replica_set: &ReplicaSet) -> Result<()> {
    let stream = Stream::on(replica_set)?
        .with_settings("[[rule]]\ncollection = 'DB.items'\noperations = ['insert', 'update', 'delete']")?;
    let ns = stream.namespace();
    let update = |id: i32, change| doc! { "op": "u", "ns": &ns, "o2": { "_id": id }, "o": change };
    let diff = || doc! { "$v": 2, "diff": { "u": { "k": 9 } } };
    stream.items.insert_one(doc! { "_id": 0, "k": 1, "kept": true }).wait()?;
    for operation in [update(0, diff()), update(1, diff()), update(0, doc! { "$inc": { "k": 1 } })] {
        apply_ops(replica_set, &[operation])?;
    }

    let run = stream.optail.catch_up(&[])?;
    assert_eq!(operations(&run.events()?), ["insert", "update", "insert", "insert"]);
    assert_eq!(run.events()?[1]["updateDescription"]["updatedFields"], serde_json::json!({ "k": 9 }));
    assert_eq!(consume(&run.output()?)?, stored(replica_set, &stream.name)?);
    Ok(())
}

fn writes_whose_uuid_is_of_another_collection(replica_set: &ReplicaSet) -> Result<()> {
    let stream = Stream::on(replica_set)?;
    let (database, private) = (&stream.name, &format!("private_{}", stream.name));
    let full = |collection: &str| format!("{database}.{collection}");
    let insert =
        |ns: &str, uuid: &Bson, id: i32| doc! { "op": "i", "ns": ns, "ui": uuid, "o": { "_id": id } };
    let rename = |from, to| {
        replica_set.admin(doc! { "renameCollection": full(from), "to": full(to), "dropTarget": true })
    };
    let [items, orders, drafts, old] =
        ["items", "orders", "drafts", "old"].map(|name| uuid(replica_set, database, name));
    let (items, orders, drafts, old, keys) =
        (items?, orders?, drafts?, old?, uuid(replica_set, private, "keys")?);

    apply_ops(replica_set, &[insert(&full("items"), &orders, 1), insert(&full("items"), &keys, 2)])?;
    // The server's filter must let it through, though its `ns` is not watched.
    apply_ops(replica_set, &[insert(&format!("{private}.keys"), &items, 3)])?;
    // These collections have other names, or none, by the time that optail asks.
    apply_ops(replica_set, &[insert(&full("items"), &drafts, 4), insert(&full("items"), &old, 5)])?;
    apply_ops(
        replica_set,
        &[doc! { "op": "u", "ns": full("drafts"), "o2": { "_id": 6 }, "o": { "$set": { "n": 1 } } }],
    )?;
    rename("drafts", "old")?;
    apply_ops(replica_set, &[insert(&full("items"), &drafts, 7)])?;
    apply_ops(replica_set, &[insert(&full("items"), &uuid(replica_set, database, "scratch")?, 8)])?;
    replica_set.collection(database, "scratch").drop().wait()?;

    let run = stream.optail.catch_up(&[])?;
    assert_eq!(consume(&run.output()?)?, stored(replica_set, database)?);
    let written = run.events()?.into_iter().filter(|event| event["documentKey"].is_object());
    let places = written.map(|event| format!("{} {}", event["documentKey"]["_id"], event["ns"]["coll"]));
    assert_eq!(
        Vec::from_iter(places).join(", ").replace('"', ""),
        "1 orders, 3 items, 4 drafts, 5 old, 6 drafts, 7 old, 8 scratch, 4 old, 6 old, 7 old"
    );
    Ok(())
}

#[test]
fn the_consumer_gets_what_an_update_stored() -> Result<()> {
    MONGODB_VERSIONS[..2].iter().try_for_each(|version| {
        let replica_set = ReplicaSetPlan { version, ..ReplicaSetPlan::of(1) }.start()?;
        updates_that_create_their_document(&replica_set)?;
        updates_under_a_rule_without_replacements(&replica_set)
    })
}

#[test]
fn a_write_is_published_for_the_collection_that_has_its_uuid() -> Result<()> {
    MONGODB_VERSIONS[..2].iter().try_for_each(|version| {
        writes_whose_uuid_is_of_another_collection(
            &ReplicaSetPlan { version, ..ReplicaSetPlan::of(1) }.start()?,
        )
    })
}

#[test]
fn an_account_that_may_not_look_up_the_uuid_stops_only_at_a_watched_name() -> Result<()> {
    let replica_set = ReplicaSetPlan { version: MONGODB_VERSIONS[1], ..ReplicaSetPlan::of(1) }.start()?;
    let stream = Stream::on(&replica_set)?;
    stream.insert(0..1)?;
    replica_set.command("other", doc! { "create": "items" })?;
    let refuse_listings = |mode: &str| {
        let refusal = doc! { "failCommands": ["listCollections"], "errorCode": 13, "appName": "optail" };
        replica_set.admin(doc! { "configureFailPoint": "failCommand", "mode": mode, "data": refusal })
    };
    refuse_listings("alwaysOn")?;
    apply_ops(&replica_set, &[doc! { "op": "i", "ns": "other.items", "o": { "_id": 1 } }])?;
    assert_eq!(operations(&stream.optail.catch_up(&[])?.events()?), ["insert"]);

    apply_ops(&replica_set, &[doc! { "op": "i", "ns": stream.namespace(), "o": { "_id": 1 } }])?;
    stream.optail.spawn(&["--until", "now"])?.fails_with(
        1,
        "mongodb-unauthorized",
        &["applyOps", "listCollections"],
    )?;
    refuse_listings("off")?;
    assert_eq!(operations(&stream.optail.catch_up(&[])?.events()?), ["insert"]);
    Ok(())
}
