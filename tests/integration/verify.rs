//! `optail verify`, beside a running daemon.

use std::time::Duration;

use anyhow::{Result, ensure};
use bson::{Document, doc};
use mongodb::Collection;
use rand::Rng;
use rand::rngs::StdRng;
use rdkafka::admin::{AdminClient, AdminOptions};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use rdkafka::{Offset, TopicPartitionList};
use xtask::Wait;
use xtask::daemon::{Optail, Run, time_flag};
use xtask::records::{Record, read_topic};
use xtask::workload::{self, COLLECTIONS, DATABASE, Writers, sharded};

use crate::fixtures::*;

const TIMEOUT: Duration = Duration::from_secs(60);

/// Streams of the same database, each with these flags and these keys in its rule.
fn variants(stream: &Stream, settings: &[(&str, &str)]) -> Result<Vec<Optail>> {
    let variant = |(number, (flags, rule)): (usize, &(&str, &str))| {
        let optail = stream.optail.on_another_host()?.with(&["--config", "optail.toml"]);
        let toml = format!("hash-key = 'secret'\npartitions = 3\n[[rule]]\ncollection = '*'\n{rule}");
        std::fs::write(optail.home().join("optail.toml"), toml)?;
        let flags = Vec::from_iter(flags.split_whitespace());
        Ok(optail.with_variable("OPTAIL_NAME", &format!("{}v{number}", stream.name)).with(&flags))
    };
    settings.iter().enumerate().map(variant).collect()
}

/// Starts all before it waits for any.
fn on_each<T>(
    streams: &[Optail],
    start: impl Fn(&Optail) -> Result<Run>,
    end: impl Fn(Run) -> Result<T>,
) -> Result<Vec<T>> {
    streams.iter().map(start).collect::<Result<Vec<_>>>()?.into_iter().map(end).collect()
}

fn start_each(streams: &[Optail], code: &str) -> Result<Vec<Run>> {
    on_each(streams, |optail| optail.spawn(&[]), |mut run| run.wait_for(code, &[]).map(|()| run))
}

/// Each as `FINDING COLLECTION ID`, once for all its partitions.
fn findings(run: Run, exit_code: i32) -> Result<Vec<String>> {
    let shown = |line: &serde_json::Value| {
        let collection = line["namespace"].as_str()?.split_once('.')?.1;
        let id = line["key"]["id"].as_str().map_or_else(|| line["key"]["_id"].to_string(), str::to_owned);
        Some(format!("{} {collection} {id}", line["finding"].as_str()?))
    };
    let lines = run.exits_with(exit_code)?.events()?;
    let mut found = Vec::from_iter(lines.iter().map(|line| shown(line).expect("a finding")));
    found.dedup();
    Ok(found)
}

/// At least this many documents match, and none is damaged.
fn is_sound(run: Run, at_least: u32) -> Result<()> {
    let run = run.exits_with(0)?;
    let results = run.messages()?.matching("verify-compared", &[])?;
    let matching = |text: &str| text.split_once("matching: ")?.1.split(',').next()?.parse::<u32>().ok();
    let total: u32 = results.iter().filter_map(|result| matching(&result.text)).sum();
    ensure!(total >= at_least, "too few match: {}", run.log()?);
    Ok(())
}

/// Stops the daemons, runs `writes`, and moves the checkpoints past them, so that they never reach the topics.
fn lose(streams: &[Optail], daemons: Vec<Run>, writes: impl FnOnce() -> Result<()>) -> Result<Vec<Run>> {
    daemons.into_iter().try_for_each(|daemon| daemon.stop().map(drop))?;
    on_each(streams, |optail| optail.spawn(&["--until", "now"]), |run| run.exits_with(0))?;
    writes()?;
    on_each(streams, |optail| optail.checkpoint(&["set", "now"]), |run| run.exits_with(0))?;
    start_each(streams, "stream-started")
}

