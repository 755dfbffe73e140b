//! Inserts, replacements and deletes, alone and in batches.

use anyhow::Result;
use bson::{DateTime, doc};
use mongodb::options::{DeleteOneModel, InsertOneModel, UpdateOneModel, WriteModel};

use super::{ANY, DATABASE, Form, Workload, values};
use crate::{Wait, wait_until};

pub(super) const FORMS: &[Form] = &[
    ("insert", ANY, |load| load.stored(doc! {}).map(drop)),
    ("retryable insertMany", ANY, |load| {
        Ok(load.collection().insert_many(load.new_documents()).wait().map(drop)?)
    }),
    ("plain insertMany", ANY, plain_insert_many),
    ("upsert", ANY, upsert),
    ("replace", ANY, replace),
    ("delete", ANY, delete),
    ("updateMany and deleteMany", ANY, update_and_delete_many),
    ("findAndModify", ANY, find_and_modify),
    ("bulkWrite", (8, 0), bulk_write),
    ("capped eviction", ANY, capped_eviction),
    ("TTL expiry", ANY, ttl_expiry),
    ("clustered collection", (6, 0), clustered),
    ("time series", ANY, time_series),
    // Older change streams leave these writes out.
    ("applyOps", (7, 0), apply_ops),
];

fn plain_insert_many(load: &mut Workload) -> Result<()> {
    let insert = doc! { "insert": load.collection().name(), "documents": load.new_documents() };
    load.command(insert)
}

fn upsert(load: &mut Workload) -> Result<()> {
    let key = doc! { "_id": load.unused_name() };
    let update = doc! { "$set": { "v": values::value(&mut load.rng, 2) } };
    Ok(load.collection().update_one(key, update).upsert(true).wait().map(drop)?)
}

fn replace(load: &mut Workload) -> Result<()> {
    let (collection, key) = load.stored(doc! { "old": true })?;
    Ok(collection.replace_one(key, values::document(&mut load.rng, 3)).wait().map(drop)?)
}

fn delete(load: &mut Workload) -> Result<()> {
    let (collection, key) = load.stored(doc! {})?;
    Ok(collection.delete_one(key).wait().map(drop)?)
}

fn update_and_delete_many(load: &mut Workload) -> Result<()> {
    let (collection, group) = (load.collection(), load.unused_name());
    let documents = (0..25).map(|n| doc! { "_id": format!("{group}-{n}"), "group": &group });
    collection.insert_many(documents).wait()?;
    collection.update_many(doc! { "group": &group }, doc! { "$inc": { "n": 1 } }).wait()?;
    Ok(collection.delete_many(doc! { "group": &group }).wait().map(drop)?)
}

fn find_and_modify(load: &mut Workload) -> Result<()> {
    let (collection, key) = load.stored(doc! {})?;
    collection.find_one_and_update(key.clone(), doc! { "$inc": { "n": 1 } }).wait()?;
    collection.find_one_and_replace(key.clone(), doc! { "replaced": true }).wait()?;
    Ok(collection.find_one_and_delete(key).wait().map(drop)?)
}

fn bulk_write(load: &mut Workload) -> Result<()> {
    let (collection, key) = load.stored(doc! {})?;
    let namespace = collection.namespace();
    let mut models: Vec<WriteModel> = Vec::new();
    for document in load.new_documents() {
        models.push(
            InsertOneModel::builder()
                .namespace(load.collection().namespace())
                .document(document)
                .build()
                .into(),
        );
    }
    let update = UpdateOneModel::builder().namespace(namespace.clone()).filter(key.clone());
    models.push(update.update(doc! { "$set": { "bulk": 1 } }).build().into());
    models.push(DeleteOneModel::builder().namespace(namespace).filter(key).build().into());
    Ok(load.replica_set.client.bulk_write(models).wait().map(drop)?)
}

fn capped_eviction(load: &mut Workload) -> Result<()> {
    let name = load.unused_name();
    load.command(doc! { "create": &name, "capped": true, "size": 4096, "max": 2 })?;
    (0..5).try_for_each(|id| load.command(doc! { "insert": &name, "documents": [{ "_id": id }] }))
}

fn ttl_expiry(load: &mut Workload) -> Result<()> {
    let index = doc! { "key": { "at": 1 }, "name": "ttl", "expireAfterSeconds": 0 };
    load.command(doc! { "createIndexes": "expiring", "indexes": [index] })?;
    let collection = load.replica_set.collection(DATABASE, "expiring");
    collection
        .insert_many((0..15).map(|_| doc! { "_id": load.next_serial(), "at": DateTime::MIN }))
        .wait()?;
    wait_until("documents to expire", || Ok(collection.count_documents(doc! {}).wait()? == 0))
}

fn clustered(load: &mut Workload) -> Result<()> {
    let name = load.unused_name();
    load.command(doc! { "create": &name, "clusteredIndex": { "key": { "_id": 1 }, "unique": true } })?;
    let collection = load.replica_set.collection(DATABASE, &name);
    collection.insert_many([doc! { "_id": 1 }, doc! { "_id": "two" }]).wait()?;
    collection.update_one(doc! { "_id": 1 }, doc! { "$set": { "v": 1 } }).wait()?;
    Ok(collection.delete_one(doc! { "_id": "two" }).wait().map(drop)?)
}

fn time_series(load: &mut Workload) -> Result<()> {
    let name = load.unused_name();
    load.command(doc! { "create": &name, "timeseries": { "timeField": "at" } })?;
    for second in 0..3 {
        load.command(
            doc! { "insert": &name, "documents": [{ "at": DateTime::from_millis(second * 1000) }] },
        )?;
    }
    load.command(doc! { "drop": name })
}

fn apply_ops(load: &mut Workload) -> Result<()> {
    let (collection, key) = load.stored(doc! {})?;
    let namespace = collection.namespace().to_string();
    let insert = doc! { "op": "i", "ns": &namespace, "o": load.new_document() };
    load.replica_set.admin(doc! { "applyOps": [insert, { "op": "d", "ns": namespace, "o": key }] }).map(drop)
}
