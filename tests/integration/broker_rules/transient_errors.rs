//! Errors that look permanent, but are transient.

use std::collections::BTreeMap;
use std::mem::replace;

use anyhow::Result;
use bson::doc;
use xtask::Wait;
use xtask::daemon::Run;
use xtask::records::read_topic;
use xtask::servers::proxy::{Action, Message};

use super::managed::{MANAGED, PRODUCE, SASL_HANDSHAKE};
use crate::fixtures::*;

const POISON: &str = "poison";

fn delivered(stream: &Stream) -> Result<Vec<i64>> {
    Ok(distinct(record_ids(&read_topic(&MANAGED.broker, &stream.topic())?)))
}

fn position_of(message: &Message<'_>, part: &[u8]) -> Option<usize> {
    message.bytes.windows(part.len()).position(|window| window == part)
}

/// The batch then fails its checksum, and the broker answers CORRUPT_MESSAGE.
fn corrupt_poison(message: &Message<'_>) -> Option<Action> {
    let at = position_of(message, POISON.as_bytes()).filter(|_| message.kafka_api_key() == PRODUCE)?;
    Some(Action::Patch { at, byte: b'P' })
}

#[test]
fn a_connection_closed_at_the_sasl_handshake_is_made_again() -> Result<()> {
    let stream = MANAGED.stream()?;
    stream.optail.catch_up(&[])?;
    stream.insert(0..1)?;
    MANAGED.cut_at(&stream, |message| message.kafka_api_key() == SASL_HANDSHAKE);
    let mut run = stream.optail.spawn(&["--until", "now"])?;
    run.wait_for("kafka-unreachable|kafka-request-failed", &["WARN"])?;
    MANAGED.pass_all(&stream);
    assert!(!run.exits_with(0)?.never_reported("kafka-auth-failed")?.log()?.contains("password"));
    assert_eq!(delivered(&stream)?, [0]);
    Ok(())
}

#[test]
fn a_rejected_password_is_read_again_and_stops_the_stream_only_if_that_is_rejected_too() -> Result<()> {
    let stream = MANAGED.stream_as("lone")?;
    let run = outlives_a_change_of_password(&stream, "lone")?;
    MANAGED.change_password(&stream, "lone", "third")?;
    stream.insert(1..2)?;
    run.fails_with(1, "kafka-auth-failed", &["invalid credentials"])?
        .reports("kafka-auth-failed", &["WARN", "--kafka-password-file"])
        .map(drop)
}

#[test]
fn a_daemon_of_a_pool_takes_up_a_new_password_too_and_exits_at_a_wrong_one() -> Result<()> {
    let stream = MANAGED.stream_as("pooled")?.with(&["--pool", "standby"]);
    let run = outlives_a_change_of_password(&stream, "pooled")?;
    MANAGED.change_password(&stream, "pooled", "third")?;
    run.fails_with(1, "kafka-auth-failed", &["invalid credentials"]).map(drop)
}

fn outlives_a_change_of_password(stream: &Stream, user: &str) -> Result<Run> {
    let mut run = stream.optail.start(&[])?;
    std::fs::write(stream.optail.home().join("password"), "second")?;
    MANAGED.change_password(stream, user, "second")?;
    stream.insert(0..1)?;
    run.wait_until("the record", |_| Ok(delivered(stream)? == [0]))?;
    Ok(run)
}

#[test]
fn too_few_brokers_for_a_new_topic_are_waited_for_once_the_stream_has_run() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    stream.optail.catch_up(&[])?;
    stream.insert(0..1)?;
    let mut run = stream.optail.spawn(&["--replication-factor", "2", "--until", "now"])?;
    run.wait_for("topic-settings-rejected", &["WARN"])?;
    BROKER.create_topic(&stream.topic(), 1)?;
    run.exits_with(0)?.reports("topic-settings-rejected", &["only 1 broker(s) are registered"])?;
    assert_eq!(ids(&topic_events(&stream.topic())?), [0]);
    Ok(())
}