fn produce(producer: &FutureProducer, topic: &str, record: &Record) -> Result<()> {
    let add =
        |all: OwnedHeaders, (key, value): (&String, &String)| all.insert(Header { key, value: Some(value) });
    let mut outgoing = FutureRecord::to(topic).partition(record.partition).key(&record.key);
    outgoing.payload = Some(&record.value).filter(|value| !value.is_empty());
    let outgoing = outgoing.headers(record.headers.iter().fold(OwnedHeaders::new(), add));
    Ok(producer.send(outgoing, TIMEOUT).wait().map(drop).map_err(|(error, _)| error)?)
}

fn person(id: i64) -> Document {
    doc! { "_id": id, "group": id % 7, "email": format!("{id}@example.com"), "pin": id, "visits": [0_i64] }
}

fn change_a_person(people: &Collection<Document>, rng: &mut StdRng) -> Result<()> {
    let (id, number) = (rng.random_range(0..300_i64), rng.random_range(0..1000_i64));
    let key = doc! { "_id": id };
    let update =
        doc! { "$set": { "group": number, "email": number, "pin": number }, "$push": { "visits": number } };
    match rng.random_range(0..8) {
        0 => people.delete_one(key).wait().map(drop)?,
        1 | 2 => people.replace_one(key, person(id)).upsert(true).wait().map(drop)?,
        _ => people.update_one(key, update).wait().map(drop)?,
    }
    Ok(())
}

/// The first four have records that are exact, and that no later one displaces.
const SHAPES: [(&str, &str); 7] = [
    ("--delivery exactly-once", "drop = ['pin']\nhash = ['email']"),
    ("--json canonical --tombstones", "partition-by = 'group'"),
    ("--format debezium --full-document off", "broadcast = true"),
    ("--value document --full-document exact", "partition-by = 'group'"),
    ("--format debezium", "keep = ['visits']"),
    ("--value document --full-document lookup --topic-option cleanup.policy=compact", ""),
    ("--full-document exact --tombstones --topic-option cleanup.policy=compact", "broadcast = true"),
];

#[test]
fn in_every_shape_a_topic_matches_under_writes_and_each_lost_change_is_found() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with_snapshot();
    let (people, streams) = (&stream.items, variants(&stream, &SHAPES)?);
    keep_pre_images(&REPLICA_SET, &stream.name, "items")?;
    people.insert_many((0..304).map(person)).wait()?;
    let daemons = start_each(&streams, "snapshot-complete")?;

    let writers = Writers::start(people, &[change_a_person], seed()?);
    let slowly = |optail: &Optail| optail.verify(&["--snapshot-rate", "200"]);
    let outputs = on_each(&streams, slowly, |run| {
        let run = run.exits_with(0)?;
        run.output().and_then(|output| is_sound(run, 75).map(|()| output))
    })?;
    drop(writers);
    assert_eq!(outputs[..4], [""; 4], "these have no key that is unverifiable");

    let _daemons = lose(&streams, daemons, || {
        people.update_one(doc! { "_id": 300 }, doc! { "$set": { "visits.0": 1_i64 } }).wait()?;
        people.delete_one(doc! { "_id": 301 }).wait()?;
        Ok(people.insert_one(person(304)).wait().map(drop)?)
    })?;
    for found in on_each(&streams, |optail| optail.verify(&[]), |run| findings(run, 1))? {
        assert_eq!(found, ["differing items 300", "extra items 301", "missing items 304"]);
    }
    Ok(())
}

#[test]
fn every_form_of_write_and_value_replays_to_what_mongodb_has() -> Result<()> {
    let mut stream = Stream::new()?.to(&BROKER).with(&["--topic-option", "max.message.bytes=100000000"]);
    for name in COLLECTIONS {
        stream = stream.with(&["--include", &format!("{DATABASE}.{name}")]);
    }
    workload::run(&REPLICA_SET, seed()?, 1)?;
    // No consumer can apply an update of two paths that read alike, which these may have had.
    let ambiguous = doc! { "$or": [{ "p.q": 3 }, { "tree": { "$exists": true } }] };
    for name in COLLECTIONS {
        REPLICA_SET.collection(DATABASE, name).delete_many(ambiguous.clone()).wait()?;
    }
    let _daemon = stream.optail.start(&[])?;
    let run = stream.optail.verify(&[])?.exits_with(0)?;
    assert_eq!(run.output()?, "");
    is_sound(run, 25)
}

