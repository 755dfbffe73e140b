//! Rules for topics, operations, partitions and compaction.

use std::collections::BTreeMap;

use anyhow::Result;
use bson::doc;
use xtask::Wait;
use xtask::records::{Record, read_topic, wait_for_records};

use crate::fixtures::*;

const BY_USER: &str = r#"
partitions = 8
[[rule]]
collection = "DB.items"
partition-by = "owner.id"
[[rule]]
collection = "DB.visits"
partition-by = "_id.user"
"#;

fn operation(record: &Record) -> &str {
    if record.value.is_empty() { "tombstone" } else { &record.headers["optail.op"] }
}

fn history(records: &[Record]) -> Vec<&str> {
    records.iter().map(operation).collect()
}

/// Where the default partitioner puts each of the users 0 to 19.
fn homes_of_users(stream: &Stream) -> Result<BTreeMap<i64, i32>> {
    REPLICA_SET.collection(&stream.name, "users").insert_many((0..20).map(|id| doc! { "_id": id })).wait()?;
    stream.optail.catch_up(&[])?;
    let users = read_topic(&BROKER, &format!("{0}.{0}.users", stream.name))?;
    Ok(users.iter().map(|record| (key_id(&record.key), record.partition)).collect())
}

#[test]
fn a_rule_sets_the_topic_and_the_operations_and_the_last_match_wins() -> Result<()> {
    let rules = "[[rule]]\ncollection = 'DB'\ntopic = 'DB-all'\noperations = ['insert', 'DELETE']\n\
                 [[rule]]\ncollection = 'DB.items'\ntopic = 'DB-{coll}'";
    let stream = Stream::new()?.with_settings(rules)?.to(&BROKER);
    for collection in [stream.items.clone(), REPLICA_SET.collection(&stream.name, "other")] {
        collection.insert_one(doc! {}).wait()?;
        collection.update_one(doc! {}, doc! { "$set": { "n": 1 } }).wait()?;
        collection.delete_one(doc! {}).wait()?;
        collection.drop().wait()?;
    }
    stream.optail.catch_up(&[])?;
    for topic in ["all", "items"] {
        assert_eq!(history(&read_topic(&BROKER, &format!("{}-{topic}", stream.name))?), ["insert", "delete"]);
    }
    Ok(())
}

#[test]
fn one_users_changes_from_several_collections_meet_in_one_partition() -> Result<()> {
    let stream = Stream::new()?.with_settings(BY_USER)?.to(&BROKER);
    keep_pre_images(&REPLICA_SET, &stream.name, "items")?;
    let visits = REPLICA_SET.collection(&stream.name, "visits");
    stream
        .items
        .insert_many((0..20).map(|user| doc! { "_id": 100 + user, "owner": { "id": user } }))
        .wait()?;
    visits.insert_many((0..20_i64).map(|user| doc! { "_id": { "user": user, "day": 1 } })).wait()?;
    for collection in [&stream.items, &visits] {
        collection.update_many(doc! {}, doc! { "$set": { "n": 1 } }).wait()?;
        collection.delete_many(doc! {}).wait()?;
    }
    let homes = homes_of_users(&stream)?;

    let (items, visits) = (
        read_topic(&BROKER, &stream.topic())?,
        read_topic(&BROKER, &format!("{0}.{0}.visits", stream.name))?,
    );
    assert_eq!((items.len(), visits.len()), (60, 60));
    for record in &items {
        assert_eq!(record.partition, homes[&(key_id(&record.key) - 100)]);
        assert!(
            !record.value.contains("fullDocumentBeforeChange"),
            "an image is published only if asked for"
        );
    }
    for record in &visits {
        assert_eq!(record.partition, homes[&record.event()?["documentKey"]["_id"]["user"].as_i64().unwrap()]);
    }
    Ok(())
}

#[test]
fn a_document_whose_field_changes_is_seen_to_leave_one_partition_and_enter_another() -> Result<()> {
    for (flags, old_partition) in [
        (&[][..], &["insert", "update", "update"][..]),
        (&["--tombstones"], &["insert", "update", "update", "tombstone"]),
        (&["--value", "document"], &["insert", "update", "tombstone"]),
    ] {
        let stream = Stream::new()?
            .with_settings(BY_USER)?
            .to(&BROKER)
            .with(flags)
            .with(&["--full-document", "exact"]);
        keep_pre_images(&REPLICA_SET, &stream.name, "items")?;
        let homes = homes_of_users(&stream)?;
        let mut pairs = homes.iter().flat_map(|a| homes.iter().map(move |b| (a, b)));
        let ((first, home), (neighbour, _)) =
            pairs.find(|(a, b)| a.0 < b.0 && a.1 == b.1).expect("twenty users share eight partitions");
        let (stranger, away) = homes.iter().find(|(_, partition)| *partition != home).unwrap();
        stream.items.insert_one(doc! { "_id": 1, "owner": { "id": first } }).wait()?;
        for owner in [neighbour, stranger] {
            stream.items.update_one(doc! {}, doc! { "$set": { "owner.id": owner } }).wait()?;
        }
        stream.optail.catch_up(&[])?;

        let (old, new): (Vec<_>, Vec<_>) =
            read_topic(&BROKER, &stream.topic())?.into_iter().partition(|it| it.partition == *home);
        assert_eq!(history(&old), old_partition);
        assert_eq!((history(&new), new[0].partition), (vec!["update"], *away));
    }
    Ok(())
}

