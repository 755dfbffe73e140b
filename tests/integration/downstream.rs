//! Programs that consume optail's topics.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use bson::{Document, doc};
use futures_util::TryStreamExt;
use mongodb::Collection;
use xtask::peers::{Connect, Jvm, Properties};
use xtask::process::run_tool;
use xtask::workload::{Transaction, order};
use xtask::{Wait, wait_until};

use crate::fixtures::*;

fn contents(collection: &Collection<Document>) -> Result<Vec<Document>> {
    Ok(collection.find(doc! {}).sort(doc! { "_id": 1 }).wait()?.try_collect().wait()?)
}

#[test]
fn mongodbs_sink_connector_rebuilds_the_collection() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    let items = &stream.items;
    items.insert_many((0..100).map(|id| order(&mut rand::rng(), id))).wait()?;
    items
        .update_many(
            doc! { "_id": { "$lt": 50 } },
            doc! { "$set": { "items.1.quantity": 9_i64 }, "$unset": { "note": 1 } },
        )
        .wait()?;
    items.update_one(doc! { "_id": 60 }, doc! { "$push": { "items": { "sku": "extra" } } }).wait()?;
    items.replace_one(doc! { "_id": 61 }, doc! { "replaced": 1.0 }).wait()?;
    let mut transaction = Transaction::start(&SET.client)?;
    items.delete_many(doc! { "_id": { "$gte": 90 } }).session(&mut transaction.session).wait()?;
    transaction.insert(items, [doc! { "_id": 95, "again": true }])?;
    transaction.commit()?;
    stream.optail.catch_up(&["--json", "canonical", "--partitions", "3"])?;

    let copy = SET.collection(&format!("{}-copy", stream.name), "items");
    let connector = Properties::default()
        .with("connector.class", "com.mongodb.kafka.connect.MongoSinkConnector")
        .with("topics", stream.topic())
        .with("connection.uri", SET.uri())
        .with("database", copy.namespace().db)
        .with("collection", copy.name())
        .with(
            "change.data.capture.handler",
            "com.mongodb.kafka.connect.sink.cdc.mongodb.ChangeStreamHandler",
        );
    let worker = Connect::with_mongodb_connectors(&BROKER, Jvm::QuickStart)?;
    worker.add("copy", &connector)?;
    let expected = contents(items)?;
    wait_until("an equal copy", || Ok(contents(&copy)? == expected)).with_context(|| worker.log_tail())
}

#[test]
fn the_example_keeps_a_search_index_up_to_date() -> Result<()> {
    let example = Path::new(env!("CARGO_BIN_EXE_optail")).with_file_name("examples").join("search_index");
    // `cargo test` builds it, but not when it is given one test program.
    if !example.exists() {
        run_tool(Command::new(env!("CARGO")).args(["build", "--examples"]))?;
    }
    let stream = Stream::new()?.to(&BROKER).with(&["--partitions", "3", "--tombstones"]);
    let items = &stream.items;
    items
        .insert_many([
            doc! { "_id": 1, "name": "Red kettle", "tags": ["steel"] },
            doc! { "_id": 2, "name": "Red cup" },
            (0..150).fold(doc! { "name": "deep" }, |inner, _| doc! { "_id": 3, "in": inner }),
        ])
        .wait()?;
    stream.optail.catch_up(&[])?;
    let _daemon = stream.optail.start(&[])?;

    let mut index = Command::new(example)
        .args([BROKER.address(), stream.topic()])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let (mut queries, mut answers) =
        (index.stdin.take().unwrap(), BufReader::new(index.stdout.take().unwrap()).lines());
    let mut finds = |query: &str, ids: &[i32]| {
        let expected = Vec::from_iter(ids.iter().map(|id| doc! { "_id": id }.to_string())).join(" ");
        wait_until(&format!("{query:?} to find {ids:?}"), || {
            writeln!(queries, "{query}")?;
            Ok(answers.next().context("the example ended")?? == expected)
        })
    };
    finds("red", &[1, 2])?;
    finds("deep", &[3])?;
    items
        .update_one(doc! { "_id": 1 }, doc! { "$set": { "name": "Blue kettle", "tags.0": "copper" } })
        .wait()?;
    finds("copper KETTLE", &[1])?;
    finds("red", &[2])?;
    items.delete_one(doc! { "_id": 2 }).wait()?;
    finds("red", &[])?;
    items.drop().wait()?;
    finds("kettle", &[])?;

    drop(queries);
    assert!(index.wait()?.success());
    Ok(())
}
