//! Tells a topic from a later one of the same name, as a topic id would. rdkafka does not show those.
//!
//! The checkpoint topic keeps one fact about each event topic: that one of its partitions had a record before some time.
//! Offsets never go back, so neither retention nor compaction can make that untrue. In a topic that was created after
//! that time, even offset 0 is later. Asking needs no permission to read the topic.

use std::collections::{BTreeMap, BTreeSet};

use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaResult;
use rdkafka::{Message, Offset, TopicPartitionList};
use serde::{Deserialize, Serialize};

use crate::kafka::checkpoint::TopicConsumer;
use crate::kafka::client::REQUEST_TIMEOUT;

const KEY_PREFIX: &str = "/age/";

/// Says that the partition had a record before this time.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct TopicAge {
    pub partition: i32,
    pub unix_millis: i64,
}

pub fn age_key(topic: &str) -> String {
    format!("{KEY_PREFIX}{topic}")
}

/// Adds or removes the age in this record of the checkpoint topic, if it has one.
pub fn apply_age(ages: &mut BTreeMap<String, TopicAge>, record: &impl Message) {
    let Some(topic) = record.key().and_then(|key| str::from_utf8(key).ok()?.strip_prefix(KEY_PREFIX)) else {
        return;
    };
    match record.payload().and_then(|value| serde_json::from_slice(value).ok()) {
        Some(age) => ages.insert(topic.to_owned(), age),
        None => ages.remove(topic),
    };
}

/// Those of the ages that are true, from two requests to each leader. The partitions must exist, and none may be given
/// twice.
pub fn true_ages<'a>(
    consumer: &TopicConsumer,
    ages: &[(&'a str, TopicAge)],
) -> KafkaResult<Vec<(&'a str, TopicAge)>> {
    if ages.is_empty() {
        return Ok(Vec::new());
    }
    let (mut ends, mut times) = (TopicPartitionList::new(), TopicPartitionList::new());
    for (topic, TopicAge { partition, unix_millis }) in ages {
        ends.add_partition_offset(topic, *partition, Offset::End)?;
        times.add_partition_offset(topic, *partition, Offset::Offset(*unix_millis))?;
    }
    // Either the partition has never had a record, or its very first is no earlier than the time.
    let mut untrue = BTreeSet::new();
    for asked in [ends, times] {
        for answer in consumer.offsets_for_times(asked, REQUEST_TIMEOUT)?.elements() {
            answer.error()?;
            if answer.offset() == Offset::Offset(0) {
                untrue.insert((answer.topic().to_owned(), answer.partition()));
            }
        }
    }
    Ok(ages
        .iter()
        .copied()
        .filter(|&(topic, age)| !untrue.contains(&(topic.to_owned(), age.partition)))
        .collect())
}
