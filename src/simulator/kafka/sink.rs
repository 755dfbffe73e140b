use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::broker::{KafkaModel, ProducerId, TopicRecord};
use crate::failure::Result;
use crate::kafka::{CheckpointTopicSink, Claim};
use crate::simulator::link::Link;
use crate::simulator::world::{KeyedRecord, PlantedBug, Published, Service, WorldState};
use crate::sink::{PlacementNote, Record, Records, SendError, Sink};
use crate::state::Checkpoint;

/// Like librdkafka's producer, it holds records for a time, and a crash loses those.
pub struct SimKafkaSink {
    link: Link,
    /// `None` for at-least-once delivery.
    producer: Option<ProducerId>,
    is_pooled: bool,
    token: Option<String>,
    unsent: Vec<Published>,
    /// As they were when it first wrote to each topic. It never learns of more.
    partition_counts: BTreeMap<String, i32>,
    /// The collections that it has written for, and the notes of those that it has yet to commit.
    placements: (BTreeSet<String>, Vec<PlacementNote>),
}

impl SimKafkaSink {
    pub fn new(link: Link, producer: Option<ProducerId>, is_pooled: bool) -> Self {
        let (token, unsent, partition_counts, placements) = Default::default();
        Self { link, producer, is_pooled, token, unsent, partition_counts, placements }
    }

    async fn produce(&self, values: Vec<Published>, records: Vec<TopicRecord>) -> Result<()> {
        let produce = |world: &mut WorldState| {
            let events = values.into_iter().map(|event| Published { visible_at: Instant::now(), ..event });
            world.kafka.produce(self.producer.as_ref(), events.collect(), records)
        };
        self.link.call_until_answered(Service::Kafka, KafkaModel::reachability, produce).await
    }

    async fn flush(&mut self) -> Result<()> {
        let values = std::mem::take(&mut self.unsent);
        if values.is_empty() { Ok(()) } else { self.produce(values, Vec::new()).await }
    }

    fn write_placement_notes(&mut self) {
        self.link.world.with(|world| world.kafka.placement_notes.extend(self.placements.1.drain(..)));
    }
}

impl Sink for SimKafkaSink {
    async fn send(&mut self, records: &Records) -> Result<(), SendError> {
        for Record { id, operation, destination, placement, key, value, .. } in records.index.iter().cloned()
        {
            let (topic, key) = (destination.topic.clone(), records.bytes[key].to_vec());
            let partitions = *self.partition_counts.entry(topic.clone()).or_insert_with(|| {
                self.link.world.with(|world| *world.kafka.partition_counts.entry(topic.clone()).or_insert(1))
            });
            let (partition, collection) =
                (placement.partition(&key, partitions), destination.namespace.clone());
            if partition >= Some(partitions) {
                return Err(SendError::Outdated);
            }
            if matches!(operation, "insert" | "update" | "replace")
                && self.placements.0.insert(collection.clone())
            {
                self.placements.1.push(PlacementNote { topic: topic.clone(), partitions, collection });
                if self.producer.is_none() {
                    self.write_placement_notes();
                }
            }
            let (json, record) =
                (records.bytes[value].to_vec(), KeyedRecord { key, partition, id, operation, destination });
            self.unsent.push(Published { topic, json, record: Some(record), visible_at: Instant::now() });
        }
        if self.link.world.with(|world| world.rng.bool()) {
            self.flush().await?;
        }
        Ok(())
    }

    async fn commit(&mut self, checkpoints: &[Checkpoint]) -> Result<()> {
        if self.link.world.with(|world| world.planted_bug != Some(PlantedBug::EarlyCheckpoint)) {
            self.flush().await?;
        }
        let record = |checkpoint: &Checkpoint| TopicRecord::Checkpoint {
            checkpoint: Box::new(Checkpoint::decode(&checkpoint.encode(), "the model").unwrap()),
            transactional: self.producer.is_some(),
            pooled: self.is_pooled,
            writer: self.token.clone(),
        };
        self.produce(Vec::new(), checkpoints.iter().map(record).collect()).await?;
        self.write_placement_notes();
        let Some(producer) = &self.producer else { return self.flush().await };
        let commit = |world: &mut WorldState| world.kafka.end_transaction(producer, true);
        self.link.call(Service::Kafka, Duration::from_secs(30), KafkaModel::reachability, commit).await?
    }

    fn is_transactional(&self) -> bool {
        self.producer.is_some()
    }
}

impl CheckpointTopicSink for SimKafkaSink {
    fn set_claim(&mut self, claim: Claim) {
        self.token = Some(claim.token);
    }
}

impl Drop for SimKafkaSink {
    /// A process that crashes leaves its transaction open.
    fn drop(&mut self) {
        if let Some(producer) = self.producer.as_ref().filter(|_| !self.link.is_dead()) {
            self.link.world.with(|world| drop(world.kafka.end_transaction(producer, false)));
        }
    }
}
