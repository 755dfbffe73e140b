//! A broker's policy for new topics.

use anyhow::Result;
use xtask::records::{read_topic, wait_for_records};

use super::managed::{MANAGED, REQUEST_LIMIT};
use crate::check::check;
use crate::fixtures::*;

/// The stream's name chooses the rules that its topics are under.
fn stream_on(service: &str) -> Result<(Stream, String)> {
    let stream = Stream::new()?.to(&MANAGED.broker);
    let name = format!("{service}-{}", stream.name);
    Ok((stream.with(&["--name", &name]), name))
}

#[test]
fn every_topic_is_created_as_near_to_its_best_settings_as_the_policy_allows() -> Result<()> {
    let broker = &MANAGED.broker;
    for (service, segment_bytes, record_limit, delivered) in [
        ("confluent", "52428800", "8388608", &[0, 2][..]),
        ("serverless", "1073741824", "8388608", &[0, 2]),
        ("locked", "1073741824", "1048588", &[2]),
    ] {
        let (stream, name) = stream_on(service)?;
        let (topic, checkpoints) = (format!("{name}.{}", stream.namespace()), format!("{name}-checkpoints"));
        let dead_letters = format!("{name}-dead");
        stream.insert_padded(0..1, 3_000_000)?;
        stream.insert_padded(1..2, REQUEST_LIMIT)?;
        stream.insert(2..3)?;
        let optail = stream.optail.with(&["--pool", "standby", "--dead-letter-topic", &dead_letters]);
        optail.check(&[])?.exits_with(0)?;

        let mut run = optail.start(&[])?;
        run.wait_for("record-dead-lettered", &[&format!("so far: {}", 3 - delivered.len())])?;
        assert_eq!(record_ids(&wait_for_records(broker, &topic, delivered.len())?), delivered);
        run.stop()?;
        assert_eq!(read_topic(broker, &dead_letters)?.len(), 3 - delivered.len());
        assert_eq!(broker.topic_option(&topic, "max.message.bytes")?.unwrap(), record_limit);
        assert_eq!(broker.topic_option(&checkpoints, "segment.bytes")?.unwrap(), segment_bytes);
        assert_eq!(broker.topic_option(&checkpoints, "cleanup.policy")?.unwrap(), "compact");
    }
    Ok(())
}

#[test]
fn a_refusal_shows_the_brokers_own_reason() -> Result<()> {
    let too_high = ["--topic-option", "max.message.bytes=9000000"];
    for (service, flags, reason, fix) in [
        ("closed", &[][..], "only the platform team creates topics", "cleanup.policy=compact"),
        ("confluent", &too_high, "max.message.bytes must be at most 8388608", "--topic-option"),
    ] {
        let (stream, _) = stream_on(service)?;
        stream.insert(0..1)?;
        check(&stream.optail, flags, 1)?.fails("topic-settings-rejected", &[reason])?;
        stream.optail.spawn(flags)?.fails_with(1, "topic-settings-rejected", &[reason, fix])?;
    }
    Ok(())
}
