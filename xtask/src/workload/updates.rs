//! Updates, chosen so that every shape of diff appears.

use anyhow::Result;
use bson::{Bson, Document, bson, doc};
use rand::Rng;
use rand::seq::IndexedRandom;

use super::{ANY, COLLECTIONS, DATABASE, Form, Workload, values};
use crate::Wait;

pub(super) const FORMS: &[Form] = &[
    ("operators", ANY, operators),
    ("pipelines", ANY, pipelines),
    ("odd field names", ANY, odd_names),
    ("random edits", ANY, random_edits),
];

/// The server logs a pipeline as a diff only if that is smaller than the document.
fn padding() -> String {
    "padding ".repeat(200)
}

/// Applies each update, or pipeline, to its own copy of the document.
fn update_fresh_documents(
    load: &mut Workload,
    document: &Document,
    updates: impl IntoIterator<Item = Bson>,
) -> Result<()> {
    updates.into_iter().try_for_each(|update| {
        let (collection, key) = load.stored(document.clone())?;
        load.command(doc! { "update": collection.name(), "updates": [{ "q": key, "u": update }] })
    })
}

fn sample() -> Document {
    doc! {
        "count": 1,
        "nested": { "x": 1, "y": { "z": 2, "padding": padding() }, "0": { "k": 1 } },
        "list": [padding(), 2, 3, 4, 5],
        "rows": [{ "k": 1, "tags": [padding(), "b", "c"] }, { "k": 2, "tags": [] }],
    }
}

fn operators(load: &mut Workload) -> Result<()> {
    let value = values::value(&mut load.rng, 2);
    let updates = [
        bson!({ "$set": { "count": value.clone(), "fresh": value.clone() } }),
        bson!({ "$set": { "nested.y.z": value.clone() }, "$unset": { "nested.x": 1, "count": 1 } }),
        bson!({ "$set": { "absent.parent.leaf": value.clone() } }),
        bson!({ "$set": { "list.1": value.clone(), "rows.0.tags.2": "z", "nested.0.k": 2 } }),
        bson!({ "$set": { "list.12": value.clone() } }),
        bson!({ "$set": { "rows.$[].k": value.clone() } }),
        bson!({ "$unset": { "list.2": 1, "rows.1.k": 1 } }),
        bson!({ "$push": { "list": value, "rows.1.tags": "first" } }),
        bson!({ "$push": { "list": { "$each": [7, 8], "$position": 0, "$slice": 4 } } }),
        bson!({ "$addToSet": { "list": 9 }, "$inc": { "count": 0.5 }, "$mul": { "nested.x": 3 } }),
        bson!({ "$pull": { "list": 3 }, "$pop": { "rows": 1 } }),
        bson!({ "$rename": { "count": "nested.count", "nested.x": "x" } }),
        bson!({ "$currentDate": { "at": true, "ts": { "$type": "timestamp" } } }),
        bson!({ "$set": { "count": 1 } }),
    ];
    update_fresh_documents(load, &sample(), updates)
}

fn pipelines(load: &mut Workload) -> Result<()> {
    let first_row = bson!({ "$first": "$rows" });
    let shorter_tags =
        bson!({ "$mergeObjects": [first_row, { "tags": { "$slice": [{ "$first": "$rows.tags" }, 2] } }] });
    let pipelines = [
        bson!([{ "$set": { "list": { "$slice": ["$list", 2] } } }]),
        bson!([{ "$set": { "list": { "$concatArrays": [{ "$slice": ["$list", 1] }, ["changed"]] } } }]),
        bson!([{ "$set": { "rows": [shorter_tags] } }]),
        bson!([{ "$unset": ["count", "nested.x"] }, { "$set": { "count": 2 } }]),
        bson!([{ "$project": { "count": 1 } }]),
    ];
    update_fresh_documents(load, &sample(), pipelines)
}

fn odd_names(load: &mut Workload) -> Result<()> {
    let version = |n: i32, list: &[i32]| {
        let mut list: Vec<Bson> = list.iter().map(Bson::from).collect();
        list.insert(0, padding().into());
        let inner = doc! { "padding": padding(), "": n, "$d": n, "7": n, "x.y": n, "007": n, "l.ist": list };
        doc! { "padding": padding(), "p.q": n, "p": { "padding": padding(), "q": n + 1 }, "5": inner.clone(), "": inner }
    };
    let mut emptied = version(1, &[1, 2]);
    emptied.remove("p.q");
    for after in [version(2, &[1]), version(1, &[1, 3, 4]), emptied] {
        let (collection, key) = load.stored(version(1, &[1, 2]))?;
        collection.update_one(key, vec![replace_with(after)]).wait()?;
    }

    // Random edits give such paths too, but how many depends on the seed.
    let (collection, id) = (load.replica_set.collection(DATABASE, COLLECTIONS[0]), load.unused_name());
    collection.insert_one(doc! { "_id": &id, "nested": { "0": { "k": 0 } } }).wait()?;
    for k in 1..=3 {
        collection.update_one(doc! { "_id": &id }, doc! { "$set": { "nested.0.k": k } }).wait()?;
    }
    Ok(())
}

/// Lets the server work out the diff between two random versions of a document.
fn random_edits(load: &mut Workload) -> Result<()> {
    let mut tree = tree(&mut load.rng, 3);
    let (collection, key) = load.stored(doc! { "tree": tree.clone() })?;
    for _ in 0..20 {
        edit(&mut load.rng, &mut tree);
        collection.update_one(key.clone(), vec![replace_with(doc! { "tree": tree.clone() })]).wait()?;
    }
    Ok(())
}

fn replace_with(fields: Document) -> Document {
    doc! { "$replaceWith": { "$mergeObjects": [{ "_id": "$_id" }, { "$literal": fields }] } }
}

fn tree(rng: &mut impl Rng, depth: u32) -> Bson {
    const NAMES: [&str; 8] = ["a", "b", "0", "1", "a.b", "u", "s1", "l"];
    match (depth, rng.random::<bool>()) {
        (0, true) => "a leaf long enough to be worth a diff ".repeat(3).into(),
        (0, false) => values::value(rng, 0),
        (_, true) => Bson::Array((0..4).map(|_| tree(rng, depth - 1)).collect()),
        (_, false) => {
            let names: Vec<_> = NAMES.choose_multiple(rng, 4).collect();
            Bson::Document(names.into_iter().map(|&name| (name.to_owned(), tree(rng, depth - 1))).collect())
        }
    }
}

fn edit(rng: &mut impl Rng, value: &mut Bson) {
    match value {
        Bson::Array(items) => {
            match rng.random_range(0..8) {
                0 => drop(items.pop()),
                1 => items.push(tree(rng, 1)),
                _ => {}
            }
            items.iter_mut().for_each(|item| maybe_edit(rng, item));
        }
        Bson::Document(fields) => {
            match rng.random_range(0..8) {
                0 => drop(fields.remove("a")),
                1 => drop(fields.insert("a", tree(rng, 1))),
                _ => {}
            }
            fields.iter_mut().for_each(|(_, field)| maybe_edit(rng, field));
        }
        leaf => *leaf = tree(rng, 0),
    }
}

fn maybe_edit(rng: &mut impl Rng, value: &mut Bson) {
    if rng.random_bool(0.4) {
        edit(rng, value);
    }
}
