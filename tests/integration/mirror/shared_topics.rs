//! A sweep deletes only what is the stream's own.

use anyhow::Result;
use xtask::Wait;
use xtask::records::wait_for_records;
use xtask::servers::ReplicaSetPlan;

use super::*;

/// The first release wrote the same records as this one, without the header `optail.stream`.
fn publish_as_the_first_release(stream: &Stream) -> Result<()> {
    let earlier = format!("{}-earlier", stream.name);
    fill(&stream.items, 0..10, 1)?;
    stream.optail.on_another_host()?.catch_up(&["--name", &earlier])?;
    BROKER.create_topic(&stream.topic(), 3)?;
    let records = read_topic(&BROKER, &format!("{earlier}.{}", stream.namespace()))?;
    copy(&records, &stream.topic(), |header| header != "optail.stream")
}

#[test]
fn the_keys_of_another_collection_deployment_or_program_stay() -> Result<()> {
    let stream = mirror()?;
    let (topic, elsewhere) = (format!("{}-shared", stream.name), ReplicaSetPlan::of(1).start()?);
    let stream = stream.with(&["--topic", &topic]);
    let (name, uri) = (format!("{}-other", stream.name), elsewhere.uri());
    let other =
        stream.optail.on_another_host()?.with(&["--name", &name, "--uri", &uri, "--from", "snapshot"]);

    fill(&stream.items, 0..20, 1)?;
    fill(&REPLICA_SET.collection(&stream.name, "neighbours"), 15..25, 2)?;
    stream.optail.catch_up(&[])?;
    fill(&elsewhere.collection(&stream.name, "items"), (0..3).chain(30..33), 3)?;
    other.catch_up(&[])?;
    let foreign =
        Record { partition: 0, key: r#"{"_id":40}"#.into(), value: "{}".into(), headers: BTreeMap::new() };
    copy(&[foreign], &topic, |_| false)?;

    stream.items.drop().wait()?;
    stream.optail.catch_up(&[])?;
    assert_eq!(live_ids(&topic)?, [numbers(0..3), numbers(15..25), numbers(30..33), vec![40]].concat());

    let _daemon = stream.optail.start(&[])?;
    let found = stream.optail.verify(&["--repair"])?.exits_with(0)?.events()?;
    assert!(found.iter().all(|line| line["key"]["_id"] == 40), "{found:?}");
    assert_eq!(live_ids(&topic)?, [numbers(0..3), numbers(15..25), numbers(30..33)].concat());
    Ok(())
}

#[test]
fn a_rename_within_one_topic_deletes_nothing() -> Result<()> {
    let stream = mirror()?.with(&["--topic", "{name}.all"]);
    let (topic, renamed) = (format!("{}.all", stream.name), REPLICA_SET.collection(&stream.name, "renamed"));
    fill(&stream.items, 0..300, 1)?;
    REPLICA_SET
        .admin(doc! { "renameCollection": stream.namespace(), "to": renamed.namespace().to_string() })?;
    stream.optail.catch_up(&["--snapshot-rate", "100"])?.reports("sweep-complete", &["deleted: 0"])?;
    ensure_mirror(&BROKER, &topic, &renamed)
}

#[test]
fn dropping_a_backup_in_the_same_topic_brings_back_the_documents_that_it_overwrote() -> Result<()> {
    let stream = mirror()?.with(&["--topic", "{name}.all"]);
    let topic = format!("{}.all", stream.name);
    let [older, newer] = ["older", "newer"].map(|name| REPLICA_SET.collection(&stream.name, name));
    fill(&stream.items, 0..20, 1)?;
    fill(&older, 0..30, 2)?;
    fill(&newer, 10..40, 3)?;
    for backup in [older, newer] {
        backup.drop().wait()?;
        stream.optail.catch_up(&[])?.never_reported("sweep-keys-skipped")?;
    }
    ensure_mirror(&BROKER, &topic, &stream.items)?;
    let deletes = read_topic(&BROKER, &topic)?.into_iter().filter(|record| record.value.is_empty());
    assert_eq!(deletes.count(), 20);
    let _daemon = stream.optail.start(&[])?;
    assert_eq!(stream.optail.verify(&[])?.exits_with(0)?.output()?, "");
    Ok(())
}

#[test]
fn verify_finds_the_keys_that_another_collections_deletes_have_taken() -> Result<()> {
    let stream = mirror()?.with(&["--topic", "{name}.all"]);
    let (topic, neighbours) =
        (format!("{}.all", stream.name), REPLICA_SET.collection(&stream.name, "neighbours"));
    fill(&stream.items, 0..3, 1)?;
    fill(&neighbours, 1..3, 2)?;
    neighbours.delete_one(doc! { "_id": 1 }).wait()?;
    let _daemon = stream.optail.start(&[])?;
    let found = stream.optail.verify(&[])?.exits_with(1)?.events()?;
    let found =
        Vec::from_iter(found.iter().map(|line| format!("{} {}", line["key"]["_id"], line["finding"])));
    assert_eq!(found, [r#"1 "missing""#, r#"2 "unverifiable""#]);
    stream.optail.verify(&["--repair"])?.exits_with(0)?;
    assert_eq!(live_ids(&topic)?, [0, 1, 2]);
    Ok(())
}

#[test]
fn the_keys_that_others_take_while_a_sweep_runs_stay() -> Result<()> {
    let stream = mirror()?;
    let (topic, neighbours) =
        (format!("{}-shared", stream.name), REPLICA_SET.collection(&stream.name, "neighbours"));
    let stream = stream.with(&["--topic", &topic]);
    fill(&stream.items, 100..200, 1)?;
    stream.items.drop().wait()?;
    let mut run = stream.optail.start(&["--snapshot-rate", "10", "--delivery", "exactly-once"])?;
    // The topic has been read once the first tombstone is there, and its keys are swept in order.
    wait_for_records(&BROKER, &topic, 101)?;
    let mut foreign = read_topic(&BROKER, &topic)?;
    foreign.retain(|record| record.key == r#"{"_id":199}"#);
    copy(&foreign, &topic, |_| false)?;
    fill(&neighbours, (100..198).step_by(2), 2)?;
    run.wait_for("sweep-complete", &[])?;
    assert_eq!(live_ids(&topic)?, Vec::from_iter((100..198).step_by(2).chain([199])));
    Ok(())
}

#[test]
fn keys_that_the_first_release_has_placed_move_when_partitions_are_added() -> Result<()> {
    let stream = mirror()?;
    publish_as_the_first_release(&stream)?;
    // The records come without the checkpoint that their release would have left.
    stream.optail.spawn(&["--from", "now"])?.fails_with(3, "checkpoint-lost", &[])?;
    stream.optail.checkpoint(&["set", "now"])?.exits_with(0)?;
    stream.optail.catch_up(&[])?;
    BROKER.grow_topic(&stream.topic(), 7)?;
    stream.items.update_many(doc! {}, doc! { "$set": { "v": 2 } }).wait()?;
    stream.optail.catch_up(&[])?.reports("topic-partitions-added", &[])?;
    ensure_mirror(&BROKER, &stream.topic(), &stream.items)
}

#[test]
fn a_delete_that_a_crash_has_parted_from_its_tombstone_is_swept_again() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with(&CHANGE_EVENTS).with(&COMPACTED);
    fill(&stream.items, 0..3, 1)?;
    stream.items.drop().wait()?;
    stream.optail.catch_up(&[])?;
    let (topic, mut records) = (format!("{}-cut", stream.name), read_topic(&BROKER, &stream.topic())?);
    records.retain(|record| !record.value.is_empty());
    BROKER.create_topic(&topic, 1)?;
    BROKER.set_topic_option(&topic, "cleanup.policy", "compact")?;
    copy(&records, &topic, |_| true)?;
    assert_eq!(live_ids(&topic)?, [0, 1, 2]);

    stream.optail.catch_up(&["--topic", &topic, "--from", "snapshot"])?;
    ensure_mirror(&BROKER, &topic, &stream.items)
}

#[test]
fn the_records_of_the_first_release_are_swept() -> Result<()> {
    let stream = mirror()?;
    publish_as_the_first_release(&stream)?;
    stream.items.drop().wait()?;
    stream.optail.catch_up(&["--from", "snapshot"])?.reports("sweep-complete", &["deleted: 10"])?;
    ensure_mirror(&BROKER, &stream.topic(), &stream.items)
}

/// Debezium's records have none of optail's headers, and name their connector in `source.name`.
#[test]
fn the_records_of_the_replaced_debezium_connector_are_swept_and_no_others() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with(&DEBEZIUM).with(&["--partitions", "1"]);
    let other = format!("{}-other", stream.name);
    fill(&stream.items, 0..10, 1)?;
    stream.optail.on_another_host()?.catch_up(&["--name", &other])?;
    let mut records = read_topic(&BROKER, &format!("{other}.{}", stream.namespace()))?;
    records[..6].iter_mut().for_each(|it| it.value = it.value.replace(&other, &stream.name));
    records.iter_mut().for_each(|it| {
        it.key = it.key.replace(&other.replace('-', "_"), &stream.name).replace(&other, &stream.name)
    });
    BROKER.create_topic(&stream.topic(), 1)?;
    copy(&records, &stream.topic(), |_| false)?;

    stream.items.delete_many(doc! { "_id": { "$gte": 2 } }).wait()?;
    stream.optail.catch_up(&["--from", "snapshot"])?;
    let id = |record| Ok(document_in(record)?["_id"].as_i64().unwrap_or(-1));
    let live = live_records(&BROKER, &stream.topic())?;
    assert_eq!(live.iter().map(id).collect::<Result<Vec<_>>>()?, [0, 1, 6, 7, 8, 9]);
    Ok(())
}
