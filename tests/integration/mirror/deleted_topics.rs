//! A topic that is deleted and created again gets all of its collection, and no other topic is taken for such a one.

use std::time::Duration;

use anyhow::{Result, anyhow};
use bson::DateTime;
use rdkafka::admin::{AdminOptions, NewTopic, TopicReplication};
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{Offset, TopicPartitionList};
use xtask::pool::Pool;
use xtask::records::wait_for_records;
use xtask::{Wait, wait_until};

use super::*;

pub fn mirror_from_now() -> Result<Stream> {
    let stream = mirror()?;
    Ok(Stream { optail: stream.optail.with_variable("OPTAIL_FROM", "now"), ..stream })
}

pub fn delete(topic: &str) -> Result<()> {
    BROKER.delete_topic(topic)?;
    wait_until("the topic to be gone", || Ok(BROKER.topics()?.iter().all(|(name, _)| name != topic)))
}

/// The first record of each partition is another program's tombstone.
pub fn create_with_first_record(topic: &str, age: Duration) -> Result<()> {
    BROKER.create_topic(topic, 3)?;
    let producer: FutureProducer = BROKER.client_config().create()?;
    let time = DateTime::now().timestamp_millis() - i64::try_from(age.as_millis())?;
    for partition in 0..3 {
        let tombstone = FutureRecord::<_, ()>::to(topic).partition(partition).key("other").timestamp(time);
        producer.send(tombstone, Duration::ZERO).wait().map_err(|(error, _)| error)?;
    }
    Ok(())
}

fn create_checkpoint_topic(stream: &Stream) -> Result<()> {
    let topic = stream.checkpoint_topic();
    let compacted = NewTopic::new(&topic, 1, TopicReplication::Fixed(1)).set("cleanup.policy", "compact");
    let mut created = BROKER.admin()?.create_topics([&compacted], &AdminOptions::new()).wait()?;
    created.remove(0).map(drop).map_err(|(topic, code)| anyhow!("cannot create {topic}: {code}"))
}

#[test]
fn a_topic_that_was_deleted_while_no_daemon_ran_is_filled_once_it_exists_again() -> Result<()> {
    let stream = mirror()?;
    fill(&stream.items, 0..20, 1)?;
    stream.optail.catch_up(&[])?;
    for (id, (partitions, delivery)) in (20..).zip([
        // The daemon creates it, for the next change.
        (None, "at-least-once"),
        (Some(3), "exactly-once"),
        (Some(1), "exactly-once"),
    ]) {
        delete(&stream.topic())?;
        partitions.map(|partitions| BROKER.create_topic(&stream.topic(), partitions)).transpose()?;
        fill(&stream.items, [id], 2)?;
        stream.optail.catch_up(&["--delivery", delivery])?.reports("topic-recreated", &[&stream.topic()])?;
        ensure_mirror(&BROKER, &stream.topic(), &stream.items)?;
    }
    Ok(())
}

#[test]
fn a_running_daemon_fills_a_topic_that_is_created_again_under_it() -> Result<()> {
    let stream = mirror()?;
    fill(&stream.items, 0..20, 1)?;
    stream.optail.catch_up(&[])?;
    let mut run = stream.optail.start(&[])?;
    fill(&stream.items, 20..30, 1)?;
    wait_for_records(&BROKER, &stream.topic(), 30)?;
    delete(&stream.topic())?;
    BROKER.create_topic(&stream.topic(), 3)?;
    run.wait_for("topic-recreated", &[&stream.topic()])?;
    stream.optail.verify(&[])?.exits_with(0)?;
    ensure_mirror(&BROKER, &stream.topic(), &stream.items)
}

/// Each deletion follows the last snapshot's records at once, before the daemon has had another look at its topics.
#[test]
fn a_topic_that_is_deleted_again_and_again_is_filled_each_time() -> Result<()> {
    for delivery in ["at-least-once", "exactly-once"] {
        let stream = mirror()?.with(&["--from", "snapshot"]);
        fill(&stream.items, 0..20, 1)?;
        let mut run = stream.optail.start(&["--delivery", delivery])?;
        for (snapshots, partitions) in (1..).zip([3, 3, 1, 5]) {
            run.wait_until("the snapshot", |run| Ok(run.count("snapshot-complete", &[])? >= snapshots))?;
            delete(&stream.topic())?;
            BROKER.create_topic(&stream.topic(), partitions)?;
        }
        stream.optail.verify(&[])?.exits_with(0)?;
        ensure_mirror(&BROKER, &stream.topic(), &stream.items)?;
        run.stop()?.never_reported("topic-partitions-added")?;
    }
    Ok(())
}

#[test]
fn a_topic_that_was_deleted_with_the_checkpoint_topic_is_filled() -> Result<()> {
    let stream = mirror()?.with(&["--from", "snapshot"]);
    fill(&stream.items, 0..20, 1)?;
    stream.optail.catch_up(&[])?;
    delete(&stream.topic())?;
    delete(&stream.checkpoint_topic())?;
    stream.optail.catch_up(&[])?.reports("topic-recreated", &["checkpoint topic"])?;
    ensure_mirror(&BROKER, &stream.topic(), &stream.items)?;
    stream.optail.catch_up(&[])?.never_reported("topic-recreated").map(drop)
}

