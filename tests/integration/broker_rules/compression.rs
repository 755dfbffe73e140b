//! The default codec, and brokers that refuse it.

use std::collections::HashSet;

use anyhow::Result;
use xtask::records::read_topic;
use xtask::servers::proxy::Action;

use super::managed::{MANAGED, PRODUCE};
use crate::fixtures::*;

const LZ4_FRAME: [u8; 4] = [0x04, 0x22, 0x4d, 0x18];
const UNSUPPORTED_FOR_MESSAGE_FORMAT: u8 = 43;

#[test]
fn records_are_compressed_unless_an_option_says_otherwise() -> Result<()> {
    let stored_bytes = |flags: &[&str]| {
        let stream = Stream::new()?.to(&BROKER);
        stream.insert_padded(0..100, 10_000)?;
        stream.optail.catch_up(flags)?;
        assert_eq!(ids(&topic_events(&stream.topic())?), numbers(0..100));
        BROKER.stored_bytes(&stream.topic())
    };
    assert!(stored_bytes(&[])? < 100_000);
    assert!(stored_bytes(&["--kafka-option", "compression.codec=none"])? > 1_000_000);
    Ok(())
}

#[test]
fn a_broker_that_refuses_the_default_codec_gets_none_and_one_that_refuses_a_chosen_codec_stops_the_stream()
-> Result<()> {
    let stream = MANAGED.stream()?;
    stream.insert_padded(0..3, 1000)?;
    let (topic, mut compressed) = (stream.topic(), HashSet::new());
    MANAGED.set_rule(&stream, move |message| {
        let Some(name) = message.bytes.windows(topic.len()).position(|it| it == topic.as_bytes()) else {
            return Action::Pass;
        };
        if message.kafka_api_key() == PRODUCE && message.bytes.windows(4).any(|it| it == LZ4_FRAME) {
            compressed.insert((message.connection, message.bytes[8..12].to_vec()));
        }
        // A reply has its request's number. The error follows the topic, the count of partitions, and the partition.
        match !message.is_request && compressed.remove(&(message.connection, message.bytes[4..8].to_vec())) {
            true => Action::Patch { at: name + topic.len() + 6, byte: UNSUPPORTED_FOR_MESSAGE_FORMAT },
            false => Action::Pass,
        }
    });
    let chosen = stream.optail.spawn(&["--kafka-option", "compression.type=lz4", "--until", "now"])?;
    chosen.fails_with(1, "kafka-request-rejected", &["compression.type=none"])?;
    stream.optail.catch_up(&[])?.reports("kafka-compression-refused", &["WARN"])?;
    assert_eq!(distinct(record_ids(&read_topic(&MANAGED.broker, &stream.topic())?)), numbers(0..3));
    Ok(())
}
