//! Programs that consume optail's topics.

use std::io::{BufRead, BufReader, Lines, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use bson::{Document, doc};
use futures_util::TryStreamExt;
use mongodb::Collection;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use xtask::connectors::{Connect, Jvm, Properties};
use xtask::process::run_tool;
use xtask::records::read_topic;
use xtask::workload::{Transaction, order};
use xtask::{Wait, wait_until};

use crate::fixtures::*;

fn contents(collection: &Collection<Document>) -> Result<Vec<Document>> {
    Ok(collection.find(doc! {}).sort(doc! { "_id": 1 }).wait()?.try_collect().wait()?)
}

#[test]
#[ignore = "full tier: runs Kafka Connect"]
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
    let mut transaction = Transaction::start(&REPLICA_SET.client)?;
    items.delete_many(doc! { "_id": { "$gte": 90 } }).session(&mut transaction.session).wait()?;
    transaction.insert(items, [doc! { "_id": 95, "again": true }])?;
    transaction.commit()?;
    stream.optail.catch_up(&["--json", "canonical", "--partitions", "3"])?;

    let mirror = REPLICA_SET.collection(&format!("{}-mirror", stream.name), "items");
    let connector = Properties::default()
        .with("connector.class", "com.mongodb.kafka.connect.MongoSinkConnector")
        .with("topics", stream.topic())
        .with("connection.uri", REPLICA_SET.uri())
        .with("database", mirror.namespace().db)
        .with("collection", mirror.name())
        .with(
            "change.data.capture.handler",
            "com.mongodb.kafka.connect.sink.cdc.mongodb.ChangeStreamHandler",
        );
    let worker = Connect::with_mongodb_connectors(&BROKER, Jvm::QuickStart)?;
    worker.add("mirror", &connector)?;
    let expected = contents(items)?;
    wait_until("an equal collection", || Ok(contents(&mirror)? == expected))
        .with_context(|| worker.log_tail())
}

/// The example program, following a stream's topic.
struct SearchIndex {
    process: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl SearchIndex {
    fn start(stream: &Stream) -> Result<Self> {
        let example = Path::new(env!("CARGO_BIN_EXE_optail")).with_file_name("examples").join("search_index");
        // `cargo test` builds it, but not when it is given one test program.
        if !example.exists() {
            run_tool(Command::new(env!("CARGO")).args(["build", "--examples"]))?;
        }
        let mut process = Command::new(example)
            .args([BROKER.address(), stream.topic()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        Ok(Self { answers: BufReader::new(process.stdout.take().unwrap()).lines(), process })
    }

    fn finds(&mut self, query: &str, ids: &[i32]) -> Result<()> {
        let expected = Vec::from_iter(ids.iter().map(|id| doc! { "_id": id }.to_string())).join(" ");
        wait_until(&format!("{query:?} to find {ids:?}"), || {
            writeln!(self.process.stdin.as_ref().unwrap(), "{query}")?;
            Ok(self.answers.next().context("the example ended")?? == expected)
        })
    }

    /// Waiting closes its input, which ends it.
    fn stop(mut self) -> Result<()> {
        assert!(self.process.wait()?.success());
        Ok(())
    }
}

#[test]
fn the_example_keeps_a_search_index_up_to_date() -> Result<()> {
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

    let mut index = SearchIndex::start(&stream)?;
    index.finds("red", &[1, 2])?;
    index.finds("deep", &[3])?;
    items
        .update_one(doc! { "_id": 1 }, doc! { "$set": { "name": "Blue kettle", "tags.0": "copper" } })
        .wait()?;
    index.finds("copper KETTLE", &[1])?;
    index.finds("red", &[2])?;
    items.delete_one(doc! { "_id": 2 }).wait()?;
    index.finds("red", &[])?;
    items.drop().wait()?;
    index.finds("kettle", &[])?;
    index.stop()
}

#[test]
fn the_example_keeps_a_document_that_came_back_when_its_old_tombstone_is_repeated() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with(&["--partitions", "1", "--tombstones"]);
    let items = &stream.items;
    items.insert_one(doc! { "_id": 1, "name": "Red kettle" }).wait()?;
    items.delete_one(doc! { "_id": 1 }).wait()?;
    items.insert_one(doc! { "_id": 1, "name": "Blue kettle" }).wait()?;
    stream.optail.catch_up(&[])?;

    // As after a crash before the checkpoint.
    let (producer, topic): (BaseProducer, _) = (BROKER.client_config().create()?, stream.topic());
    for record in read_topic(&BROKER, &topic)? {
        let id = Header { key: "optail.id", value: Some(&record.headers["optail.id"]) };
        let mut repeat = BaseRecord::to(&topic).key(&record.key).headers(OwnedHeaders::new().insert(id));
        repeat.payload = Some(&record.value).filter(|value| !value.is_empty());
        producer.send(repeat).map_err(|(error, _)| error)?;
    }
    producer.flush(Duration::from_secs(60))?;
    items.insert_one(doc! { "_id": 2, "name": "Blue cup" }).wait()?;
    stream.optail.catch_up(&[])?;

    let mut index = SearchIndex::start(&stream)?;
    index.finds("blue", &[1, 2])?;
    index.stop()
}
