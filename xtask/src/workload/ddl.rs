//! Commands on collections, indexes, views and databases.
//!
//! Those that work through a temporary collection, such as `$out`, are not here: optail departs from the change stream
//! for them, and they have tests of their own.

use anyhow::Result;
use bson::doc;

use super::{ANY, DATABASE, Form, Workload};
use crate::Wait;

pub(super) const FORMS: &[Form] = &[
    ("create, collMod and drop", ANY, create_modify_drop),
    ("indexes", ANY, indexes),
    ("view", ANY, view),
    ("rename", ANY, rename),
    ("dropDatabase", ANY, drop_database),
];

fn filled_collection(load: &mut Workload) -> Result<String> {
    let name = load.unused_name();
    load.replica_set.collection(DATABASE, &name).insert_many(load.new_documents()).wait()?;
    Ok(name)
}

fn create_modify_drop(load: &mut Workload) -> Result<()> {
    let name = load.unused_name();
    load.command(
        doc! { "create": &name, "validator": { "n": { "$gt": 0 } }, "collation": { "locale": "fr" } },
    )?;
    load.command(doc! { "collMod": &name, "validationLevel": "moderate" })?;
    load.command(doc! { "drop": name })
}

fn indexes(load: &mut Workload) -> Result<()> {
    let indexes = [
        doc! { "key": { "x": 1 }, "name": "x", "expireAfterSeconds": 1000 },
        doc! { "key": { "y": -1, "z": 1 }, "name": "yz", "sparse": true },
    ];
    // On an empty collection there is no build, and the entries differ.
    for name in [load.unused_name(), filled_collection(load)?] {
        load.command(doc! { "createIndexes": &name, "indexes": indexes.to_vec() })?;
        load.command(
            doc! { "collMod": &name, "index": { "name": "x", "expireAfterSeconds": 2000, "hidden": true } },
        )?;
        load.command(doc! { "dropIndexes": &name, "index": "*" })?;
    }
    Ok(())
}

fn view(load: &mut Workload) -> Result<()> {
    let name = load.unused_name();
    load.command(doc! { "create": &name, "viewOn": "orders", "pipeline": [{ "$match": { "a": 1 } }] })?;
    load.command(doc! { "collMod": &name, "viewOn": "people", "pipeline": [] })?;
    load.command(doc! { "drop": name })
}

fn rename(load: &mut Workload) -> Result<()> {
    let [source, free, taken] = [filled_collection(load)?, load.unused_name(), filled_collection(load)?]
        .map(|name| format!("{DATABASE}.{name}"));
    load.replica_set.admin(doc! { "renameCollection": source, "to": &free })?;
    load.replica_set.admin(doc! { "renameCollection": free, "to": taken, "dropTarget": true }).map(drop)
}

fn drop_database(load: &mut Workload) -> Result<()> {
    load.replica_set.collection("elsewhere", "filled").insert_many(load.new_documents()).wait()?;
    load.replica_set.command("elsewhere", doc! { "create": "view", "viewOn": "filled", "pipeline": [] })?;
    load.replica_set.command("elsewhere", doc! { "dropDatabase": 1 }).map(drop)
}
