//! A checkpoint that was reached with other collections or another output.

use std::ops::Range;

use anyhow::Result;
use bson::doc;
use xtask::Wait;
use xtask::daemon::Optail;
use xtask::records::read_topic;
use xtask::servers::{Broker, MongoClient};

use crate::check::check;
use crate::fixtures::*;
use crate::short_oplog::{roll_over, short_oplog};

fn insert(replica_set: &MongoClient, stream: &Stream, collection: &str, ids: Range<i64>) -> Result<()> {
    Ok(replica_set
        .collection(&stream.name, collection)
        .insert_many(ids.map(|id| doc! { "_id": id }))
        .wait()
        .map(drop)?)
}

fn watching(stream: &Stream, optail: &Optail, collections: &[&str]) -> Optail {
    let include = |optail: Optail, name| optail.with(&["--include", &format!("{}.{name}", stream.name)]);
    collections.iter().fold(optail.clone(), include)
}

fn published(stream: &Stream, collection: &str) -> Result<Vec<i64>> {
    Ok(record_ids(&read_topic(&BROKER, &format!("{0}.{0}.{collection}", stream.name))?))
}

#[test]
fn two_streams_that_share_a_name_by_mistake_each_get_all_of_their_events() -> Result<()> {
    for (delivery, keeps_its_disk) in [("at-least-once", true), ("exactly-once", false)] {
        let stream = Stream::new()?.to(&BROKER).with(&["--delivery", delivery]);
        let shop = watching(&stream, &stream.optail, &["shop"]);
        let crm = watching(&stream, &stream.optail.on_another_host()?, &["crm"]);
        for round in 0..3 {
            for optail in [&shop, &crm] {
                let first = 20 * round + 10 * i64::from(std::ptr::eq(optail, &crm));
                insert(&REPLICA_SET, &stream, "shop", first..first + 10)?;
                insert(&REPLICA_SET, &stream, "crm", first..first + 10)?;
                if keeps_its_disk { optail.clone() } else { optail.on_another_host()? }.catch_up(&[])?;
            }
        }
        assert_eq!(published(&stream, "shop")?, numbers(0..50));
        assert_eq!(published(&stream, "crm")?, numbers(0..60));
    }
    Ok(())
}

#[test]
fn on_a_cluster_a_collection_that_is_watched_again_misses_nothing_and_the_others_repeat_nothing() -> Result<()>
{
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?.to(&BROKER);
    CLUSTER.shard_by_ranges(&stream.namespace(), doc! { "_id": 1 }, &[doc! { "_id": 15 }])?;
    let stream = stream.with(&["--delivery", "exactly-once"]);
    let turns: [&[&str]; 3] = [&["items", "notes"], &["items"], &["items", "notes", "new"]];
    for (first, collections) in (0..).step_by(10).zip(turns) {
        for collection in ["notes", "items", "new"] {
            insert(&CLUSTER, &stream, collection, first..first + 10)?;
        }
        watching(&stream, &stream.optail.on_another_host()?, collections).catch_up(&[])?;
    }
    let mut items = published(&stream, "items")?;
    items.sort_unstable();
    assert_eq!(items, numbers(0..30));
    assert_eq!(published(&stream, "notes")?, numbers(0..30));
    assert_eq!(published(&stream, "new")?, numbers(20..30));
    Ok(())
}

#[test]
fn what_was_written_while_a_collection_was_excluded_is_never_published() -> Result<()> {
    let stream = Stream::new()?;
    stream.insert(0..1)?;
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [0]);
    stream.insert(1..2)?;
    let narrower = ["--include", &format!("{}.*s", stream.name), "--exclude", &stream.namespace()];
    assert!(stream.optail.catch_up(&narrower)?.events()?.is_empty());
    stream.insert(2..3)?;
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [2]);
    Ok(())
}