#[test]
fn a_field_that_updates_would_not_show_is_refused_at_start() -> Result<()> {
    let stream = Stream::new()?.with_settings(BY_USER)?.to(&BROKER);
    stream.insert(0..1)?;
    stream.optail.spawn(&[])?.fails_with(2, "pre-images-disabled", &[r#""owner.id""#])?;

    std::fs::write(
        stream.optail.home().join("optail.toml"),
        format!(
            "[[rule]]\ncollection = '{}'\npartition-by = 'owner.id'\noperations = ['insert']",
            stream.name
        ),
    )?;
    stream.optail.catch_up(&[])?;
    assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), [0]);
    Ok(())
}

#[test]
fn topics_partitioned_by_a_field_must_have_as_many_partitions() -> Result<()> {
    let stream =
        Stream::new()?.with_settings("[[rule]]\ncollection = 'DB'\npartition-by = '_id'")?.to(&BROKER);
    BROKER.create_topic(&stream.topic(), 3)?;
    stream.insert(0..1)?;
    REPLICA_SET.collection(&stream.name, "other").insert_one(doc! {}).wait()?;
    stream.optail.spawn(&["--partitions", "4"])?.fails_with(
        1,
        "topic-partitions-differ",
        &["has 3", "has 4"],
    )?;
    // A later run, which would publish to neither.
    stream.optail.checkpoint(&["set", "now"])?.exits_with(0)?;
    stream.optail.spawn(&[])?.fails_with(1, "topic-partitions-differ", &["has 3", "has 4"])?;
    Ok(())
}

#[test]
fn a_document_that_moves_and_is_gone_by_its_lookup_leaves_nothing_behind() -> Result<()> {
    let flags = ["--full-document", "lookup", "--value", "document"];
    let stream = Stream::new()?.with_settings(BY_USER)?.to(&BROKER).with(&flags);
    keep_pre_images(&REPLICA_SET, &stream.name, "items")?;
    let homes = homes_of_users(&stream)?;
    let (stranger, _) = homes.iter().find(|(_, partition)| **partition != homes[&0]).unwrap();
    stream.items.insert_one(doc! { "_id": 1, "owner": { "id": 0 } }).wait()?;
    stream.items.update_one(doc! {}, doc! { "$set": { "owner.id": stranger } }).wait()?;
    stream.items.delete_one(doc! {}).wait()?;
    stream.optail.catch_up(&[])?;

    let records = read_topic(&BROKER, &stream.topic())?;
    let last_of_each =
        BTreeMap::from_iter(records.iter().map(|record| (record.partition, operation(record))));
    assert_eq!(Vec::from_iter(last_of_each.into_values()), ["tombstone"; 2]);
    Ok(())
}

#[test]
fn partitions_that_are_added_are_used_without_a_restart() -> Result<()> {
    let stream =
        Stream::new()?.with_settings("[[rule]]\ncollection = 'DB'\npartition-by = '_id'")?.to(&BROKER);
    let mut run = stream.optail.start(&["--partitions", "1"])?;
    under_writes(&stream, || {
        wait_for_records(&BROKER, &stream.topic(), 1)?;
        BROKER.grow_topic(&stream.topic(), 2)?;
        run.wait_until("a record in the new partition", |_| {
            Ok(read_topic(&BROKER, &stream.topic())?.iter().any(|record| record.partition == 1))
        })
    })
    .map(drop)
}

#[test]
fn a_broadcast_collection_reaches_every_partition() -> Result<()> {
    let stream = Stream::new()?
        .with_settings("[[rule]]\ncollection = 'DB.items'\nbroadcast = true\ntombstones = true")?
        .to(&BROKER);
    stream.insert(0..2)?;
    stream.items.delete_one(doc! { "_id": 0 }).wait()?;
    stream.optail.catch_up(&["--partitions", "3"])?;

    let mut records = read_topic(&BROKER, &stream.topic())?;
    records.sort_by_key(|record| record.partition);
    assert_eq!(history(&records), ["insert", "insert", "delete", "tombstone"].repeat(3));
    assert_eq!(record_ids(&records), [0, 1, 0, 0].repeat(3));
    Ok(())
}

#[test]
fn a_compacted_topic_takes_documents_and_tombstones_but_no_partial_update() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    stream.insert(0..2)?;
    stream.items.update_many(doc! {}, doc! { "$set": { "n": 1 } }).wait()?;
    stream.items.delete_one(doc! { "_id": 1 }).wait()?;
    let facts = ["compact", "--full-document lookup"];
    stream.optail.spawn(&["--topic-option", "cleanup.policy=compact"])?.fails_with(
        2,
        "settings-conflict",
        &facts,
    )?;
    stream.optail.spawn(&["--value", "document"])?.fails_with(
        2,
        "settings-conflict",
        &["value", "update"],
    )?;
    BROKER.create_topic(&stream.topic(), 1)?;
    BROKER.set_topic_option(&stream.topic(), "cleanup.policy", "compact")?;
    stream.optail.spawn(&[])?.fails_with(1, "topic-compacted", &facts)?;

    stream.optail.catch_up(&["--full-document", "lookup", "--value", "document"])?;
    let records = read_topic(&BROKER, &stream.topic())?;
    let values: Vec<_> = records.iter().map(|record| record.value.as_str()).collect();
    assert_eq!(values, [r#"{"_id":0}"#, r#"{"_id":1}"#, r#"{"_id":0,"n":1}"#, ""]);
    assert_eq!(record_ids(&records), [0, 1, 0, 1]);
    Ok(())
}
