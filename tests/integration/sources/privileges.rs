//! With default settings, `read` on the watched databases is enough for everything.

use anyhow::Result;
use bson::{Document, doc};
use xtask::daemon::time_flag;
use xtask::pool::Pool;
use xtask::records::{read_topic, wait_for_records};
use xtask::servers::MongoClient;
use xtask::workload::{Writers, sharded};
use xtask::{Wait, oracle};

use super::*;
use crate::cluster_security::{self, SECURE_CLUSTER};
use crate::http::Http;
use crate::mongodb_security::{self, ESCAPED_PASSWORD, PASSWORD, SECURE_REPLICA_SET};

fn read_on(database: &str) -> Document {
    doc! { "role": "read", "db": database }
}

/// Its account has only the roles that `roles_for` gives for its database.
fn stream_with_roles(
    mongo: &MongoClient,
    uri_of: impl Fn(&str) -> String,
    roles_for: impl FnOnce(&str) -> Result<Vec<Document>>,
) -> Result<Stream> {
    let stream = Stream::through(mongo, "")?;
    mongo.admin(doc! { "createUser": &stream.name, "pwd": PASSWORD, "roles": roles_for(&stream.name)? })?;
    let uri = uri_of(&format!("{}:{ESCAPED_PASSWORD}@", stream.name));
    Ok(Stream { optail: stream.optail.with_variable("OPTAIL_URI", &uri), ..stream })
}

fn on_the_replica_set(roles_for: impl FnOnce(&str) -> Result<Vec<Document>>) -> Result<Stream> {
    let stream = stream_with_roles(&SECURE_REPLICA_SET, |it| mongodb_security::uri(it, ""), roles_for)?;
    SECURE_REPLICA_SET.mark_on_all().map(|_| stream)
}

