//! Reads the topics, and spills each record under its collection and key. A collection that has records and no longer
//! exists becomes a target here.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use tracing::{info, warn};

use super::history::Reset;
use super::overwritten::spill_overwritten_keys;
use super::schemas::Schemas;
use super::spill::{Entry, Spill, TopicRecord};
use super::target::Target;
use crate::code::Code;
use crate::config::{OnDrop, Settings};
use crate::event::{EventId, Timestamp};
use crate::failure::Result;
use crate::kafka::KafkaTopics;
use crate::route::Partitioning;
use crate::runtime::LogThrottle;
use crate::sink::{ConsumedRecord, PublishedTopics};
use crate::state::{Checkpoint, CollectionSelector};
use crate::sweep::{Ownership, Writer, rename_target, topics_of};

pub struct TopicsRead<'a> {
    pub settings: &'a Settings,
    pub topics: &'a KafkaTopics,
    pub schemas: &'a Schemas,
    pub selector: CollectionSelector,
    /// It is from before the first scan.
    pub checkpoint: &'a Checkpoint,
    /// A collection that is no target did not exist at some moment after this time.
    pub listed_at: Timestamp,
    pub is_in_cluster: bool,
}

/// The reading of one topic.
struct TopicRead<'a> {
    all: &'a TopicsRead<'a>,
    topic: &'a str,
    targets: &'a mut Vec<Target>,
    spill: &'a mut Spill,
    /// The number of each collection that is verified in this topic, and `None` for other names that have been met.
    numbers: HashMap<Vec<u8>, Option<usize>>,
    /// The highest id so far in each partition.
    latest: HashMap<i32, EventId>,
    with_unnamed: BTreeSet<usize>,
    with_other_stream: BTreeSet<usize>,
    has_other_stream: bool,
}

impl TopicsRead<'_> {
    pub fn run(&self, targets: &mut Vec<Target>, spill: &mut Spill) -> Result<()> {
        let (reader, mut by_topic) = (&self.topics.reader, BTreeMap::<_, HashMap<_, _>>::new());
        for (number, target) in targets.iter_mut().enumerate() {
            self.schemas.update(target)?;
            let wanted = reader.topic_of(&target.route.destination)?;
            target.topic = reader.find(&wanted)?.map_or(wanted, |(name, _)| name);
            by_topic
                .entry(target.topic.clone())
                .or_default()
                .insert(target.name.clone().into_bytes(), Some(number));
        }
        if self.settings.on_drop == OnDrop::Mirror {
            for topic in topics_of(self.settings, &self.selector, self.topics)? {
                if !by_topic.contains_key(&topic.name) && topic.is_confirmed(self.settings, self.topics)? {
                    by_topic.insert(topic.name, HashMap::new());
                }
            }
        }
        let deployment = self.checkpoint.deployment();
        let ownership = Ownership::new(self.settings, deployment.as_ref());
        for (topic, numbers) in by_topic {
            let (latest, with_unnamed, with_other_stream) = Default::default();
            TopicRead {
                all: self,
                topic: &topic,
                targets,
                spill,
                numbers,
                latest,
                with_unnamed,
                with_other_stream,
                has_other_stream: false,
            }
            .run(&ownership)?;
        }
        Ok(())
    }
}

