//! Large records, and the limits of topics and requests.

use anyhow::Result;
use bson::doc;
use xtask::Wait;
use xtask::records::read_topic;

use super::managed::{MANAGED, REQUEST_LIMIT};
use crate::check::check;
use crate::fixtures::*;
use crate::kafka::with_large_document;

#[test]
fn a_topic_that_optail_creates_takes_the_largest_document() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    // JSON doubles these.
    let text = "\"".repeat((16 << 20) - 1000);
    stream.items.insert_one(doc! { "_id": 0, "text": &text }).wait()?;
    check(&stream.optail, &[], 0)?.lacks("record-limit-low")?;
    stream.optail.catch_up(&[])?;
    let [event] = &topic_events(&stream.topic())?[..] else { panic!("expected one event") };
    assert!(event["fullDocument"]["text"] == text);
    Ok(())
}

#[test]
fn a_record_above_the_request_limit_stops_the_stream_or_gets_a_dead_letter() -> Result<()> {
    // Without compression the size is held against the broker's setting. With it, only sending the record can tell.
    for (delivery, compression) in
        [("at-least-once", "none"), ("at-least-once", "zstd"), ("exactly-once", "zstd")]
    {
        let compression = format!("compression.type={compression}");
        let flags = [
            "--delivery",
            delivery,
            "--kafka-option",
            &compression,
            "--topic-option",
            "max.message.bytes=50000000",
        ];
        let stream =
            with_large_document(Stream::new()?.to(&MANAGED.broker).with(&flags), REQUEST_LIMIT + 100_000)?;
        let facts = ["insert", r#"{"_id":1}"#, "socket.request.max.bytes"];
        stream.optail.spawn(&[])?.fails_with(1, "record-too-large", &facts)?;

        let dead_letters = format!("{}-dead", stream.name);
        stream.optail.catch_up(&["--dead-letter-topic", &dead_letters])?;
        assert_eq!(record_ids(&read_topic(&MANAGED.broker, &stream.topic())?), [0, 2]);
        let [letter] = &read_topic(&MANAGED.broker, &dead_letters)?[..] else {
            panic!("expected one dead letter")
        };
        assert_eq!(letter.event()?["key"], r#"{"_id":1}"#);
    }
    Ok(())
}

#[test]
fn batches_shrink_to_a_request_limit_that_nobody_states() -> Result<()> {
    let stream = MANAGED.stream()?.with(&UNCOMPRESSED).with(&["--kafka-option", "linger.ms=200"]);
    MANAGED.cut_at(&stream, |message| message.is_request && message.bytes.len() > 300_000);
    stream.insert_padded(0..100, 20_000)?;
    stream.optail.catch_up(&[])?.reports("kafka-connection-closed", &[&stream.topic()])?;
    assert_eq!(distinct(record_ids(&read_topic(&MANAGED.broker, &stream.topic())?)), numbers(0..100));
    Ok(())
}

#[test]
fn a_large_record_is_not_blamed_for_connections_that_something_else_closes() -> Result<()> {
    let stream = MANAGED.stream()?.with(&UNCOMPRESSED);
    MANAGED.cut_at(&stream, |message| message.is_request && message.bytes.len() > 1_500_000);
    let mut run = stream.optail.start(&["--log-level", "debug"])?;
    stream.insert_padded(0..1, 2_000_000)?;
    // Only the first attempt is logged with a code. Those that repeat it are debug lines.
    run.wait_for("kafka-connection-closed", &[&stream.topic()])?;
    run.wait_until("three attempts", |run| {
        Ok(run.messages()?.iter().filter(|it| it.has(&[&stream.topic(), "closes"])).count() >= 3)
    })?;
    MANAGED.pass_all(&stream);
    run.wait_until("the record", |_| Ok(!read_topic(&MANAGED.broker, &stream.topic())?.is_empty()))
}