#[test]
fn read_on_one_database_gives_a_mirror_with_every_command() -> Result<()> {
    let stream = on_the_replica_set(|name| Ok(vec![read_on(name)]))?.with_snapshot().to(&BROKER);
    let stream =
        stream.with(&["--value", "document", "--full-document", "lookup", "--delivery", "exactly-once"]);
    stream.insert(0..3)?;
    let checked = stream.optail.check(&[])?.exits_with(0)?.output()?;
    assert!(checked.contains("the source is the change stream") && checked.contains("local"), "{checked}");

    let http = Http::new()?;
    let mut run = stream.optail.start(&[&http.flag()])?;
    run.wait_for("source-chosen", &["change stream", "For the oplog", "local"])?;
    run.wait_for("snapshot-complete", &[])?;
    stream.items.update_one(doc! { "_id": 1 }, doc! { "$set": { "v": 1 } }).wait()?;
    let records = wait_for_records(&BROKER, &stream.topic(), 4)?;
    assert!(records.iter().any(|record| record.value == r#"{"_id":1,"v":1}"#));
    assert_eq!(source_in_status(&stream)?, ("change-stream".into(), "unauthorized".into()));
    let metric = r#"source="change-stream",reason="unauthorized"} 1"#;
    http.wait_for(&mut run, "/metrics", 200, metric)?;
    http.wait_for(&mut run, "/readyz", 200, "")?;

    stream.items.drop().wait()?;
    stream.insert(2..4)?;
    run.wait_for("sweep-complete", &[])?;
    assert_eq!(stream.optail.verify(&[])?.exits_with(0)?.output()?, "");
    run.stop()?;
    let swept = read_topic(&BROKER, &stream.topic())?.into_iter().filter(|record| record.value.is_empty());
    assert!(distinct(swept.map(|record| key_id(&record.key)).collect()).starts_with(&[0, 1]));
    Ok(())
}

#[test]
fn read_gives_both_images() -> Result<()> {
    let stream = on_the_replica_set(|name| Ok(vec![read_on(name)]))?;
    keep_pre_images(&SECURE_REPLICA_SET, &stream.name, "items")?;
    stream.insert(0..1)?;
    for v in [1, 2] {
        stream.items.update_one(doc! {}, doc! { "$set": { "v": v } }).wait()?;
    }
    let events = stream.optail.catch_up(&["--before", "--full-document", "exact"])?.events()?;
    let versions = |image: &str| Vec::from_iter(events.iter().map(|event| event[image]["v"].as_i64()));
    assert_eq!(versions("fullDocumentBeforeChange"), [None, None, Some(1)]);
    assert_eq!(versions("fullDocument"), [None, Some(1), Some(2)]);
    Ok(())
}

#[test]
fn read_is_enough_for_a_standby_to_take_over() -> Result<()> {
    let stream = on_the_replica_set(|name| Ok(vec![read_on(name)]))?.to(&BROKER);
    let uri = mongodb_security::uri(&format!("{}:{ESCAPED_PASSWORD}@", stream.name), "");
    let mut pool = Pool::new(&stream.optail, &uri, "standby").with_short_session_timeout();
    let first = pool.add(&[])?;
    stream.insert(0..5)?;
    wait_for_records(&BROKER, &stream.topic(), 5)?;
    pool.add(&[])?;
    pool.kill(first)?;
    stream.insert(5..10)?;
    assert_eq!(distinct(record_ids(&wait_for_records(&BROKER, &stream.topic(), 10)?)), numbers(0..10));
    pool.stop()
}

#[test]
fn several_databases_need_no_wider_privilege_and_come_in_one_order() -> Result<()> {
    let stream = on_the_replica_set(|name| Ok(vec![read_on(name), read_on(&format!("{name}b"))]))?;
    let others = SECURE_REPLICA_SET.collection(&format!("{}b", stream.name), "items");
    // While neither database exists, the list could also be one database's name.
    let list = format!("{},{}", stream.name, others.namespace().db);
    stream.optail.on_another_host()?.catch_up(&["--include", &list, "--from", "snapshot"])?;
    for id in 0..20 {
        [&stream.items, &others][id % 2].insert_one(doc! { "_id": id as i64 }).wait()?;
    }
    let both = ["--include", &stream.name, "--include", &others.namespace().db];
    let as_root = ["--uri", &mongodb_security::uri(&format!("root:{ESCAPED_PASSWORD}@"), "")];
    let from_oplog = stream.optail.on_another_host()?.with(&as_root).with(&OPLOG).catch_up(&both)?;
    let run = stream.optail.catch_up(&both)?.reports("source-chosen", &["is the change stream"])?;
    assert_eq!(ids(&run.events()?), numbers(0..20));
    assert_eq!(run.output()?, from_oplog.output()?);

    let stopped = status(&stream.optail.clone().with(&["--include", &list]))?;
    assert_eq!((&stopped["lagSeconds"], &stopped["warnings"]), (&0.into(), &Value::Array(vec![])));

    let facts = ["change stream", "forbidden", "the role `read`", "local"];
    let with_forbidden = stream.optail.on_another_host()?.with(&both).spawn(&["--include", "forbidden"])?;
    with_forbidden.fails_with(1, "mongodb-unauthorized", &facts).map(drop)
}

#[test]
fn a_privilege_on_one_collection_is_enough_through_its_drop() -> Result<()> {
    let stream = on_the_replica_set(|name| {
        let items =
            doc! { "resource": { "db": name, "collection": "items" }, "actions": ["find", "changeStream"] };
        SECURE_REPLICA_SET.admin(doc! { "createRole": name, "privileges": [items], "roles": [] })?;
        Ok(vec![doc! { "role": name, "db": "admin" }])
    })?;
    // The list could also be one collection's name, which this account can neither list nor watch.
    let mut run = stream.optail.start(&["--include", &format!("{0},{0}", stream.namespace())])?;
    stream.insert(0..1)?;
    stream.items.drop().wait()?;
    stream.insert(1..2)?;
    assert_eq!(operations(&run.wait_for_events(3)?), ["insert", "drop", "insert"]);
    let checked = stream.optail.check(&["--include", &stream.namespace()])?.exits_with(0)?.output()?;
    assert!(checked.contains("would fail") && checked.contains("`listCollections`"), "{checked}");
    Ok(())
}

#[test]
fn a_stream_that_loses_the_oplog_goes_on_through_the_change_stream() -> Result<()> {
    let stream = on_the_replica_set(|name| Ok(vec![read_on(name), read_on("local")]))?;
    let mut run = stream.optail.start(&[])?.reports("source-chosen", &["is the oplog"])?;
    publishes_next(&stream, &mut run)?;
    SECURE_REPLICA_SET.admin(doc! { "revokeRolesFromUser": &stream.name, "roles": [read_on("local")] })?;
    run.wait_for("source-changed", &["local.oplog.rs"])?;
    publishes_next(&stream, &mut run)
}

/// The shards know no account of this name, so they can be read only through `mongos`.
#[test]
fn a_cluster_is_read_through_mongos_alone() -> Result<()> {
    let uri_of = |credentials: &str| cluster_security::uri_of(&SECURE_CLUSTER, credentials);
    let stream = stream_with_roles(&SECURE_CLUSTER, uri_of, |name| Ok(vec![read_on(name)]))?;
    let mut rng = rand::SeedableRng::seed_from_u64(seed()?);
    sharded::open_accounts(&SECURE_CLUSTER, &stream.items, doc! { "k": 1 }, 100, &mut rng)?;
    let snapshot = stream.optail.on_another_host()?.catch_up(&["--from", "snapshot"])?.events()?;
    assert_eq!(snapshot_events(&snapshot).len(), 100);

    let from = SECURE_CLUSTER.mark()?;
    let (stream, canonical) = (stream.with(&["--from", &time_flag(from)]), ["--json", "canonical"]);
    stream.optail.check(&[])?.exits_with(0)?;
    let mut run = stream.optail.start(&canonical)?;
    let writers = Writers::start(&stream.items, &sharded::WRITES, seed()?);
    run.wait_for_events(400)?;
    assert_eq!(source_in_status(&stream)?, ("change-stream".into(), "unauthorized".into()));
    drop(writers);
    let published = [run.stop()?.events()?, stream.optail.catch_up(&canonical)?.events()?].concat();

    let mut expected = oracle::change_stream(&SECURE_CLUSTER, from, doc! {})?;
    expected.retain(|event| event["ns"]["db"] == stream.name);
    let server = oracle::ServerTraits::of(&SECURE_CLUSTER, false)?;
    assert!(oracle::ensure_same_per_document(&published, &expected, server, true)?.moved > 0);
    assert_ids_ascend(&published);
    Ok(())
}

#[test]
fn the_oplog_does_not_take_over_where_a_consumer_could_take_new_events_for_repeats() -> Result<()> {
    let uri_of = |credentials: &str| cluster_security::uri_of(&SECURE_CLUSTER, credentials);
    let stream = stream_with_roles(&SECURE_CLUSTER, uri_of, |name| Ok(vec![read_on(name)]))?;
    stream.insert(0..1)?;
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [0]);
    stream.insert(1..2)?;

    SECURE_CLUSTER.admin(doc! { "updateUser": &stream.name, "roles": ["optailOplog", "clusterMonitor"] })?;
    let optail = stream.optail.clone().with(&["--shard-username", "optail"]);
    let optail = optail.with_variable("OPTAIL_SHARD_PASSWORD", "shard secret");
    let facts = ["before the oplog takes over", "the role `read`"];
    let log = optail.spawn(&[])?.fails_with(1, "mongodb-unauthorized", &facts)?.log()?;
    let advised = log.split("optail checkpoint set ").nth(1).and_then(|rest| rest.split('`').next());
    optail.checkpoint(&["set", advised.unwrap_or_default()])?.exits_with(0)?;
    assert_eq!(ids(&optail.catch_up(&[])?.reports("source-chosen", &["is the oplog"])?.events()?), [1]);
    Ok(())
}
