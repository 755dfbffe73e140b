//! State that a release wrote opens in every later version, and state from a newer one is left alone.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, anyhow};
use bson::oid::ObjectId;
use bson::{Bson, Document, doc};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use serde::Deserialize;
use serde_json::Value;
use xtask::daemon::Optail;
use xtask::process::run_tool;
use xtask::records::{end_offsets, read_topic};
use xtask::servers::{Mongod, default_mongodb};
use xtask::{Wait, wait_until};

use crate::fixtures::*;

/// Each has a directory in tests/fixtures, which is never edited.
const RELEASES: [Release; 1] = [Release("0.1.0")];
const SCANS: [&str; 2] = ["ranges", "natural"];

/// It also reads as version 1, so only its number can be what stops a command.
const FROM_THE_FUTURE: &str = r#"{"version":99,"movedAt":0,"sets":{},"unheardOf":true}"#;

#[derive(Deserialize)]
struct CheckpointRecord {
    key: String,
    value: String,
    headers: BTreeMap<String, String>,
}

impl CheckpointRecord {
    /// Writes the record into a new checkpoint topic, and returns that topic's name.
    fn publish(&self) -> Result<String> {
        let topic = format!("{}-checkpoints", self.key);
        BROKER.create_topic(&topic, 1)?;
        BROKER.set_topic_option(&topic, "cleanup.policy", "compact")?;
        let headers = self.headers.iter().map(|(key, value)| Header { key, value: Some(value) });
        let headers = headers.fold(OwnedHeaders::new(), OwnedHeaders::insert);
        let record = FutureRecord::to(&topic).key(&self.key).payload(&self.value).headers(headers);
        let producer: FutureProducer = BROKER.client_config().create()?;
        producer.send(record, Duration::ZERO).wait().map_err(|(error, _)| anyhow!(error))?;
        Ok(topic)
    }
}

struct Release(&'static str);

impl Release {
    fn file(&self, name: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/state-{}/{name}", self.0))
    }

    /// What that release said of its own state.
    fn facts(&self) -> Result<Value> {
        Ok(serde_json::from_slice(&fs::read(self.file("facts.json"))?)?)
    }

    /// Today's optail on that release's state directory.
    fn unpack(&self, deployment: &str, stream: &str) -> Result<Optail> {
        let optail = optail()?.with(&["--name", stream]);
        let archive = self.file(&format!("{deployment}.tar.gz"));
        run_tool(Command::new("tar").current_dir(optail.home()).arg("-xf").arg(archive))?;
        Ok(optail)
    }

    /// The replica set that the state was written on: a new server with its id, its oplog and its collection.
    fn restore_replica_set(&self) -> Result<Mongod> {
        let mut server = Mongod::start(default_mongodb(), vec!["--wiredTigerCacheSizeGB=0.25".to_owned()])?;
        let local = server.client().database("local");
        local.create_collection("oplog.rs").capped(true).size(1 << 24).wait()?;
        for line in fs::read_to_string(self.file("oplog.jsonl"))?.lines() {
            let entry: Document =
                bson::deserialize_from_bson(Bson::try_from(serde_json::from_str::<Value>(line)?)?)?;
            local.run_command(doc! { "insert": "oplog.rs", "documents": [&entry] }).wait()?;
            if entry.get_str("ns")?.starts_with("shop.") {
                let write = entry.into_iter().filter(|(key, _)| ["op", "ns", "ui", "o"].contains(&&**key));
                server.admin(doc! { "applyOps": [Document::from_iter(write)] })?;
            }
        }
        // replSetInitiate would choose an id of its own.
        let replica_set = &self.facts()?["kafka-record"]["sets"][0];
        let (name, id) =
            (replica_set["replicaSet"].as_str().unwrap(), replica_set["replicaSetId"].as_str().unwrap());
        let config = doc! {
            "_id": name,
            "version": 1,
            "protocolVersion": 1,
            "members": [{ "_id": 0, "host": server.address() }],
            "settings": { "replicaSetId": ObjectId::parse_str(id)? },
        };
        local.collection("system.replset").insert_one(config).wait()?;
        server.shut_down()?;
        server.options.push(format!("--replSet={name}"));
        server.revive()?;
        wait_until("the restored set to take writes", || Ok(server.is("isWritablePrimary")))?;
        Ok(server)
    }
}

/// A later version may show more, but nothing else.
fn assert_includes(now: &Value, then: &Value) {
    match (now, then) {
        (_, Value::Object(fields)) => fields.iter().for_each(|(key, then)| assert_includes(&now[key], then)),
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            now.iter().zip(then).for_each(|(now, then)| assert_includes(now, then));
        }
        _ => assert_eq!(now, then),
    }
}

#[test]
fn state_directories_of_each_release_show_the_same_positions() -> Result<()> {
    for release in RELEASES {
        for (deployment, replica_sets) in [("replica-set", 1), ("cluster", 3)] {
            for scan in SCANS {
                let now = shown_checkpoint(&release.unpack(deployment, scan)?)?;
                assert_includes(&now, &release.facts()?[deployment][scan]["shown"]);
                assert_eq!(now["sets"].as_array().map(Vec::len), Some(replica_sets));
            }
        }
    }
    Ok(())
}