impl TopicRead<'_> {
    fn run(mut self, ownership: &Ownership<'_>) -> Result<()> {
        let (TopicsRead { settings, topics, checkpoint, .. }, topic) = (self.all, self.topic);
        let (mut count, mut throttle) = (0_u64, LogThrottle::default());
        let (retention, read_to) = topics.reader.read(topic, &mut |record| {
            count += 1;
            if throttle.is_due() {
                info!(code = %Code::VerifyProgress, topic, "reading topic {topic}, at its record {count}");
            }
            self.take(&record)
        })?;
        if retention.partitions == 0 {
            warn!(
                code = %Code::TopicMissing,
                topic,
                "there is no topic {topic}: nothing was published to it, it was deleted, or --topic differs"
            );
        }
        let is_shared = self.has_other_stream || self.numbers.len() > 1;
        if is_shared {
            spill_overwritten_keys(settings, *topics, topic, &self.numbers, self.targets, self.spill)?;
        }
        for number in self.numbers.into_values().flatten() {
            let target = &mut self.targets[number];
            // Its rows may have gained columns since it was scanned.
            self.all.schemas.update(target)?;
            target.read_to = (is_shared || settings.may_share_topics()).then(|| read_to.clone());
            target.history.close(retention, checkpoint, &target.name);
            // A document gets a new key, with no insert, when its shard key changes.
            target.history.is_complete &= !target.has_shard_key_in_key;
            target.may_share_unnamed = self.with_unnamed.contains(&number)
                && ownership
                    .other_writer(*topics, &target.route, self.with_other_stream.contains(&number))?
                    .is_some();
        }
        Ok(())
    }

    fn take(&mut self, record: &ConsumedRecord<'_>) -> Result<()> {
        let latest =
            self.latest.entry(record.partition).or_insert(EventId::of_snapshot(Timestamp::ZERO, 0, 0));
        // Consumers meet a record without an id all the same, so it gets one that follows the earlier records.
        let id = record.id.unwrap_or_else(|| latest.successor());
        *latest = id.max(*latest);
        let (name, is_unnamed) = match Writer::of(record, self.all.settings) {
            Writer::Own { name, .. } => (name, false),
            Writer::Unnamed { name, .. } => (name.into(), true),
            Writer::OtherStream { name } => {
                let number = self.numbers.get(&*name).copied().flatten();
                self.with_other_stream.extend(number);
                self.has_other_stream = true;
                return Ok(());
            }
            Writer::Unknown => {
                let numbers = Vec::from_iter(self.numbers.values().flatten().copied());
                return numbers
                    .into_iter()
                    .try_for_each(|number| self.spill_record(record, id, false, number));
            }
        };
        if let Some(number) = self.number_of(&name)? {
            let target = &mut self.targets[number];
            record.id.into_iter().for_each(|id| target.history.note_event(id));
            if record.is_of_document() {
                self.with_unnamed.extend(is_unnamed.then_some(number));
                self.spill_record(record, id, is_unnamed, number)?;
            } else if matches!(record.operation, Some(b"drop" | b"rename")) {
                target.history.note_reset(id, Reset::Emptied);
            }
        }
        if record.operation == Some(b"rename")
            && let Some(to) = rename_target(record.value)
            && let Some(number) = self.number_of(to.as_bytes())?
        {
            self.targets[number].history.note_event(id);
            self.targets[number].history.note_reset(id, Reset::Replaced);
        }
        Ok(())
    }

    fn number_of(&mut self, name: &[u8]) -> Result<Option<usize>> {
        if let Some(&known) = self.numbers.get(name) {
            return Ok(known);
        }
        let (TopicsRead { settings, topics, selector, .. }, number) = (self.all, self.targets.len());
        let full_name = String::from_utf8_lossy(name).into_owned();
        let mut target = Target::new(settings, number as u32, full_name, self.all.is_in_cluster);
        let is_dropped = settings.on_drop == OnDrop::Mirror
            && target.namespace().coll.is_some()
            && selector.includes(&target.name)
            && settings.decoder.filter.watches(target.namespace())
            && target.check_rules().is_ok()
            && topics.topic_of(&target.route.destination)?.as_deref() == Some(self.topic);
        if is_dropped {
            (target.topic, target.scanned.began) = (self.topic.to_owned(), self.all.listed_at);
            // No document of it lives on under another key.
            target.has_shard_key_in_key = false;
            self.all.schemas.update(&mut target)?;
            self.targets.push(target);
        }
        Ok(*self.numbers.entry(name.to_vec()).or_insert(is_dropped.then_some(number)))
    }

    fn spill_record(
        &mut self,
        record: &ConsumedRecord<'_>,
        id: EventId,
        is_unnamed: bool,
        number: usize,
    ) -> Result<()> {
        let target = &self.targets[number];
        let ((key, other_key), partitioning) =
            (target.codec.split_key(record.key), &target.route.plan.partitioning);
        let topic_record = TopicRecord {
            fold_group: if *partitioning == Partitioning::Everywhere { record.partition } else { 0 },
            id,
            is_old_partition_tombstone: record.value.is_empty()
                && matches!(partitioning, Partitioning::ByField(_))
                && matches!(record.operation, Some(b"update" | b"replace")),
            partition: record.partition,
            offset: record.offset,
            is_unnamed,
            other_key,
            value: self.all.schemas.as_json(record.value)?,
        };
        self.spill.add(target.number, &key, &Entry::TopicRecord(topic_record))
    }
}