#[test]
fn a_batch_that_is_corrupted_on_its_way_is_sent_again_with_the_cause_in_the_log() -> Result<()> {
    let stream = MANAGED.stream()?;
    stream.items.insert_one(doc! { "_id": 0, "note": POISON }).wait()?;
    MANAGED.set_rule(&stream, |message| corrupt_poison(message).unwrap_or(Action::Pass));
    let mut run = stream.optail.spawn(&["--until", "now"])?;
    run.wait_for("kafka-stalled", &[])?;
    MANAGED.pass_all(&stream);
    run.exits_with(0)?
        .reports("kafka-stalled", &[&format!("{} [0]", stream.topic()), "Broker: Invalid message"])?;
    assert_eq!(delivered(&stream)?, [0]);
    Ok(())
}

#[test]
fn a_partitions_first_batch_is_not_overtaken_when_it_fails() -> Result<()> {
    for delivery in ["at-least-once", "exactly-once"] {
        let stream = MANAGED.stream()?.with(&["--kafka-option", "batch.num.messages=1"]);
        stream.items.insert_many([doc! { "_id": 0, "note": POISON }, doc! { "_id": 1 }]).wait()?;
        let mut has_failed = false;
        // The broker knows no topic of the altered name, and answers as it does while it creates a partition.
        MANAGED.set_rule(&stream, move |message| {
            let topic = position_of(message, b"items").filter(|_| message.contains(POISON));
            let first = topic.filter(|_| !replace(&mut has_failed, true));
            first.map_or(Action::Pass, |at| Action::Patch { at, byte: b'I' })
        });
        stream.optail.catch_up(&["--delivery", delivery])?;
        assert_eq!(record_ids(&read_topic(&MANAGED.broker, &stream.topic())?), [0, 1], "{delivery}");
    }
    Ok(())
}

#[test]
fn records_that_outlive_their_checkpoint_are_moved_when_partitions_are_added() -> Result<()> {
    let stream = MANAGED.stream()?.with(&["--value", "document", "--full-document", "lookup"]);
    stream.optail.catch_up(&[])?;
    stream.insert(0..20)?;
    let (topic, mut has_records) = (stream.topic(), false);
    MANAGED.set_rule(&stream, move |message| {
        let is_produce = message.kafka_api_key() == PRODUCE;
        let is_checkpoint = is_produce && message.contains("-checkpoints");
        has_records |= is_produce && !is_checkpoint && message.contains(&topic);
        if is_checkpoint && has_records { Action::BlackHole } else { Action::Pass }
    });
    let mut run = stream.optail.start(&[])?;
    run.wait_until("the records", |_| Ok(delivered(&stream)?.len() == 20))?;
    run.kill()?;
    MANAGED.pass_all(&stream);
    MANAGED.broker.grow_topic(&stream.topic(), 5)?;
    stream.optail.catch_up(&[])?;

    let records = read_topic(&MANAGED.broker, &stream.topic())?;
    let last = BTreeMap::from_iter(records.into_iter().map(|it| ((it.partition, it.key), it.value)));
    assert_eq!(last.values().filter(|value| !value.is_empty()).count(), 20);
    Ok(())
}

#[test]
fn of_a_batch_that_is_called_invalid_only_the_record_at_fault_gets_a_dead_letter() -> Result<()> {
    /// In a reply: the error code 2, and then no offset.
    const CORRUPT_MESSAGE: [u8; 10] = [0, 2, 255, 255, 255, 255, 255, 255, 255, 255];
    const INVALID_RECORD: u8 = 87;
    let stream = MANAGED.stream()?.with(&["--kafka-option", "linger.ms=200"]);
    let documents =
        [doc! { "_id": 0, "note": "x".repeat(1000) }, doc! { "_id": 1, "note": POISON }, doc! { "_id": 2 }];
    stream.items.insert_many(documents).wait()?;
    // This imitates a broker that rejects a batch without saying which record is invalid.
    MANAGED.set_rule(&stream, |message| {
        let code = position_of(message, &CORRUPT_MESSAGE)
            .filter(|_| !message.is_request && message.contains(".items"));
        let invalid = code.map(|at| Action::Patch { at: at + 1, byte: INVALID_RECORD });
        invalid.or_else(|| corrupt_poison(message)).unwrap_or(Action::Pass)
    });
    let dead_letters = format!("{}-dead", stream.name);
    stream.optail.catch_up(&["--dead-letter-topic", &dead_letters])?;

    assert_eq!(delivered(&stream)?, [0, 2]);
    let [letter] = &read_topic(&MANAGED.broker, &dead_letters)?[..] else {
        panic!("expected one dead letter")
    };
    assert_eq!(letter.event()?["key"], r#"{"_id":1}"#);
    Ok(())
}
