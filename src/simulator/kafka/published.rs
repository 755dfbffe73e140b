//! The event topics as a sweep reads them back. A read takes no time, and fails while Kafka or a transaction would make
//! it wait.

use std::collections::BTreeSet;

use super::broker::KafkaModel;
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::simulator::link::{Link, no_answer};
use crate::simulator::world::{PlantedBug, Published, Service};
use crate::sink::{
    Access, AgeNote, ConsumedRecord, Destination, EndOffsets, PartitionCounts, PlacementNote,
    PublishedTopics, ReadBack, SchemaLog, TopicState, Visit,
};
use crate::state::Checkpoint;

#[derive(Clone)]
pub struct SimTopics(pub Link);

impl SimTopics {
    fn ask<T>(&self, serve: impl FnOnce(&mut KafkaModel) -> T) -> Result<T> {
        self.0.world.with(|world| {
            if world.kafka.is_down || world.processes[self.0.process].cut_off_from == Some(Service::Kafka) {
                return Err(no_answer(Service::Kafka, "does not answer"));
            }
            Ok(serve(&mut world.kafka))
        })
    }

    fn read(&self, topic: &str, is_only_first: bool, visit: Visit<'_>) -> Result<EndOffsets> {
        let is_open = || Failure::transient(Code::KafkaTransactionOpen, "a transaction is open", "wait");
        let mut records = self.ask(|kafka| kafka.settled_records(topic))?.ok_or_else(is_open)?;
        if self.0.world.with(|world| world.planted_bug == Some(PlantedBug::IncompleteReadBack)) {
            records.drain(..records.len() / 2);
        }
        let mut seen = BTreeSet::new();
        self.visit_all(topic, records, &mut |record| {
            if seen.insert(record.partition) || !is_only_first { visit(record) } else { Ok(()) }
        })
    }

    /// All partitions are one log, so they end at one offset.
    fn visit_all(&self, topic: &str, records: Vec<(i64, Published)>, visit: Visit<'_>) -> Result<EndOffsets> {
        let (partitions, end) = self.ask(|kafka| (kafka.partitions(topic), kafka.end_of_events()))?;
        for (offset, Published { json, record, .. }) in records {
            let Some(record) = record else { continue };
            for partition in record.partition.map_or(0..partitions, |only| only..only + 1) {
                visit(ConsumedRecord {
                    partition,
                    offset,
                    key: &record.key,
                    value: &json,
                    id: Some(record.id),
                    operation: Some(record.operation.as_bytes()),
                    namespace: Some(record.destination.namespace.as_bytes()),
                    stream: Some(record.destination.stream.as_bytes()),
                })?;
            }
        }
        Ok(vec![end])
    }
}

impl ReadBack for SimTopics {
    fn reader(&self) -> Result<Box<dyn PublishedTopics>> {
        Ok(Box::new(self.clone()))
    }

    fn schema_log(&self, _: Access) -> Option<Box<dyn SchemaLog>> {
        None
    }
}

impl PublishedTopics for SimTopics {
    fn partition_counts(&self) -> Result<PartitionCounts> {
        self.ask(|kafka| kafka.partition_counts.clone().into_iter().collect())
    }

    fn topic_of(&self, Destination { topic, .. }: &Destination) -> Result<Option<String>> {
        self.ask(|kafka| kafka.partition_counts.contains_key(topic).then(|| topic.clone()))
    }

    fn describe(&self, topic: &str) -> Result<Option<TopicState>> {
        self.ask(|kafka| {
            Some(TopicState {
                partitions: *kafka.partition_counts.get(topic)?,
                may_be_compacted: kafka.is_compacted,
            })
        })
    }

    fn is_empty(&self, topic: &str) -> Result<bool> {
        self.ask(|kafka| kafka.settled_records(topic).is_some_and(|records| records.is_empty()))
    }

    fn read_first(&self, topic: &str, visit: Visit<'_>) -> Result<()> {
        self.read(topic, true, visit).map(drop)
    }

    fn read_ends(&self, topic: &str, visit: Visit<'_>) -> Result<()> {
        self.read_tail(topic, &mut vec![0], visit)
    }

    fn read_all(&self, topic: &str, visit: Visit<'_>) -> Result<EndOffsets> {
        self.read(topic, false, visit)
    }

    fn read_tail(&self, topic: &str, offsets: &mut EndOffsets, visit: Visit<'_>) -> Result<()> {
        *offsets = self.visit_all(topic, self.ask(|kafka| kafka.records_from(topic, offsets[0]))?, visit)?;
        Ok(())
    }

    fn placement_notes(&self) -> Result<BTreeSet<PlacementNote>> {
        self.ask(|kafka| kafka.placement_notes.clone())
    }

    fn add_placement_notes(&self, notes: &[PlacementNote]) -> Result<()> {
        self.ask(|kafka| kafka.placement_notes.extend(notes.iter().cloned()))
    }

    fn remove_placement_notes(&self, notes: &[PlacementNote]) -> Result<()> {
        self.ask(|kafka| kafka.placement_notes.retain(|note| !notes.contains(note)))
    }

    /// The model deletes no topics, so it keeps no ages.
    fn age_notes(&self) -> Result<BTreeSet<AgeNote>> {
        Ok(BTreeSet::new())
    }

    fn add_age_notes(&self, _: &[AgeNote]) -> Result<()> {
        Ok(())
    }

    fn remove_age_notes(&self, _: &[AgeNote]) -> Result<()> {
        Ok(())
    }

    fn confirm_ages(&self, _: Vec<AgeNote>) -> Result<BTreeSet<AgeNote>> {
        Ok(BTreeSet::new())
    }

    fn other_streams(&self) -> Result<Vec<(String, Option<Checkpoint>)>> {
        Ok(Vec::new())
    }
}
