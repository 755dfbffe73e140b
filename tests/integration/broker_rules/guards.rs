//! The checks of a topic's settings never pass when those cannot be read, and they cost few requests.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use bson::doc;
use xtask::Wait;
use xtask::records::{end_offsets, read_topic, wait_for_records};
use xtask::servers::proxy::Action;

use super::managed::{DESCRIBE_CONFIGS, MANAGED, METADATA};
use crate::fixtures::*;

/// `check` and `run` must ask until they have an answer about `topic`, and then refuse it.
fn is_refused_once_described(stream: &Stream, topic: String, code: &str) -> Result<()> {
    let described = topic.clone();
    stream.insert(0..1)?;
    stream.items.update_one(doc! {}, doc! { "$set": { "n": 1 } }).wait()?;
    MANAGED.cut_at(stream, move |message| {
        message.kafka_api_key() == DESCRIBE_CONFIGS && message.contains(&topic)
    });
    let (check, mut run) = (stream.optail.check(&[])?, stream.optail.spawn(&["--until", "now"])?);
    run.wait_for("kafka-unreachable|kafka-request-failed", &["WARN", &described])?;
    check.exits_with(1)?;
    MANAGED.pass_all(stream);
    run.fails_with(1, code, &[&described, "cleanup.policy=delete"])?;
    assert!(read_topic(&MANAGED.broker, &stream.topic())?.is_empty());
    Ok(())
}

#[test]
fn a_failed_describe_configs_lets_no_partial_update_into_a_compacted_topic() -> Result<()> {
    let stream = MANAGED.stream()?;
    MANAGED.broker.create_topic(&stream.topic(), 1)?;
    MANAGED.broker.set_topic_option(&stream.topic(), "cleanup.policy", "compact")?;
    is_refused_once_described(&stream, stream.topic(), "topic-compacted")
}

#[test]
fn a_failed_describe_configs_lets_no_checkpoint_into_a_topic_that_would_delete_it() -> Result<()> {
    let stream = MANAGED.stream()?;
    MANAGED.broker.create_topic(&stream.checkpoint_topic(), 1)?;
    is_refused_once_described(&stream, stream.checkpoint_topic(), "topic-not-compacted")
}

#[test]
fn compaction_that_is_turned_on_stops_a_running_daemon() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    let run = stream.optail.start(&[])?;
    under_writes(&stream, || {
        wait_for_records(&BROKER, &stream.topic(), 1)?;
        BROKER.set_topic_option(&stream.topic(), "cleanup.policy", "compact")?;
        run.fails_with(1, "topic-compacted", &[&stream.topic()])
    })
    .map(drop)
}

#[test]
fn lookups_for_placed_records_grow_with_neither_records_nor_topics() -> Result<()> {
    const TOPICS: usize = 20;
    let rules = "[[rule]]\ncollection = 'DB.placed*'\npartition-by = '_id'\n[[rule]]\ncollection = 'DB.shared*'\nbroadcast = true";
    let stream = MANAGED.stream()?.with_settings(rules)?;
    let collections = Vec::from_iter((0..TOPICS).map(|n| format!("{}{n}", ["placed", "shared"][n % 2])));
    let last_topic = format!("{0}.{0}.{1}", stream.name, collections[TOPICS - 1]);
    let write_to_each = || {
        collections.iter().try_for_each(|name| {
            REPLICA_SET.collection(&stream.name, name).insert_one(doc! {}).wait().map(drop)
        })
    };
    write_to_each()?;
    stream.optail.catch_up(&[])?;
    let (mut run, mut rounds) = (stream.optail.start(&[])?, 1);
    let mut publish_to_each = || {
        write_to_each()?;
        rounds += 1;
        run.wait_until("a record in each topic", |_| Ok(end_offsets(&MANAGED.broker, &last_topic)? >= rounds))
    };
    publish_to_each()?;

    let (lookups, began) = (Arc::new(Mutex::new(Vec::new())), Instant::now());
    let (seen, checkpoints) = (Arc::clone(&lookups), stream.checkpoint_topic());
    MANAGED.set_rule(&stream, move |message| {
        if [METADATA, DESCRIBE_CONFIGS].contains(&message.kafka_api_key()) && !message.contains(&checkpoints)
        {
            seen.lock().unwrap().push(String::from_utf8_lossy(message.bytes).into_owned());
        }
        Action::Delay(Duration::from_millis(20))
    });
    // This is long enough for the cached metadata of the topics to expire twice.
    while began.elapsed() < Duration::from_secs(5) {
        publish_to_each()?;
    }
    let (lookups, seconds) = (lookups.lock().unwrap().clone(), began.elapsed().as_secs());
    assert!(lookups.len() as u64 <= seconds + 5, "in {seconds} s: {lookups:#?}");
    Ok(())
}
