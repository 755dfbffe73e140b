//! Decides which collection gets a topic name that several collections map to.
//!
//! Invariant: a name's owner never changes. The checkpoint topic holds a record `/topic/NAME` for each such name, whose
//! value stands for the owner, and of two records the earlier counts. The record is written before the owner's first
//! event, so a crash cannot leave events without an owner, and every task of a pool comes to the same answer. A topic
//! that is older than its record belongs to the collection whose events it holds.

use std::collections::HashMap;
use std::ops::ControlFlow;

use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as KafkaCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};
use tracing::warn;

use super::admin::TopicAdmin;
use crate::code::Code;
use crate::event::Namespace;
use crate::failure::Result;
use crate::kafka::checkpoint::{CHECKPOINT_PARTITION, CheckpointTopic, Isolation, TopicConsumer};
use crate::kafka::client::{REQUEST_TIMEOUT, read_partition};
use crate::kafka::wire::consumed_record;
use crate::route::Contested;
use crate::sink::Destination;

const KEY_PREFIX: &str = "/topic/";

#[derive(Default)]
pub struct TopicOwners {
    /// For each contested topic, the alternative topic name of its owner, which identifies the owner.
    owners: HashMap<String, String>,
    /// The next offset to read in the checkpoint topic.
    next_offset: i64,
    /// The consumer is created on first use, as most streams have no contested name.
    reader: Option<TopicConsumer>,
    is_read_only: bool,
}

impl TopicOwners {
    /// For a command that must change nothing. The owners that it assigns are kept only in memory.
    pub fn read_only() -> Self {
        Self { is_read_only: true, ..Self::default() }
    }

    pub fn topic_of(&mut self, admin: &TopicAdmin, destination: &Destination) -> Result<String> {
        let Destination { topic, contested: Some(contested), namespace, .. } = destination else {
            return Ok(destination.topic.clone());
        };
        if !self.owners.contains_key(topic) {
            self.find_or_assign_owner(admin, topic, contested)?;
        }
        if self.owners.get(topic) == Some(&contested.alternative) {
            return Ok(topic.clone());
        }
        warn!(
            code = %Code::TopicNameCollision,
            ns = namespace,
            topic,
            "topic {topic} belongs to another collection, so {namespace:?} has {}",
            contested.alternative
        );
        Ok(contested.alternative.clone())
    }

    /// Finds the owner of `topic`. If there is none, the collection of `contested` becomes the owner.
    fn find_or_assign_owner(&mut self, admin: &TopicAdmin, topic: &str, contested: &Contested) -> Result<()> {
        // `optail replay` can run without a checkpoint topic.
        let has_checkpoint_topic = admin.partitions(&admin.clients.settings.checkpoint_topic)?.is_some();
        if has_checkpoint_topic {
            self.catch_up(admin)?;
        }
        if self.owners.contains_key(topic) {
            return Ok(());
        }
        let owner =
            self.owner_by_contents(admin, topic, contested)?.unwrap_or_else(|| contested.alternative.clone());
        if has_checkpoint_topic && !self.is_read_only {
            let (checkpoints, key) = (CheckpointTopic::new(&admin.clients), format!("{KEY_PREFIX}{topic}"));
            checkpoints.append(&key, owner.as_bytes())?;
            self.catch_up(admin)?;
            // Another task was quicker. Compaction keeps only the last record, so that must name the same owner.
            if let Some(earlier) = self.owners.get(topic).filter(|&earlier| *earlier != owner) {
                checkpoints.append(&key, earlier.as_bytes())?;
            }
        }
        self.owners.entry(topic.to_owned()).or_insert(owner);
        Ok(())
    }

    fn catch_up(&mut self, admin: &TopicAdmin) -> Result<()> {
        let (reader, topic) = (reader(&mut self.reader, admin)?, &admin.clients.settings.checkpoint_topic);
        let scanned = scan(reader, topic, CHECKPOINT_PARTITION, self.next_offset, |record| {
            let name = record.key().and_then(|key| str::from_utf8(key).ok()?.strip_prefix(KEY_PREFIX));
            if let (Some(name), Some(owner)) = (name, record.payload()) {
                self.owners
                    .entry(name.to_owned())
                    .or_insert_with(|| String::from_utf8_lossy(owner).into_owned());
            }
            ControlFlow::Continue(())
        });
        self.next_offset = scanned.map_err(|error| admin.explain(&format!("read topic {topic}"), &error))?;
        Ok(())
    }

    /// `None` if the topic does not begin with an event that optail wrote, or if the principal may not read it.
    fn owner_by_contents(
        &mut self,
        admin: &TopicAdmin,
        wanted: &str,
        contested: &Contested,
    ) -> Result<Option<String>> {
        let Some((topic, partitions)) = admin.find(wanted)? else { return Ok(None) };
        let (reader, mut owner) = (reader(&mut self.reader, admin)?, None);
        for partition in 0..partitions {
            let scanned = scan(reader, &topic, partition, 0, |record| {
                let record = consumed_record(record);
                // A rename event in the target's topic has the namespace of the source, so it says nothing of the
                // owner.
                if record.operation == Some(b"rename") {
                    return ControlFlow::Continue(());
                }
                owner = record.namespace.map(|name| contested.alternative_of(Namespace::parse(name)));
                ControlFlow::Break(())
            });
            match scanned {
                // A stream needs Read on its event topics only for a sweep.
                Err(KafkaError::MessageConsumption(KafkaCode::TopicAuthorizationFailed)) => break,
                Err(error) => return Err(admin.explain(&format!("read topic {topic}"), &error)),
                Ok(_) if owner.is_some() => break,
                Ok(_) => {}
            }
        }
        Ok(owner)
    }
}

fn reader<'a>(slot: &'a mut Option<TopicConsumer>, admin: &TopicAdmin) -> Result<&'a TopicConsumer> {
    match slot {
        Some(reader) => Ok(reader),
        None => Ok(slot.insert(CheckpointTopic::new(&admin.clients).reader(Isolation::Uncommitted)?)),
    }
}

/// Visits a partition's records from an offset to its present end, and returns that end.
fn scan(
    reader: &TopicConsumer,
    topic: &str,
    partition: i32,
    from: i64,
    mut visit: impl FnMut(&BorrowedMessage<'_>) -> ControlFlow<()>,
) -> Result<i64, KafkaError> {
    let (start, end) = reader.fetch_watermarks(topic, partition, REQUEST_TIMEOUT)?;
    if from.max(start) >= end {
        return Ok(end);
    }
    let mut assignment = TopicPartitionList::new();
    assignment.add_partition_offset(topic, partition, Offset::Offset(from.max(start)))?;
    reader.assign(&assignment)?;
    let read = read_partition(reader, |record| {
        visit(record)?;
        if record.offset() + 1 < end { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    reader.unassign().and(read.map(|()| end))
}
