//! What becomes of a temporary collection in Kafka, in a pool, and for an account that cannot read.

use std::collections::BTreeSet;

use anyhow::Result;
use bson::doc;
use xtask::Wait;
use xtask::pool::Pool;

use super::{HIDE_PINS, PIN, aggregate_out, elsewhere, fill, held, stored};
use crate::fixtures::*;
use crate::mongodb_security::{ESCAPED_PASSWORD, PASSWORD, SECURE_REPLICA_SET, uri};

/// The collections of the stream's database that have a topic.
fn collections_with_topics(stream: &Stream) -> Result<BTreeSet<String>> {
    let prefix = format!("{0}.{0}.", stream.name);
    Ok(BROKER
        .topics()?
        .iter()
        .filter_map(|(topic, _)| Some(topic.strip_prefix(&prefix)?.to_owned()))
        .collect())
}

#[test]
fn each_out_gives_a_rename_and_snapshot_events_in_the_topic_of_its_target_and_no_other_topic() -> Result<()> {
    let stream = Stream::new()?.with_settings(HIDE_PINS)?.to(&BROKER).with(&["--partitions", "1"]);
    fill(&REPLICA_SET, &elsewhere(&stream), "source")?;
    for _ in 0..2 {
        aggregate_out(&REPLICA_SET, &stream, "target_out")?;
        stream.optail.catch_up(&[])?;
    }
    assert_eq!(Vec::from_iter(collections_with_topics(&stream)?), ["target_out"]);
    let events = topic_events(&stream.topic().replace("items", "target_out"))?;
    assert_eq!(operations(&events), [&["rename"][..], &["insert"; 10]].concat().repeat(2));
    assert_eq!(held(&events)?, stored(&REPLICA_SET, &stream, &["target_out"])?);
    Ok(())
}

#[test]
fn on_a_cluster_the_targets_are_snapshotted_by_a_lone_daemon_and_by_a_pool() -> Result<()> {
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?.with_settings(HIDE_PINS)?;
    let (database, elsewhere) = (&stream.name, elsewhere(&stream));
    for name in [database, &elsewhere] {
        CLUSTER.admin(doc! { "enableSharding": name, "primaryShard": "s0" })?;
    }
    fill(&CLUSTER, &elsewhere, "source")?;
    fill(&CLUSTER, database, "target_capped")?;
    // Both its own shard and its database's primary shard then convert it, and each logs a rename.
    CLUSTER.admin(doc! { "moveCollection": format!("{database}.target_capped"), "toShard": "s1" })?;
    let mut lone = stream.optail.start(&["--from", "now"])?;
    let to_kafka = stream.optail.clone().with(&["--kafka", &BROKER.address(), "--partitions", "1"]);
    let mut pool = Pool::new(&to_kafka, &CLUSTER.uri(), "shards");
    let member = pool.add(&[])?;
    pool.owner("s1")?;

    aggregate_out(&CLUSTER, &stream, "target_out")?;
    CLUSTER.command(database, doc! { "convertToCapped": "target_capped", "size": 1 << 20 })?;
    let [from, to] = [format!("{elsewhere}.source"), format!("{database}.target_moved")];
    CLUSTER.admin(doc! { "renameCollection": from, "to": to })?;

    let targets = ["target_capped", "target_moved", "target_out"];
    let expected = stored(&CLUSTER, &stream, &targets)?;
    lone.wait_until("the snapshots", |run| {
        Ok(run.output()?.contains(PIN) || held(&run.events()?)? == expected)
    })?;
    assert!(!lone.stop()?.output()?.contains(PIN));
    pool.wait_until_past(CLUSTER.mark()?)?;
    pool.wait_for("the snapshots", |_| {
        let topics = targets.map(|name| topic_events(&stream.topic().replace("items", name)));
        Ok((held(&topics.into_iter().collect::<Result<Vec<_>>>()?.concat())? == expected).then_some(()))
    })?;
    pool.kill(member)?;
    assert_eq!(Vec::from_iter(collections_with_topics(&stream)?), targets);
    Ok(())
}

#[test]
fn an_account_that_may_not_read_the_target_stops_until_it_is_granted_that() -> Result<()> {
    SECURE_REPLICA_SET.admin(doc! { "createUser": "tailer", "pwd": PASSWORD, "roles": ["optail"] })?;
    let stream = Stream::through(&SECURE_REPLICA_SET, &uri(&format!("tailer:{ESCAPED_PASSWORD}@"), ""))?
        .with_settings("[[rule]]\ncollection = 'DB.log'\noperations = ['rename']")?;
    fill(&SECURE_REPLICA_SET, &elsewhere(&stream), "source")?;
    aggregate_out(&SECURE_REPLICA_SET, &stream, "log")?;
    assert_eq!(operations(&stream.optail.catch_up(&[])?.events()?), ["rename"], "it needs no snapshot");

    aggregate_out(&SECURE_REPLICA_SET, &stream, "items")?;
    for _ in 0..2 {
        let stopped = stream.optail.spawn(&["--until", "now"])?.exits_with(1)?;
        stopped.reports("mongodb-unauthorized", &[&stream.namespace(), "`find`", "`listCollections`"])?;
    }
    SECURE_REPLICA_SET
        .admin(doc! { "grantRolesToUser": "tailer", "roles": [{ "role": "read", "db": &stream.name }] })?;
    SECURE_REPLICA_SET.mark_on_all()?;
    assert_eq!(ids(&snapshot_events(&stream.optail.catch_up(&[])?.events()?)), numbers(0..10));
    Ok(())
}

#[test]
fn each_way_to_go_on_without_the_snapshot_of_an_unreadable_target_works() -> Result<()> {
    SECURE_REPLICA_SET.admin(doc! { "createUser": "follower", "pwd": PASSWORD, "roles": ["optail"] })?;
    for way in ["exclude", "include", "rule", "drop"] {
        let stream =
            Stream::through(&SECURE_REPLICA_SET, &uri(&format!("follower:{ESCAPED_PASSWORD}@"), ""))?;
        let target = format!("{}.target_out", stream.name);
        fill(&SECURE_REPLICA_SET, &elsewhere(&stream), "source")?;
        aggregate_out(&SECURE_REPLICA_SET, &stream, "target_out")?;
        stream.optail.spawn(&["--until", "now"])?.fails_with(
            1,
            "mongodb-unauthorized",
            &[&target, "drop"],
        )?;

        let items = stream.namespace();
        let stream = match way {
            "exclude" => stream.with(&["--exclude", &target]),
            "include" => stream.with(&["--include", &items]),
            "rule" => stream
                .with_settings("[[rule]]\ncollection = 'DB.target_out'\noperations = ['update', 'delete']")?,
            _ => {
                SECURE_REPLICA_SET.collection(&stream.name, "target_out").drop().wait()?;
                stream
            }
        };
        // Only a run reads the oplog, and so learns of the drop.
        if way != "drop" {
            stream.optail.check(&[])?.exits_with(0)?;
        }
        stream.insert(0..1)?;
        SECURE_REPLICA_SET.mark_on_all()?;
        let mut events = stream.optail.catch_up(&[])?.events()?;
        events.retain(|event| event["operationType"] == "insert");
        assert_eq!(ids(&events), [0], "{way}");
        assert!(
            !stream.optail.checkpoint(&["show"])?.exits_with(0)?.output()?.contains(r#""snapshot""#),
            "{way}"
        );
    }
    Ok(())
}