#[test]
fn a_state_directory_of_each_release_resumes_its_stream_and_its_snapshot() -> Result<()> {
    for release in RELEASES {
        let server = release.restore_replica_set()?;
        for scan in SCANS {
            let optail = release.unpack("replica-set", scan)?;
            let events = optail.catch_up(&["--uri", &server.uri()])?.events()?;
            let (snapshotted, changed): (Vec<_>, _) =
                events.into_iter().partition(|it| it["snapshot"] == true);
            assert_eq!(ids(&changed), numbers(20..23));

            // A natural scan cannot go on in another mongod process, so it starts again.
            let delivered = release.facts()?["replica-set"][scan]["delivered"].as_array().unwrap().len();
            let first = if scan == "natural" { 0 } else { i64::try_from(delivered)? };
            // Those that came as changes need no snapshot event.
            let older = Vec::from_iter(ids(&snapshotted).into_iter().filter(|&id| id < 20));
            assert_eq!(older, numbers(first..20), "{scan}");
        }
    }
    Ok(())
}

#[test]
fn a_snapshot_that_a_release_sent_to_stdout_is_not_taken_for_one_in_kafka() -> Result<()> {
    for release in RELEASES {
        let server = release.restore_replica_set()?;
        let topic = format!("trial-{}", release.0);
        let flags = ["--uri", &server.uri(), "--kafka", &BROKER.address(), "--topic", &topic];
        release.unpack("replica-set", "ranges")?.catch_up(&flags)?;
        assert_eq!(distinct(record_ids(&read_topic(&BROKER, &topic)?)), numbers(0..23));
    }
    Ok(())
}

#[test]
fn a_kafka_record_of_each_release_resumes_its_stream() -> Result<()> {
    for release in RELEASES {
        let record: CheckpointRecord = serde_json::from_slice(&fs::read(release.file("kafka-record.json"))?)?;
        record.publish()?;
        let optail = optail()?.with(&["--name", &record.key, "--kafka", &BROKER.address()]);
        assert_includes(&shown_checkpoint(&optail)?, &release.facts()?["kafka-record"]);

        let server = release.restore_replica_set()?;
        optail.catch_up(&["--uri", &server.uri(), "--delivery", "exactly-once"])?;
        assert_eq!(record_ids(&read_topic(&BROKER, &format!("{}.shop.items", record.key))?), numbers(20..23));
    }
    Ok(())
}

fn assert_every_command_refuses(optail: &Optail) -> Result<()> {
    let facts = ["version 99", "newer"];
    optail.spawn(&["--until", "now"])?.fails_with(1, "checkpoint-too-new", &facts)?;
    for action in [&["show"][..], &["set", "now"], &["set", "1769860800:3"], &["reset"]] {
        optail.checkpoint(action)?.fails_with(1, "checkpoint-too-new", &facts)?;
    }
    Ok(())
}

/// Returns once sled's threads, which outlive the handle, have let go of the directory.
fn in_sled<T>(optail: &Optail, work: impl FnOnce(&sled::Db) -> sled::Result<T>) -> Result<T> {
    let directory = optail.home().join("optail-state/sled");
    let outcome =
        sled::open(&directory).and_then(|db| work(&db).and_then(|done| db.flush().map(|_| done)))?;
    let file = File::open(directory.join("db"))?;
    wait_until("sled to close", || Ok(file.try_lock().is_ok()))?;
    file.unlock()?;
    Ok(outcome)
}

#[test]
fn a_state_directory_of_a_newer_version_is_refused_and_kept() -> Result<()> {
    let stream = Stream::new()?;
    stream.insert(0..1)?;
    let key = format!("checkpoint/{}", stream.name);
    in_sled(&stream.optail, |db| db.insert(&key, FROM_THE_FUTURE))?;

    assert_every_command_refuses(&stream.optail)?;
    assert_every_command_refuses(&stream.optail.clone().with(&["--kafka", &BROKER.address()]))?;

    let stored: Vec<_> = in_sled(&stream.optail, |db| db.iter().collect())?;
    assert_eq!(stored, [(key.as_str().into(), FROM_THE_FUTURE.into())]);
    assert_eq!(end_offsets(&BROKER, &stream.checkpoint_topic())?, 0);
    assert_eq!(end_offsets(&BROKER, &stream.topic())?, 0);
    Ok(())
}

#[test]
fn a_kafka_record_of_a_newer_version_is_refused_and_kept() -> Result<()> {
    for delivery in ["at-least-once", "exactly-once"] {
        let stream = Stream::new()?.to(&BROKER).with(&["--delivery", delivery]);
        stream.insert(0..1)?;
        let (key, value) = (stream.name.clone(), FROM_THE_FUTURE.to_owned());
        let topic = CheckpointRecord { key, value, headers: BTreeMap::new() }.publish()?;

        assert_every_command_refuses(&stream.optail)?;

        assert_eq!(end_offsets(&BROKER, &topic)?, 1, "nothing is added, not even a claim");
        assert_eq!(read_topic(&BROKER, &topic)?[0].value, FROM_THE_FUTURE);
        assert_eq!(end_offsets(&BROKER, &stream.topic())?, 0);
        assert!(in_sled(&stream.optail, |db| Ok(db.is_empty()))?);
    }
    Ok(())
}