#[test]
fn foreign_and_altered_records_are_damage_but_repeats_and_aborted_ones_are_not() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with(&["--partitions", "1"]);
    stream.items.insert_many((0..5).map(person)).wait()?;
    stream.items.update_one(doc! { "_id": 0 }, doc! { "$set": { "pin": 9 } }).wait()?;
    stream.optail.catch_up(&[])?;
    let (topic, _daemon) = (stream.topic(), stream.optail.start(&[])?);
    let mut records = read_topic(&BROKER, &topic)?;

    let producer: FutureProducer = BROKER.client_config().create()?;
    produce(&producer, &topic, &records[0])?;
    records[1].value = records[1].value.replace("example.com", "example.org");
    let aborting: FutureProducer = BROKER.client_config().set("transactional.id", &stream.name).create()?;
    aborting.init_transactions(TIMEOUT)?;
    aborting.begin_transaction()?;
    produce(&aborting, &topic, &records[1])?;
    let mut run = stream.optail.verify(&[])?;
    run.wait_for("kafka-transaction-open", &[])?;
    aborting.abort_transaction(TIMEOUT)?;
    is_sound(run, 5)?;

    records[2].value.clear();
    records[3].value = "no JSON".to_owned();
    records[4].key = r#"{"_id":"a\nb"}"#.to_owned();
    records[2..5].iter_mut().for_each(|record| record.headers.clear());
    records[1..5].iter().try_for_each(|record| produce(&producer, &topic, record))?;
    let run = stream.optail.verify(&[])?.fails_with(
        1,
        "verify-mismatch",
        &["missing: 1", "extra: 1", "differing: 2"],
    )?;
    assert!(!(run.log()? + &run.output()?).contains("@example"), "no document is shown");
    let expected = ["differing items 1", "missing items 2", "differing items 3", r#"extra items "a\nb""#];
    assert_eq!(findings(run, 1)?, expected);
    Ok(())
}

#[test]
fn what_the_topic_never_had_or_no_longer_has_is_unverifiable() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with(&["--partitions", "1"]);
    stream.insert(0..2)?;
    let streams = [stream.optail.clone().with_variable("OPTAIL_FROM", &time_flag(REPLICA_SET.mark()?))];
    stream.items.update_one(doc! { "_id": 1 }, doc! { "$set": { "a": 1 } }).wait()?;
    stream.insert(2..3)?;
    let daemons = start_each(&streams, "stream-started")?;
    assert_eq!(findings(streams[0].verify(&[])?, 0)?, ["unverifiable items 0", "unverifiable items 1"]);

    // With no snapshot, only the oplog tells that the stream should have published these.
    let _daemons = lose(&streams, daemons, || stream.insert(3..4).and_then(|()| stream.insert(4..6)))?;
    let found = findings(streams[0].verify(&[])?, 1)?;
    assert_eq!(found[2..], ["missing items 3", "missing items 4", "missing items 5"]);

    let mut start = TopicPartitionList::new();
    start.add_partition_offset(&stream.topic(), 0, Offset::End)?;
    BROKER.client_config().create::<AdminClient<_>>()?.delete_records(&start, &AdminOptions::new()).wait()?;
    streams[0].verify(&[])?.fails_with(1, "verify-inconclusive", &[])?;
    stream.items.replace_one(doc! { "_id": 5 }, doc! { "a": 1 }).wait()?;
    let run = streams[0]
        .verify(&[])?
        .exits_with(0)?
        .reports("verify-passed", &["matching: 1,"])?
        .reports("verify-keys-unverifiable", &["deleted"])?;
    assert_eq!(findings(run, 0)?, Vec::from_iter((0..5).map(|id| format!("unverifiable items {id}"))));
    Ok(())
}

