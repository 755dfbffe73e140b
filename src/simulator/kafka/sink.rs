use std::time::Duration;

use tokio::time::Instant;

use super::broker::{KafkaModel, ProducerId, TopicRecord};
use crate::failure::Result;
use crate::kafka::{CheckpointTopicSink, Claim};
use crate::simulator::link::Link;
use crate::simulator::world::{PlantedBug, Published, Service, WorldState};
use crate::sink::{Records, SendError, Sink};
use crate::state::Checkpoint;

/// Like librdkafka's producer, it holds records for a time, and a crash loses those.
pub struct SimKafkaSink {
    link: Link,
    /// `None` for at-least-once delivery.
    producer: Option<ProducerId>,
    is_pooled: bool,
    token: Option<String>,
    /// Each value with its topic.
    unsent: Vec<(String, Vec<u8>)>,
}

impl SimKafkaSink {
    pub fn new(link: Link, producer: Option<ProducerId>, is_pooled: bool) -> Self {
        Self { link, producer, is_pooled, token: None, unsent: Vec::new() }
    }

    async fn produce(&self, values: Vec<(String, Vec<u8>)>, records: Vec<TopicRecord>) -> Result<()> {
        let produce = |world: &mut WorldState| {
            let events =
                values.into_iter().map(|(topic, json)| Published { topic, json, visible_at: Instant::now() });
            world.kafka.produce(self.producer.as_ref(), events.collect(), records)
        };
        self.link.call_until_answered(Service::Kafka, KafkaModel::reachability, produce).await
    }

    async fn flush(&mut self) -> Result<()> {
        let values = std::mem::take(&mut self.unsent);
        if values.is_empty() { Ok(()) } else { self.produce(values, Vec::new()).await }
    }
}

impl Sink for SimKafkaSink {
    async fn send(&mut self, records: &Records) -> Result<(), SendError> {
        for record in &records.index {
            self.unsent
                .push((record.destination.topic.clone(), records.bytes[record.value.clone()].to_vec()));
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