#[test]
fn a_stream_with_no_full_snapshot_fills_only_the_topics_that_went_with_its_checkpoint_topic() -> Result<()> {
    let stream = mirror()?;
    create_with_first_record(&stream.topic(), Duration::from_secs(1800))?;
    fill(&stream.items, 0..20, 1)?;
    stream.optail.catch_up(&[])?;
    delete(&stream.checkpoint_topic())?;
    stream.optail.catch_up(&[])?.never_reported("snapshot-collection-started")?;
    // The new checkpoint topic must know of the collection, although that has had no change since.
    delete(&stream.topic())?;
    create_with_first_record(&stream.topic(), Duration::ZERO)?;
    stream.optail.catch_up(&[])?.reports("topic-recreated", &[&stream.topic()])?;
    ensure_mirror(&BROKER, &stream.topic(), &stream.items)?;

    delete(&stream.topic())?;
    delete(&stream.checkpoint_topic())?;
    fill(&stream.items, [20], 2)?;
    stream.optail.catch_up(&[])?.reports("topic-recreated", &["checkpoint topic"])?;
    ensure_mirror(&BROKER, &stream.topic(), &stream.items)
}

#[test]
fn partitions_that_were_added_while_the_checkpoint_topic_was_gone_leave_nothing_stale() -> Result<()> {
    let stream = mirror()?;
    create_with_first_record(&stream.topic(), Duration::from_secs(1800))?;
    stream.optail.catch_up(&[])?;
    fill(&stream.items, 0..40, 1)?;
    stream.optail.catch_up(&[])?;
    delete(&stream.checkpoint_topic())?;
    BROKER.grow_topic(&stream.topic(), 5)?;
    stream.items.delete_many(doc! { "_id": { "$lt": 20 } }).wait()?;
    stream.optail.catch_up(&[])?;
    ensure_mirror(&BROKER, &stream.topic(), &stream.items)
}

#[test]
fn a_collection_that_never_had_a_topic_needs_none_when_the_checkpoint_topic_is_lost() -> Result<()> {
    let stream = mirror_from_now()?.with(&["--create-topics", "false"]);
    fill(&stream.items, 0..20, 1)?;
    create_checkpoint_topic(&stream)?;
    stream.optail.catch_up(&[])?;
    delete(&stream.checkpoint_topic())?;
    create_checkpoint_topic(&stream)?;
    stream.optail.catch_up(&[])?.reports("topic-recreated", &["checkpoint topic"])?;
    // Nothing shows that it was not deleted too.
    BROKER.create_topic(&stream.topic(), 3)?;
    stream.optail.catch_up(&[])?;
    ensure_mirror(&BROKER, &stream.topic(), &stream.items)
}

#[test]
fn a_running_daemon_fills_a_topic_that_is_created_again_with_its_checkpoint_topic() -> Result<()> {
    for delivery in ["at-least-once", "exactly-once"] {
        let stream = mirror()?.with(&["--delivery", delivery]);
        fill(&stream.items, 0..20, 1)?;
        stream.optail.catch_up(&[])?;
        // A frozen daemon cannot notice one deletion before the other.
        let mut run = stream.optail.start(&[])?;
        run.freeze()?;
        delete(&stream.topic())?;
        delete(&stream.checkpoint_topic())?;
        create_checkpoint_topic(&stream)?;
        create_with_first_record(&stream.topic(), Duration::ZERO)?;
        fill(&stream.items, [20], 2)?;
        run.thaw()?;
        run.wait_for("topic-recreated", &["checkpoint topic"])?;
        run.wait_for("snapshot-complete", &[])?;
        stream.optail.verify(&[])?.exits_with(0)?;
        ensure_mirror(&BROKER, &stream.topic(), &stream.items).context(delivery)?;
    }
    Ok(())
}

/// That is what a daemon leaves if it is killed right after it has written to both new topics.
#[test]
fn records_and_a_checkpoint_do_not_make_new_topics_pass_for_the_old_ones() -> Result<()> {
    let stream = mirror()?;
    fill(&stream.items, 0..20, 1)?;
    stream.optail.catch_up(&[])?;
    let mut checkpoints = read_topic(&BROKER, &stream.checkpoint_topic())?;
    checkpoints.retain(|record| record.key == stream.name);
    delete(&stream.topic())?;
    delete(&stream.checkpoint_topic())?;
    create_with_first_record(&stream.topic(), Duration::ZERO)?;
    create_checkpoint_topic(&stream)?;
    copy(&checkpoints[checkpoints.len() - 1..], &stream.checkpoint_topic(), |_| false)?;
    stream.optail.on_another_host()?.catch_up(&[])?.reports("topic-recreated", &["checkpoint topic"])?;
    ensure_mirror(&BROKER, &stream.topic(), &stream.items)
}

#[test]
fn a_pool_that_is_split_by_shard_fills_a_topic_that_went_with_its_checkpoint_topic() -> Result<()> {
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?.to(&BROKER).with(&DOCUMENTS);
    let mut pool = Pool::new(&stream.optail, &CLUSTER.uri(), "shards").with_short_session_timeout();
    let daemon = pool.add(&[])?;
    fill(&stream.items, 0..20, 1)?;
    pool.wait_until_past(CLUSTER.mark()?)?;
    pool.stop()?;
    delete(&stream.topic())?;
    delete(&stream.checkpoint_topic())?;
    pool.revive(daemon)?;
    pool.run(daemon)?.wait_for("topic-recreated", &["checkpoint topic"])?;
    wait_for_records(&BROKER, &stream.topic(), 20)?;
    ensure_mirror(&BROKER, &stream.topic(), &stream.items)
}

#[test]
fn a_topic_that_retention_has_emptied_gets_no_snapshot() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with(&["--partitions", "1"]);
    fill(&stream.items, 0..5, 1)?;
    stream.optail.catch_up(&[])?;
    let mut all = TopicPartitionList::new();
    all.add_partition_offset(&stream.topic(), 0, Offset::End)?;
    BROKER.admin()?.delete_records(&all, &AdminOptions::new()).wait()?;
    stream.optail.catch_up(&[])?;
    fill(&stream.items, [5], 1)?;
    stream.optail.catch_up(&[])?;
    assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), [5]);
    Ok(())
}