#[test]
fn collections_that_share_a_topic_are_told_apart_through_drops_and_renames() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with(&["--topic", "{name}.all", "--partitions", "2"]);
    let fill = |name: &str, id: i32| {
        REPLICA_SET.collection(&stream.name, name).insert_one(doc! { "_id": id, "in": name }).wait()
    };
    let full = |name| format!("{}.{name}", stream.name);
    for (name, id) in [("kept", 1), ("dropped", 1), ("dropped", 2), ("source", 3), ("target", 1)] {
        fill(name, id)?;
    }
    REPLICA_SET.collection(&stream.name, "dropped").drop().wait()?;
    REPLICA_SET
        .admin(doc! { "renameCollection": full("source"), "to": full("target"), "dropTarget": true })?;
    for name in ["dropped", "source", "target"] {
        fill(name, 2)?;
    }
    let streams = [stream.optail.clone()];
    let daemons = start_each(&streams, "stream-started")?;
    assert_eq!(findings(stream.optail.verify(&[])?, 0)?, [""; 0]);

    let _daemons = lose(&streams, daemons, || {
        REPLICA_SET.collection(&stream.name, "kept").drop().wait()?;
        Ok(fill("kept", 2).map(drop)?)
    })?;
    assert_eq!(findings(stream.optail.verify(&[&full("k*")])?, 1)?, ["extra kept 1", "missing kept 2"]);
    Ok(())
}

#[test]
fn a_sharded_collection_matches_while_documents_and_chunks_move_and_lost_changes_are_found() -> Result<()> {
    let stream = Stream::of_accounts(&CLUSTER, doc! { "k": 1 }, 400)?.to(&BROKER).with_snapshot();
    let (accounts, streams) = (&stream.items, variants(&stream, &[("", ""), ("--key document-key", "")])?);
    // The writers leave these keys alone.
    let account = |id: i32| doc! { "_id": id, "k": -id };
    accounts.insert_many([account(1), account(2)]).wait()?;
    let daemons = start_each(&streams, "snapshot-complete")?;

    let writers =
        Writers::start(accounts, &[&sharded::WRITES[..], &[sharded::move_a_chunk]].concat(), seed()?);
    let runs = on_each(&streams, |optail| optail.verify(&["--snapshot-rate", "400"]), Ok)?;
    // By `document-key`, each document whose shard key has changed is unverifiable.
    runs.into_iter().zip([75, 1]).try_for_each(|(run, matching)| is_sound(run, matching))?;
    drop(writers);

    let _daemons = lose(&streams, daemons, || {
        accounts.update_one(account(1), doc! { "$set": { "balance": 1 } }).wait()?;
        accounts.delete_one(account(2)).wait()?;
        Ok(accounts.insert_one(account(3)).wait().map(drop)?)
    })?;
    for mut found in on_each(&streams, |optail| optail.verify(&[]), |run| findings(run, 1))? {
        found.retain(|finding| !finding.starts_with("unverifiable"));
        assert_eq!(found, ["differing items 1", "extra items 2", "missing items 3"]);
    }
    Ok(())
}

#[test]
fn what_cannot_be_verified_is_refused_with_the_cause() -> Result<()> {
    let stream = Stream::new()?;
    stream.insert(0..1)?;
    let name = stream.name.clone();
    let refuses = |optail: &Optail, arguments: &[&str], exit_code, code, fact| {
        optail.verify(arguments)?.fails_with(exit_code, code, &[fact, "fix: "]).map(drop)
    };
    refuses(&stream.optail, &[], 2, "kafka-required", "--kafka")?;
    let stream = stream.to(&BROKER);
    refuses(&stream.optail, &[], 2, "checkpoint-missing", &name)?;

    stream.optail.catch_up(&[])?;
    stream.insert(1..2)?;
    refuses(&stream.optail, &["--wait", "1"], 1, "verify-stream-stalled", "--wait")?;
    refuses(&stream.optail, &[&stream.namespace(), "other.*"], 2, "pattern-unmatched", r#""other.*""#)?;
    refuses(&stream.optail, &["--uri", &CLUSTER.uri()], 3, "deployment-mismatch", "--uri")?;
    refuses(
        &stream.optail.clone().with_variable("TMPDIR", "absent"),
        &[],
        1,
        "temporary-file-failed",
        "TMPDIR",
    )?;
    let stream = stream.with_settings("[[rule]]\ncollection = 'DB'\noperations = ['insert']")?;
    refuses(&stream.optail, &[], 2, "verify-unsupported", "update")
}
