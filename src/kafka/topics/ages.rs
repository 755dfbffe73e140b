//! Asks the brokers whether [`AgeNote`]s are true. That needs no permission to read the topics.

use std::collections::BTreeSet;

use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};

use crate::kafka::checkpoint::TopicConsumer;
use crate::kafka::client::REQUEST_TIMEOUT;
use crate::sink::AgeNote;

pub fn confirm_ages(consumer: &TopicConsumer, mut notes: Vec<AgeNote>) -> KafkaResult<BTreeSet<AgeNote>> {
    let mut confirmed = BTreeSet::new();
    // A request may name a partition only once.
    while !notes.is_empty() {
        let mut named = BTreeSet::new();
        let asked = Vec::from_iter(notes.extract_if(.., |note| named.insert(partition_of(note))));
        let younger = younger_partitions(consumer, &asked)?;
        confirmed.extend(asked.into_iter().filter(|note| !younger.contains(&partition_of(note))));
    }
    Ok(confirmed)
}

/// Those that have never had a record, and those whose very first record is no earlier than their note's time.
fn younger_partitions(consumer: &TopicConsumer, notes: &[AgeNote]) -> KafkaResult<BTreeSet<(String, i32)>> {
    let (mut ends, mut times) = (TopicPartitionList::new(), TopicPartitionList::new());
    for AgeNote { topic, partition, unix_millis } in notes {
        ends.add_partition_offset(topic, *partition, Offset::End)?;
        times.add_partition_offset(topic, *partition, Offset::Offset(*unix_millis))?;
    }
    let mut younger = BTreeSet::new();
    for asked in [ends, times] {
        for answer in consumer.offsets_for_times(asked, REQUEST_TIMEOUT)?.elements() {
            answer.error()?;
            if answer.offset() == Offset::Offset(0) {
                younger.insert((answer.topic().to_owned(), answer.partition()));
            }
        }
    }
    Ok(younger)
}

fn partition_of(note: &AgeNote) -> (String, i32) {
    (note.topic.clone(), note.partition)
}
