//! Reads the topics of the targets, and spills each record under its collection and key.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use tracing::{info, warn};

use super::content::parse;
use super::history::Reset;
use super::spill::{Entry, Spill, TopicRecord};
use super::target::{DOCUMENT_OPERATIONS, Target};
use crate::code::Code;
use crate::consumer::Namespace;
use crate::event::{EventId, Timestamp};
use crate::failure::Result;
use crate::kafka::{ConsumedRecord, TopicReader};
use crate::route::Partitioning;
use crate::runtime::LogThrottle;
use crate::state::Checkpoint;

/// The targets that share a topic, by namespace.
type TopicTargets<'a> = HashMap<Vec<u8>, &'a mut Target>;

/// `checkpoint` is from before the first scan.
pub fn read(
    reader: &TopicReader,
    targets: &mut [Target],
    checkpoint: &Checkpoint,
    spill: &mut Spill,
) -> Result<()> {
    let mut topics = BTreeMap::<_, TopicTargets<'_>>::new();
    for target in targets {
        let topic_targets = topics.entry(reader.topic_of(&target.route.destination)?).or_default();
        topic_targets.insert(target.name.clone().into_bytes(), target);
    }
    for (topic, mut topic_targets) in topics {
        let (mut count, mut throttle, mut latest) = (0_u64, LogThrottle::default(), HashMap::new());
        let retention = reader.read(&topic, |record| {
            if throttle.is_due() {
                info!(
                    code = %Code::VerifyProgress,
                    topic,
                    "reading topic {topic}, at its record {}",
                    count + 1
                );
            }
            count += 1;
            spill_for_targets(&record, latest.entry(record.partition).or_default(), &mut topic_targets, spill)
        })?;
        if retention.partitions == 0 {
            warn!(
                code = %Code::TopicMissing,
                topic,
                "there is no topic {topic}: nothing was published to it, it was deleted, or --topic differs"
            );
        }
        for target in topic_targets.into_values() {
            target.history.close(retention, checkpoint, &target.name);
            // A document gets a new key, with no insert, when its shard key changes.
            target.history.is_complete &= !target.has_shard_key_in_key;
        }
    }
    Ok(())
}

/// `latest` is the latest time so far in the record's partition.
fn spill_for_targets(
    record: &ConsumedRecord<'_>,
    latest: &mut Timestamp,
    topic_targets: &mut TopicTargets<'_>,
    spill: &mut Spill,
) -> Result<()> {
    let (Some(id), Some(operation), Some(namespace)) = (record.id, record.operation, record.namespace) else {
        // Another producer wrote this record. Consumers meet it all the same, so it gets an id that sorts after the
        // earlier records of its partition.
        let id = EventId::of_snapshot(*latest, u32::MAX, record.offset.unsigned_abs().into());
        return topic_targets.values().try_for_each(|target| spill_record(record, id, target, spill));
    };
    *latest = id.ts.max(*latest);
    if let Some(target) = topic_targets.get_mut(namespace) {
        target.history.note_event(id);
        if DOCUMENT_OPERATIONS.iter().any(|it| it.as_bytes() == operation) {
            spill_record(record, id, target, spill)?;
        } else if matches!(operation, b"drop" | b"rename") {
            target.history.note_reset(id, Reset::Emptied);
        }
    }
    if operation == b"rename"
        && let Some(target) = target_of(record.value).and_then(|name| topic_targets.get_mut(name.as_bytes()))
    {
        target.history.note_event(id);
        target.history.note_reset(id, Reset::Replaced);
    }
    Ok(())
}

fn spill_record(record: &ConsumedRecord<'_>, id: EventId, target: &Target, spill: &mut Spill) -> Result<()> {
    let topic_record = TopicRecord {
        fold_group: if target.route.plan.partitioning == Partitioning::Everywhere {
            record.partition
        } else {
            0
        },
        id,
        is_old_partition_tombstone: record.value.is_empty()
            && matches!(target.route.plan.partitioning, Partitioning::ByField(_))
            && matches!(record.operation, Some(b"update" | b"replace")),
        partition: record.partition,
        offset: record.offset,
        value: record.value.to_vec(),
    };
    spill.add(target.number, &target.codec.bare_key(record.key), &Entry::TopicRecord(topic_record))
}

fn target_of(rename: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Rename {
        to: Namespace,
    }
    let Rename { to } = parse(rename)?;
    Some(format!("{}.{}", to.db, to.coll?))
}