#[test]
fn once_the_missed_events_are_gone_a_collection_is_snapshotted_or_its_own_daemon_stops() -> Result<()> {
    let replica_set = short_oplog(1).start()?;
    let stream = Stream::on(&replica_set)?.to(&BROKER);
    let shop = watching(&stream, &stream.optail, &["shop"]);
    shop.catch_up(&[])?;
    insert(&replica_set, &stream, "shop", 0..10)?;
    let crm = watching(&stream, &stream.optail.on_another_host()?, &["crm"]);
    crm.catch_up(&[])?;
    roll_over(&replica_set, &replica_set.members[0])?;
    crm.catch_up(&["--on-history-lost", "skip"])?;

    shop.spawn(&[])?.fails_with(3, "history-lost", &[])?.reports("stream-name-reused", &[])?;
    shop.on_another_host()?.catch_up(&[])?.reports("history-lost", &["WARN"])?;
    assert_eq!(published(&stream, "shop")?, numbers(0..10));
    Ok(())
}

#[test]
fn kafka_gets_the_snapshot_that_was_tried_on_stdout_and_stdout_misses_nothing_afterwards() -> Result<()> {
    let stream = Stream::new()?.with_snapshot();
    stream.insert(0..100)?;
    assert_eq!(stream.optail.catch_up(&[])?.events()?.len(), 100);
    stream.insert(100..101)?;

    let to_kafka = stream.optail.clone().with(&["--kafka", &BROKER.address()]);
    check(&to_kafka, &[], 0)?.confirms(&["--from snapshot"])?;
    to_kafka.catch_up(&[])?;
    assert_eq!(distinct(published(&stream, "items")?), numbers(0..101));
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [100]);
    Ok(())
}

#[test]
fn other_topics_and_another_cluster_get_a_snapshot_of_their_own() -> Result<()> {
    let stream = Stream::new()?.with_snapshot();
    stream.insert(0..5)?;
    stream.optail.catch_up(&["--kafka", &BROKER.address()])?;
    // Without a --from, only the checkpoint says that consumers expect whole collections.
    let optail = stream.optail.with(&["--from", "now", "--topic", "{name}.second"]);
    let other = Broker::start()?;
    for broker in [&*BROKER, &other] {
        optail.catch_up(&["--kafka", &broker.address()])?;
        optail.catch_up(&["--kafka", &broker.address()])?;
        assert_eq!(record_ids(&read_topic(broker, &format!("{}.second", stream.name))?), numbers(0..5));
    }
    Ok(())
}

#[test]
fn two_streams_that_differ_only_in_the_topic_of_a_rule_each_get_all_of_their_events() -> Result<()> {
    let stream = Stream::new()?.with_snapshot().to(&BROKER);
    let (plain, topics) =
        (stream.optail.on_another_host()?, [stream.topic(), format!("{}.other", stream.name)]);
    let stream = stream.with_settings("[[rule]]\ncollection = 'DB.items'\ntopic = 'DB.other'")?;
    for (id, optail) in (0..4).zip([&plain, &stream.optail].into_iter().cycle()) {
        stream.insert(id..id + 1)?;
        optail.catch_up(&[])?;
    }
    assert_eq!(record_ids(&read_topic(&BROKER, &topics[0])?), numbers(0..3));
    // The second began where the first had stopped, so it got one insert before its snapshot.
    assert_eq!(record_ids(&read_topic(&BROKER, &topics[1])?), [1, 0, 1, 2, 3]);
    Ok(())
}

#[test]
fn a_collection_that_another_host_has_excluded_is_snapshotted_when_it_returns() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    stream.insert(0..1)?;
    stream.optail.on_another_host()?.catch_up(&[])?;
    stream.insert(1..3)?;
    stream.items.delete_one(doc! { "_id": 2 }).wait()?;
    stream.optail.on_another_host()?.catch_up(&["--exclude", &stream.namespace()])?;
    stream.optail.on_another_host()?.catch_up(&[])?;
    assert_eq!(published(&stream, "items")?, [0, 0, 1]);
    Ok(())
}
